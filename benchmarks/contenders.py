"""Starts boxd and the programs that it is compared with, each on loopback.

Whatever is started here is stopped when the ExitStack that it was given closes.
"""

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
from collections.abc import Sequence
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
from uv import find_uv_bin

from benchmarks.clients import Client, StreamableHttpClient, WebSocketClient
from tests.support.harness import REPOSITORY, Daemon, engine_setting, eventually
from tests.support.images import PYTHON_IMAGE

SERVERS = Path(__file__).parent / "servers"
# The sandbox's image has Debian's Python, so on Debian 12 this is the same build.
SYSTEM_PYTHON = "/usr/bin/python3"
SDK_REQUIREMENT = f"mcp=={version('mcp')}"
_LANGBOT_REQUIREMENT = "langbot-plugin==0.7.18"
_MCP_PROXY_REQUIREMENT = "mcp-proxy==0.13.0"
_START_TIMEOUT_SEC = 120


def install_in_venv(requirement: str, python: str | Path = sys.executable) -> Path:
    """Install a package in a virtual environment that is kept between runs, and return its `bin` directory."""
    digest = hashlib.sha256(f"{requirement} {python}".encode()).hexdigest()
    venv = REPOSITORY / ".venv/benchmarks" / digest[:8]

    uv = find_uv_bin()
    subprocess.run([uv, "venv", "--quiet", "--allow-existing", "--python", python, venv], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", venv, requirement], check=True)
    return venv / "bin"


def resident_mb(process: subprocess.Popen[bytes], kind: str = "rss") -> float:
    """Return the memory of a process and its descendants. Sandboxes do not count: the engine starts them."""
    parent = psutil.Process(process.pid)
    tree = [parent, *parent.children(recursive=True)]
    total_bytes = sum(getattr(member.memory_full_info(), kind) for member in tree)
    return total_bytes / 2**20


def temporary_directory(stack: ExitStack) -> Path:
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="boxd-benchmark-")))


def keep_open(stack: ExitStack, client: Client) -> Client:
    """Get a client's first result, and keep the client open until the stack closes."""
    stack.callback(client.close)
    client.get_first_result()
    return client


class Boxd(Daemon):
    """A running boxd daemon with its default policy, which clients reach over TCP with a token."""

    def __init__(self, stack: ExitStack, backend: str = "docker") -> None:
        config = {"listen": "127.0.0.1:0"}
        if backend == "docker":
            config["image"] = PYTHON_IMAGE
        self.config = config
        program = [Path(sys.executable).with_name("boxd")]
        # A service and a personal daemon each have a session of their own, and Linux shares out the CPU by session.
        super().__init__(temporary_directory(stack), config, program=program, backend=backend, start_new_session=True)
        self.start()
        stack.callback(self.stop)

        token = self.request("POST", "/v1/tokens", {"name": "bench"})["token"]
        self.address = self.tcp
        self.headers = {"Authorization": f"Bearer {token}"}

    def make_project(self, script: str, files: dict[str, str] | None = None) -> Path:
        """Write a project that has one of the scripts in `servers/` as its `server.py`."""
        return self.project({"server.py": (SERVERS / script).read_bytes(), **(files or {})})

    def add_project(self, project: Path, **spec: Any) -> str:
        """Save a server that runs a project from `make_project`, and return its name."""
        return self.add({"command": "python3", "args": [f"{project}/server.py"], **spec})

    def add_server(self, script: str, files: dict[str, str] | None = None, **spec: Any) -> str:
        """Save a server that runs one of the scripts in `servers/`, and return its name."""
        return self.add_project(self.make_project(script, files), **spec)

    def connect_relay(self, name: str) -> WebSocketClient:
        return WebSocketClient(f"ws://{self.address}/v1/servers/{name}/ws", self.headers)

    def connect_http(self, name: str) -> StreamableHttpClient:
        return StreamableHttpClient(f"http://{self.address}/v1/servers/{name}/mcp", self.headers)

    def status(self, name: str) -> dict[str, Any]:
        return self.request("GET", f"/v1/servers/{name}")["status"]


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
    return port


