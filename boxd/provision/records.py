"""Makes the record that ties a server to its environment."""

import time

from boxd.backends import Image
from boxd.policy.plan import Plan
from boxd.provision.environments import Environment
from boxd.provision.install.recipe import Recipe, request_digest
from boxd.store import UNCLAIMED, Binding


def make_binding(server: str, plan: Plan, recipe: Recipe, image: Image, environment: Environment | None) -> Binding:
    """Return a binding which says that a server has this environment now. None says that it needs none."""
    environment_id = environment.id if environment else None
    request = request_digest(plan)
    if server == UNCLAIMED:
        # One command may be run on two versions of Node in turn, and the install for each must still be found.
        request = f"{request} {image.id}"
    return Binding(server, request, recipe.digest, image.id, environment_id, time.time())
