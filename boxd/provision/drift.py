"""What a package can fall back on when its dependencies have drifted: those of the day of its own release.

`boxd.supervisor.second_try` uses it, once a new environment has died before its first message.
"""

import hashlib
from dataclasses import dataclass, replace

from boxd.diagnostics import Notice, NoticeCode, UpdateServer
from boxd.policy.plan import Plan
from boxd.provision.environments import Environment, Environments
from boxd.provision.install.recipe import Recipe, make_recipe
from boxd.provision.installer import Installer
from boxd.provision.releases import PublishedPackage
from boxd.store import Binding, Bindings
from boxd.telemetry.logs import given_name

_DIGEST_CHARS = 32


@dataclass(frozen=True, kw_only=True)
class Fallback:
    """The way to older dependencies, for one start of a published package on an environment that is new to it."""

    environments: Environments
    installer: Installer
    bindings: Bindings
    plan: Plan
    package: PublishedPackage
    environment: Environment
    # The server's binding to the environment. An update has none yet.
    binding: Binding | None = None
    # Whether this start has spent some of its time on installing the environment.
    was_just_installed: bool = False
    # For an update: the environment that the server has, if it has answered there without being held back.
    working_environment: Environment | None = None

    @property
    def earlier_failure(self) -> str | None:
        """Why an earlier start could not fall back, unless the server is given something else now."""
        if self.binding and self.binding.tried_with == _digest_of_inputs(self.plan):
            return self.binding.try_failure
        return None

    async def held_back_plan(self) -> Plan | None:
        """Return the plan for the same release with the dependencies of its day, or None if that is not to be tried."""
        settings = await self.installer.users_settings(self.plan)
        if await self.package.is_limited_by(settings, self.environment, self.environments):
            return None

        release = await self.package.release_in(self.environment, self.environments)
        if release is None:
            return None
        # An update must not trade dependencies that work for older ones of the same release.
        working = self.working_environment
        if working and await self.package.release_in(working, self.environments) == release:
            return None
        return replace(self.plan, as_of_release=release)

    def note_answer(self) -> None:
        """Record that the server has answered. Its environment is then no longer new, whatever happens later."""
        if self.binding:
            self.bindings.amend(replace(self.binding, has_answered=True, tried_with=None, try_failure=None))

    def note_failure(self, failure: str) -> None:
        """Record why older dependencies have not helped, so that they are not tried at each start."""
        if self.binding:
            self.bindings.amend(replace(self.binding, tried_with=_digest_of_inputs(self.plan), try_failure=failure))


def pinned_to_its_release(plan: Plan) -> Plan:
    """Return what to install for a plan that has `as_of_release`: that very version, whatever has come out since."""
    assert plan.as_of_release
    return replace(plan, constraints=(plan.as_of_release,))


def make_held_back_recipe(pinned_plan: Plan) -> Recipe:
    """Make the recipe of such a plan. This reads files, so call it in a thread."""
    recipe = make_recipe(pinned_plan)
    # A user who writes the same constraint asks for the newest dependencies, and must not find this environment.
    return replace(recipe, digest=f"{recipe.digest}-held-back")


def held_back_notice(day: str, label: str) -> Notice:
    """Return the warning for a server whose dependencies are those of that day."""
    return Notice(
        NoticeCode.DEPENDENCIES_HELD_BACK,
        f"The server does not start on its newest dependencies, so it runs on those of {day}, when it was released. "
        "They lack the security fixes that came later.",
        (UpdateServer(given_name(label), purpose="To try the newest again"),),
    )


def _digest_of_inputs(plan: Plan) -> str:
    """Digest what a server is given. One that lacked a key or time when it was tried may do better once it has that."""
    session = plan.session
    inputs = (
        plan.command.argv if plan.command else (),
        sorted(plan.env.items()),
        [(mount.target, mount.writable) for mount in session.mounts],
        session.network_setting,
        session.limits,
        plan.startup_timeout_sec,
    )
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()[:_DIGEST_CHARS]
