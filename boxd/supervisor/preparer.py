"""Gets a process a place in a session that has its files."""

import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from boxd.backends import Session
from boxd.diagnostics import Step
from boxd.gate import Refusal
from boxd.provision.provisioner import Provisioned, Provisioner
from boxd.provision.request import ProvisionRequest
from boxd.supervisor.sessions import Sessions
from boxd.tenants import current_tenant
from boxd.turns import Turns

# Putting a start's files into a session takes a thread, and may have to wait for another start's.
_PLACINGS_AT_ONCE = 4


@dataclass(frozen=True)
class Prepared:
    """A place in a session, and all that the process which is to take it starts from."""

    session_id: str
    session: Session
    provisioned: Provisioned


class Preparer:
    """Has a start's files provisioned, and gets the start a place in a session that has them."""

    def __init__(self, provisioner: Provisioner, sessions: Sessions) -> None:
        self._provisioner = provisioner
        self._sessions = sessions
        self._placing = Turns(_PLACINGS_AT_ONCE)

    @contextlib.asynccontextmanager
    async def prepare(
        self, request: ProvisionRequest, on_refusal: Callable[[Refusal], None]
    ) -> AsyncIterator[Prepared]:
        """Hold a place in a session that has the server's files, until the block ends.

        `on_refusal` is told of what the session's gate refuses meanwhile. It raises CapacityError if there is no room.
        """
        plan = request.plan
        progress = request.progress
        progress.set_ceilings(plan.ceilings)
        for warning in plan.warnings:
            progress.warn(warning)

        image = await self._provisioner.image(plan, progress)
        # A second try has only the time that the first has left.
        if not plan.as_of_release:
            request.deadline.start(plan.startup_timeout_sec)

        async with contextlib.AsyncExitStack() as held:
            with self._provisioner.hold_files():
                async with request.deadline.enforced():
                    provisioned = await held.enter_async_context(self._provisioner.provision(request, image))
                    holding_a_place = self._sessions.hold_place(
                        provisioned.session_plan, provisioned.image, provisioned.session_files, on_refusal
                    )
                    found = await held.enter_async_context(holding_a_place)
                    async with self._placing.take(current_tenant.get()):
                        await found.session.place(provisioned.launch.trees)

            kind = "private" if provisioned.session_plan.private else "shared"
            progress.report_step(Step.SESSION_READY, f"Session {found.id} ({kind})")
            yield Prepared(found.id, found.session, provisioned)
