"""Starts a spec that is not saved, and lists what it offers."""

from dataclasses import replace
from typing import Any

from boxd.catalog.contents import ListContents
from boxd.catalog.discovery import describe_lists
from boxd.catalog.instructions import instructions_in
from boxd.catalog.kinds import KINDS, TOOLS
from boxd.catalog.list_reader import read_list
from boxd.diagnostics import ProgressEvent, Step
from boxd.model.server import ServerSpec
from boxd.protocol.messages import Message
from boxd.provision import home_names
from boxd.registry.agents import Caller
from boxd.registry.servers import Servers
from boxd.relay.connector import Connector
from boxd.supervisor.refusals import Refusals
from boxd.telemetry.progress import Listener


class Trial:
    """One start of a spec, to see whether it works. Nothing of it is cached or pinned."""

    def __init__(self, servers: Servers, connector: Connector, refusals: Refusals) -> None:
        # What `describe_lists` gives, and the hosts that were `refused`. The hosts are there even if the trial fails.
        self.found: dict[str, Any] = {}
        # Every tool, even a disabled one, and what the server tells a model about its use.
        self.tools: list[Message] = []
        self.instructions = ""
        self.protocol_version = ""
        self._servers = servers
        self._connector = connector
        self._refusals = refusals

    async def run(
        self,
        spec: ServerSpec,
        listener: Listener,
        draft_of: str | None = None,
        *,
        is_its_successor: bool = False,
        with_home: bool = False,
    ) -> None:
        """Start the spec and fill `found`, or raise why it does not work. `listener` hears how the start goes.

        It has the login of the saved server that it is a `draft_of`. As its successor, it also writes to its log,
        and `with_home` it has its kept HOME.
        """
        # A spec can be tried though it is disabled, and a server that is not saved can have no warm processes.
        runnable = spec.model_copy(update={"warm": 0, "enabled": True})
        label = draft_of if is_its_successor else None
        definition = await self._servers.define_inline(runnable.stored(), label)
        home = home_names.for_saved(label) if label and with_home else None
        server = replace(definition.server, draft_of=draft_of, home=home)

        with self._connector.share(server, Caller(), lists_only=True) as client:
            client.listener = listener
            try:
                greeting = await client.wait_until_ready()
                self.instructions = instructions_in(greeting)
                self.protocol_version = greeting.version
                listener(ProgressEvent("run", Step.ANSWERED, "The server has answered"))
                lists = {kind: await ListContents(kind, await read_list(client, kind)).items() for kind in KINDS}
                self.tools = lists[TOOLS]
                self.found |= describe_lists(spec, lists, held=[], for_an_admin=True)
            finally:
                self.found["refused"] = self._refusals.as_json(server.label)
