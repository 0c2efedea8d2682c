"""LangBot's side of the Box protocol, frame by frame."""

import contextlib
import hashlib
import itertools
import json
import shutil

from websockets.sync.client import connect

from tests.support.harness import PATIENCE_SEC, PROBE, Peer

CONFIG = {"listen": "127.0.0.1:0", "langbot": {"enabled": True}}
INSTANCE = "instance_11111111-1111-4111-8111-111111111111"
WORKSPACE = "22222222-2222-4222-8222-222222222222"
_tokens = itertools.count()


class BoxError(Exception):
    pass


class Box:
    """One control socket. `close` also asks for all of its sessions to end."""

    def __init__(self, daemon, token=None, workspace=WORKSPACE):
        self.daemon = daemon
        self.name = f"langbot{next(_tokens)}"
        self.token = token or daemon.request("POST", "/v1/tokens", {"name": self.name, "scope": "langbot"})["token"]
        self.context = {"instance_uuid": INSTANCE, "workspace_uuid": workspace, "placement_generation": 1}
        self.namespace = "ws-" + hashlib.sha256(f"{INSTANCE}\0{workspace}".encode()).hexdigest()[:24]
        self.workspace = daemon.root / self.name / "default/tenants" / self.namespace
        self._sockets = contextlib.ExitStack()
        self._numbers = itertools.count(4711)
        self._replies = {}
        self.socket = self.open("/rpc/ws")

    def open(self, path, **headers):
        usual = {
            "Box-Control-Token": self.token,
            "Instance-Id": INSTANCE,
            "Workspace-Id": self.context["workspace_uuid"],
            "Placement-Generation": self.context["placement_generation"],
        }
        given = usual | {name.replace("_", "-"): value for name, value in headers.items()}
        socket = connect(
            f"ws://{self.daemon.tcp}{path}",
            additional_headers={f"X-LangBot-{name}": str(value) for name, value in given.items() if value is not None},
            subprotocols=None if path == "/rpc/ws" else ["mcp"],
            max_size=2**24 if path == "/rpc/ws" else 2**20,
            proxy=None,
            close_timeout=1,
        )
        return self._sockets.enter_context(socket)

    def send(self, action, **data):
        number = next(self._numbers)
        self.socket.send(json.dumps({"seq_id": number, "action": action, "data": data, "context": self.context}))
        return number

    def reply_to(self, number):
        while number not in self._replies:
            reply = json.loads(self.socket.recv(PATIENCE_SEC))
            self._replies[reply["seq_id"]] = reply
        reply = self._replies.pop(number)
        assert isinstance(reply["data"], dict)
        if reply["code"]:
            raise BoxError(reply["message"])
        return reply["data"]

    def __call__(self, action, **data):
        return self.reply_to(self.send(action, **data))

    def spec(self, session_id="mcp-shared", **changes):
        """What LangBot sends for an MCP server with its default settings."""
        return {
            "session_id": session_id,
            "cmd": "",
            "workdir": "/workspace",
            "timeout_sec": 30,
            "env": {},
            "network": "on",
            "image": "rockchin/langbot-sandbox:latest",
            "host_path": str(self.workspace),
            "host_path_mode": "rw",
            "mount_path": "/workspace",
            "extra_mounts": [],
            "persistent": True,
            "cpus": 1.0,
            "memory_mb": 1536,
            "pids_limit": 128,
            "read_only_rootfs": False,
            "workspace_quota_mb": 0,
        } | changes

    def create(self, session_id="mcp-shared", **changes):
        return self("box_create_session", **self.spec(session_id, **changes))

    def run(self, cmd, session_id="mcp-shared", **changes):
        return self("box_exec", **self.spec(session_id, cmd=cmd, **changes))

    def start(self, process_id, command, *args, session_id="mcp-shared", **more):
        spec = {"process_id": process_id, "command": command, "args": args, **more}
        return self("box_start_managed_process", session_id=session_id, spec=spec)

    def process(self, process_id, session_id="mcp-shared"):
        return self("box_get_managed_process", session_id=session_id, process_id=process_id)

    def path(self, process_id, session_id="mcp-shared"):
        physical = f"{self.namespace}-g{self.context['placement_generation']}-{session_id}"
        return f"/v1/sessions/{physical}/managed-process/{process_id}/ws"

    def attach(self, process_id, session_id="mcp-shared"):
        return Peer(self.open(self.path(process_id, session_id)))

    def probe(self, process_id="probe", *args, **more):
        """A connection to a new probe in the usual session."""
        self.create()
        shutil.copy(PROBE, self.workspace)
        self.start(process_id, "python3", "/workspace/probe.py", *args, **more)
        peer = self.attach(process_id)
        peer.request("echo", {})
        return peer

    def close(self):
        with self._sockets:
            if self.socket.close_code is None:
                self("box_shutdown")