def _start_listening_program(
    stack: ExitStack, argv: Sequence[str | Path], port: int, **popen_options: Any
) -> subprocess.Popen[bytes]:
    """Start a program, and wait until it accepts connections on a port."""
    process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **popen_options)
    stack.enter_context(process)
    stack.callback(process.terminate)

    def is_listening() -> bool:
        assert process.poll() is None, f"{process.args} has ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    eventually(is_listening, _START_TIMEOUT_SEC)
    return process


def start_mcp_proxy(stack: ExitStack) -> StreamableHttpClient:
    """Start mcp-proxy in front of the echo server, and return a client of it."""
    program = install_in_venv(_MCP_PROXY_REQUIREMENT) / "mcp-proxy"
    port = _free_port()
    options = ["--log-level", "WARNING", "--host", "127.0.0.1", "--port", str(port)]
    _start_listening_program(stack, [program, *options, "--", SYSTEM_PYTHON, SERVERS / "echo.py"], port)
    return StreamableHttpClient(f"http://127.0.0.1:{port}/mcp", {})


class LangBotBox:
    """LangBot's own sandbox runtime, with the session in which LangBot runs its MCP servers."""

    def __init__(self, stack: ExitStack) -> None:
        # When the runtime starts, it removes every container that has this label.
        others = subprocess.check_output(["docker", "ps", "--all", "--quiet", "--filter", "label=langbot.box=true"])
        assert not others, "This engine has containers of a LangBot's. Use another engine."

        root = temporary_directory(stack)
        token = secrets.token_hex(32)
        self._ids = itertools.count(1)
        self._context = {"instance_uuid": "benchmark", "workspace_uuid": "benchmark", "placement_generation": 1}
        self._headers = {
            "X-LangBot-Instance-Id": self._context["instance_uuid"],
            "X-LangBot-Workspace-Id": self._context["workspace_uuid"],
            "X-LangBot-Placement-Generation": self._context["placement_generation"],
            "X-LangBot-Box-Control-Token": token,
        }

        program = install_in_venv(_LANGBOT_REQUIREMENT) / "lbp"
        port = _free_port()
        argv = [program, "box", "--host", "127.0.0.1", "--ws-control-port", str(port)]
        env = {"PATH": os.environ["PATH"], "HOME": str(root), "LANGBOT_BOX_CONTROL_TOKEN": token} | engine_setting()
        self.process = _start_listening_program(stack, argv, port, env=env, cwd=root)
        self._address = f"127.0.0.1:{port}"

        self._call("box_init", backend="docker", local={"host_root": str(root), "allowed_mount_roots": [str(root)]})
        stack.callback(self._call, "box_shutdown")
        self._create_session(root / "workspace")

    def connect_relay(self) -> WebSocketClient:
        """Start a new process of the echo server, and connect to it."""
        process_id = f"echo{next(self._ids)}"
        spec = {"process_id": process_id, "command": "python3", "args": ["echo.py"]}
        self._call("box_start_managed_process", session_id="mcp-shared", spec=spec)

        # The runtime prefixes a session's id with a digest of the instance and the workspace, and with the generation.
        namespace = hashlib.sha256(b"benchmark\0benchmark").hexdigest()[:24]
        url = f"ws://{self._address}/v1/sessions/ws-{namespace}-g1-mcp-shared/managed-process/{process_id}/ws"
        return WebSocketClient(url, self._headers, frames_are_stdout=True)

    def _create_session(self, workspace: Path) -> None:
        workspace.mkdir()
        shutil.copy(SERVERS / "echo.py", workspace)
        self._call(
            "box_create_session",
            session_id="mcp-shared",
            image=PYTHON_IMAGE,
            host_path=str(workspace),
            persistent=True,
            # These are the limits of boxd's default profile. LangBot's default of a single CPU would slow it down.
            cpus=min(2, os.cpu_count()),
            memory_mb=2048,
            pids_limit=1024,
        )

    def _call(self, action: str, **data: Any) -> None:
        """Run an action of the runtime's control protocol, and assert that it succeeds."""
        request = {"seq_id": next(self._ids), "action": action, "data": data}
        if action not in ("box_init", "box_shutdown"):
            request["context"] = self._context

        with closing(WebSocketClient(f"ws://{self._address}/rpc/ws", self._headers)) as control:
            reply = json.loads(control.request(json.dumps(request).encode()))
        assert reply["code"] == 0, reply
