"""boxd and its peers, each on loopback. Whatever is started here ends with the stack that it is given."""

import hashlib
import itertools
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
from uv import find_uv_bin

from benchmarks.clients import Http, WebSocket
from tests.support.harness import REPOSITORY, Daemon, engine_setting, eventually
from tests.support.images import PYTHON_IMAGE

SERVERS = Path(__file__).parent / "servers"
# The image is Debian's, so on Debian 12 this is the very build that it has.
SYSTEM_PYTHON = "/usr/bin/python3"
SDK = f"mcp=={version('mcp')}"
LANGBOT, MCP_PROXY = "langbot-plugin==0.7.18", "mcp-proxy==0.13.0"


def environment(requirement: str, python: str | Path = sys.executable) -> Path:
    """The `bin` of a virtual environment that has it, by default on the daemon's Python. It is kept between runs."""
    folder = REPOSITORY / ".venv/benchmarks" / hashlib.sha256(f"{requirement} {python}".encode()).hexdigest()[:8]
    subprocess.run([find_uv_bin(), "venv", "--quiet", "--allow-existing", "--python", python, folder], check=True)
    options = ("--quiet", "--compile-bytecode", "--python", folder)
    subprocess.run([find_uv_bin(), "pip", "install", *options, requirement], check=True)
    return folder / "bin"


def resident_mb(process: subprocess.Popen[bytes], kind: str = "rss") -> float:
    """With all of its descendants. Sandboxes descend from the engine."""
    head = psutil.Process(process.pid)
    return sum(getattr(each.memory_full_info(), kind) for each in (head, *head.children(recursive=True))) / 2**20


def scratch(stack: ExitStack) -> Path:
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="boxd-benchmark-")))


class Boxd(Daemon):
    """With its default policy, and reached over TCP with a token."""

    def __init__(self, stack: ExitStack, backend: str = "docker") -> None:
        image = {"image": PYTHON_IMAGE} if backend == "docker" else {}
        program = [Path(sys.executable).with_name("boxd")]
        super().__init__(scratch(stack), {"listen": "127.0.0.1:0", **image}, program=program, backend=backend)
        self.start()
        stack.callback(self.stop)
        self.address = self.tcp
        self.headers = {"Authorization": f"Bearer {self.request('POST', '/v1/tokens', {'name': 'bench'})['token']}"}

    def add_server(self, script: str, files: dict[str, str] | None = None, **spec: Any) -> tuple[str, Path]:
        """Gives its name and its project."""
        project = self.project({"server.py": (SERVERS / script).read_bytes(), **(files or {})})
        return self.add({"command": "python3", "args": [f"{project}/server.py"], **spec}), project

    def relay(self, name: str) -> WebSocket:
        return WebSocket(f"ws://{self.address}/v1/servers/{name}/ws", self.headers)

    def streamable(self, name: str) -> Http:
        return Http(f"http://{self.address}/v1/servers/{name}/mcp", self.headers)

    def status(self, name: str) -> dict[str, Any]:
        return self.request("GET", f"/v1/servers/{name}")["status"]


def _serve(
    stack: ExitStack, command: Callable[[str], list[str | Path]], **options: Any
) -> tuple[subprocess.Popen[bytes], str]:
    """Start a peer on a free port, which `command` is given."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    process = subprocess.Popen(command(str(port)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    stack.enter_context(process)
    stack.callback(process.terminate)

    def listens() -> bool:
        assert process.poll() is None, f"{process.args} has ended"
        with socket.socket() as trial:
            return trial.connect_ex(("127.0.0.1", port)) == 0

    eventually(listens, 120)
    return process, f"127.0.0.1:{port}"


def mcp_proxy(stack: ExitStack) -> Http:
    server = (SYSTEM_PYTHON, SERVERS / "echo.py")
    program = (environment(MCP_PROXY) / "mcp-proxy", "--log-level", "WARNING", "--host", "127.0.0.1")
    _, address = _serve(stack, lambda port: [*program, "--port", port, "--", *server])
    return Http(f"http://{address}/mcp", {})


class LangBotBox:
    """LangBot's own runtime, with the session that LangBot gives its MCP servers."""

    def __init__(self, stack: ExitStack) -> None:
        # It would remove these when it starts.
        others = subprocess.check_output(["docker", "ps", "--all", "--quiet", "--filter", "label=langbot.box=true"])
        assert not others, "This engine has containers of a LangBot's. Use another engine."
        root, token, self._numbers = scratch(stack), secrets.token_hex(32), itertools.count(1)
        program = (environment(LANGBOT) / "lbp", "box", "--host", "127.0.0.1", "--ws-control-port")
        env = {"PATH": os.environ["PATH"], "HOME": str(root), "LANGBOT_BOX_CONTROL_TOKEN": token} | engine_setting()
        self.process, self._address = _serve(stack, lambda port: [*program, port], env=env, cwd=root)
        self._context = {"instance_uuid": "benchmark", "workspace_uuid": "benchmark", "placement_generation": 1}
        names = ("Instance-Id", "Workspace-Id", "Placement-Generation", "Box-Control-Token")
        values = (*self._context.values(), token)
        self._headers = {f"X-LangBot-{name}": value for name, value in zip(names, values, strict=True)}
        self._act("box_init", backend="docker", local={"host_root": str(root), "allowed_mount_roots": [str(root)]})
        stack.callback(self._act, "box_shutdown")
        (workspace := root / "workspace").mkdir()
        shutil.copy(SERVERS / "echo.py", workspace)
        # The same limits as boxd's default profile, since its own single CPU would slow it.
        limits = {"cpus": min(2, os.cpu_count()), "memory_mb": 2048, "pids_limit": 1024}
        session = {"session_id": "mcp-shared", "image": PYTHON_IMAGE, "host_path": str(workspace), "persistent": True}
        self._act("box_create_session", **session, **limits)

    def relay(self) -> WebSocket:
        """To a new process."""
        name, namespace = f"echo{next(self._numbers)}", hashlib.sha256(b"benchmark\0benchmark").hexdigest()[:24]
        spec = {"process_id": name, "command": "python3", "args": ["echo.py"]}
        self._act("box_start_managed_process", session_id="mcp-shared", spec=spec)
        url = f"ws://{self._address}/v1/sessions/ws-{namespace}-g1-mcp-shared/managed-process/{name}/ws"
        return WebSocket(url, self._headers, is_a_stream=True)

    def _act(self, action: str, **data: Any) -> None:
        request = {"seq_id": next(self._numbers), "action": action, "data": data}
        request |= {} if action in ("box_init", "box_shutdown") else {"context": self._context}
        with closing(WebSocket(f"ws://{self._address}/rpc/ws", self._headers)) as control:
            reply = json.loads(control.ask(json.dumps(request).encode()))
        assert reply["code"] == 0, reply
