"""Makes the record that ties a server to its environment."""

import time

from boxd.backends import Image
from boxd.policy.plan import Plan
from boxd.provision.environments import Environment
from boxd.provision.install.recipe import Recipe, request_digest
from boxd.store import Binding


def make_binding(server: str, plan: Plan, recipe: Recipe, image: Image, environment: Environment | None) -> Binding:
    """Return a binding which says that a server has this environment now. None says that it needs none."""
    environment_id = environment.id if environment else None
    return Binding(server, request_digest(plan), recipe.digest, image.id, environment_id, time.time())
