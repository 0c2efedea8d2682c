"""Boots the whole of LangBot, in its own environment, and does what a test tells it: one JSON line each way.

Its modules import each other, so any but `boot` can only be imported after that.
"""

import asyncio
import json
import os
import sys
import types

from langbot.pkg.core import boot
from langbot.pkg.core.bootutils import files


def stay_on_this_machine(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", "localhost", None):
        raise OSError(f"this test lets LangBot reach nothing but boxd, and not {arguments[0]}")


class Orders:
    def __init__(self, app, context):
        self.app, self.context = app, context
        self.query = types.SimpleNamespace(query_id=1, variables={}, _execution_context=context)

    async def status(self):
        return await self.app.box_service.get_status(self.context)

    async def storage(self):
        return await self.app.box_service.get_storage_analysis(self.context)

    async def add_server(self, name, settings):
        """As its web page does. Gives the server's state once it has connected or failed."""
        record = {"name": name, "enable": True, "mode": "stdio", "extra_args": settings}
        await self.app.mcp_service.create_mcp_server(self.context, record)
        while not (session := self._server(name)) or session.status.value == "connecting":
            await asyncio.sleep(0.1)
        return await self.server(name)

    async def server(self, name):
        session = self._server(name)
        tools = [tool.name for tool in session.get_tools()]
        return {
            "id": session.server_uuid,
            "status": session.status.value,
            "error": session.error_message,
            "tools": tools,
        }

    async def remove_server(self, name):
        await self.app.mcp_service.delete_mcp_server(self.context, self._server(name).server_uuid)

    async def call(self, name, tool, arguments):
        return "".join(part.text for part in await self._server(name).invoke_mcp_tool(tool, arguments))

    async def bind_a_sandbox(self, key):
        from langbot.pkg.box.runner import RunnerBoxService

        runner = RunnerBoxService(self.app.box_service)
        box = await runner.acquire(self.context, {"reuse_key": key}, self.query)
        await runner.bind(self.context, self.query, "run", box["id"])

    async def use_tool(self, tool, arguments):
        """One of the agent's own."""
        return await self.app.tool_mgr.native_tool_loader.invoke_tool(tool, arguments, self.query)

    async def activate_a_skill(self, skill):
        from langbot.pkg.provider.tools.loaders.skill import register_activated_skill

        await self.app.skill_repository.create_skill(self.context, skill)
        stored = await self.app.skill_repository.get_skill(self.context, skill["name"], snapshot=True)
        register_activated_skill(self.query, stored)
        return stored["revision"].removeprefix("sha256:")

    def _server(self, name):
        return self.app.tool_mgr.mcp_tool_loader.get_session(self.context, name)


async def main(replies):
    from langbot.pkg.api.http.context import ExecutionContext

    await files.generate_files()
    app = await boot.make_app(asyncio.get_running_loop())
    running = asyncio.create_task(app.run())
    place = await app.workspace_service.get_local_execution_binding()
    orders = Orders(app, ExecutionContext(place.instance_uuid, place.workspace_uuid, place.placement_generation))
    while line := await asyncio.to_thread(sys.stdin.readline):
        name, arguments = json.loads(line)
        try:
            reply = {"result": await getattr(orders, name)(*arguments)}
        except Exception as error:
            reply = {"error": repr(error)}
        print(json.dumps(reply), file=replies, flush=True)
    await app.shutdown()
    running.cancel()


if __name__ == "__main__":
    sys.addaudithook(stay_on_this_machine)
    with os.fdopen(os.dup(1), "w") as own_stdout:
        os.dup2(2, 1)
        asyncio.run(main(own_stdout))
