"""A real daemon in a process of its own, and a raw client of its relay."""

import contextlib
import itertools
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from urllib.parse import quote

import docker
import httpx2
import psutil
import pytest
import tomlkit
from mcp import StdioServerParameters
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect, unix_connect

from tests.support import forking

REPOSITORY = Path(__file__).parents[2]
PROBE = Path(__file__).parent / "servers/probe.py"
BASE_IMAGE = "boxd-test-base"
NEW_INTERPRETER = (sys.executable, "-m", "boxd")
# Generous: it only bounds how long a broken test takes to fail.
PATIENCE_SEC = 120
# No test may ask the official MCP registry. One that needs a registry names a stand-in instead.
NO_REGISTRY = {"registry": {"enabled": False}}
HAS_FIFOS = os.environ.get("TEST_DOCKER_STDIO") != "exec"
KILL_ALL = f"kill_all({os.readlink('/proc/self/ns/pid')!r})"

docker_only, bubblewrap_only = pytest.mark.only("docker"), pytest.mark.only("bubblewrap")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="acting as other users takes root")


def missing(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def engine():
    return docker.DockerClient(os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock", version="auto")


def engine_setting():
    return {name: value for name, value in os.environ.items() if name == "DOCKER_HOST"}


def eventually(check, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := check()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return found


def running(marker):
    """The host's processes, in any sandbox, that have this argument."""
    return [each for each in psutil.process_iter(["cmdline"]) if marker in (each.info["cmdline"] or ())]


def marker():
    """An argument that no other test's process has. It is a number, so that `sleep` takes it."""
    return f"600.{secrets.randbelow(10**9)}"


def write(directory, files):
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
    return directory


class RefusedError(Exception):
    """An error object of boxd's, from any route."""

    def __init__(self, error):
        super().__init__(error)
        self.__dict__.update(error)


class Peer:
    """Speaks JSON-RPC over the relay, frame by frame."""

    def __init__(self, socket):
        self.socket = socket
        self._ids = itertools.count(1)

    def send(self, method, params=None):
        number = next(self._ids)
        self.socket.send(json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params}))
        return number

    def receive(self):
        return json.loads(self.socket.recv(PATIENCE_SEC))

    def request(self, method, params=None):
        number, reply = self.send(method, params), self.receive()
        assert reply["id"] == number
        if "error" in reply:
            raise RefusedError(reply["error"].get("data") or reply["error"])
        return reply["result"]

    def run(self, code, **variables):
        """Run statements in the probe, and give the `result` that they set."""
        return self.request("run", {"code": textwrap.dedent(code), "variables": variables})

    def value(self, expression, **variables):
        return self.run(f"result = {expression}", **variables)

    def attempt(self, expression, **variables):
        return self.value(f"attempt(lambda: {expression})", **variables)

    def closing(self):
        """The code and the reason that the daemon closes the connection with, which must be what comes next."""
        with pytest.raises(ConnectionClosed) as closed:
            self.receive()
        return closed.value.rcvd.code, closed.value.rcvd.reason

    def close(self):
        self.socket.close()


class Daemon:
    """A daemon with a home of its own, and the `boxd` command for that home.

    Both are forked from a process that has imported boxd. A test whose subject is how boxd starts or what it imports
    names a `program`, such as `NEW_INTERPRETER`, and that is run instead.
    """

    def __init__(self, folder, config=None, env=None, program=None, backend="docker", **as_user):
        self.backend = backend
        self.home = folder / "home"
        self.root = folder / "root"
        self.output = folder / "daemon.log"
        self.socket = self.home / "boxd.sock"
        self.url = f"unix://{self.socket}"
        self.home.mkdir(exist_ok=True)
        self.root.mkdir(exist_ok=True)
        self.configure(**(config or {}))
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("BOXD_")}
        # With these, no test asks the makers of Python or Node for a version.
        no_mirrors = dict.fromkeys(("UV_PYTHON_INSTALL_MIRROR", "NODEJS_ORG_MIRROR"), (folder / "no-mirror").as_uri())
        self.env = inherited | no_mirrors | {"BOXD_HOME": str(self.home)} | (env or {})
        self.program = [str(word) for word in program or NEW_INTERPRETER]
        self._may_fork = program is None and not as_user
        self.process = None
        self._as_user = as_user
        self._peers = []
        self._names = (f"server{number}" for number in itertools.count())
        self.http = httpx2.Client(
            transport=httpx2.HTTPTransport(uds=str(self.socket)), base_url="http://localhost", timeout=900
        )

    def configure(self, **config):
        usual = {"backend": self.backend, "allowed_mount_roots": [str(self.root)], "base_image": BASE_IMAGE}
        usual |= NO_REGISTRY
        usual |= {} if HAS_FIFOS else {"docker_stdio": "exec"}
        (self.home / "boxd.toml").write_text(tomlkit.dumps(usual | config))

    def start(self):
        with self.output.open("w") as output, open(os.devnull) as nothing:
            options = {"env": self.env, "cwd": "/", "stdin": nothing, "stdout": output, "stderr": output}
            if self._may_fork and forking.can_fork(self.env):
                self.process = forking.ForkedProcess(["serve"], **options)
            else:
                self.process = subprocess.Popen([*self.program, "serve"], **options, **self._as_user)
        eventually(lambda: "is listening" in self.output.read_text() or self.process.poll() is not None, PATIENCE_SEC)
        assert self.process.poll() is None, self.output.read_text()
        return self

    def stop(self):
        self.close_peers()
        self.process.terminate()
        self.process.wait(PATIENCE_SEC)
        assert "Traceback" not in self.output.read_text(), self.output.read_text()

    def close_peers(self):
        while self._peers:
            self._peers.pop().close()

    @property
    def tcp(self):
        return re.search(r"and on (\S+);", self.output.read_text())[1]

    def cli(self, *args, cwd="/", check=True, env=None, **options):
        args = [str(word) for word in args]
        env = self.env | (env or {})
        if self._may_fork and forking.can_fork(env) and options.keys() <= {"input", "timeout"}:
            done = forking.run(args, env=env, cwd=cwd, **options)
        else:
            done = subprocess.run([*self.program, *args], env=env, cwd=cwd, capture_output=True, text=True, **options)
        assert not check or done.returncode == 0, done.stderr
        return done

    def editor_entry(self, *args, env=None, cwd="/"):
        """`boxd run`, as the SDK's `stdio_client` takes it. Like an editor, that passes on almost no variables."""
        words = [*self.program[1:], "run", *map(str, args)]
        env = {"BOXD_HOME": str(self.home), "PATH": "/usr/bin:/bin"} | engine_setting() | (env or {})
        return StdioServerParameters(command=self.program[0], args=words, env=env, cwd=cwd)

    def request(self, method, path, body=None):
        reply = self.http.request(method, path, json=body)
        if reply.is_error:
            raise RefusedError(reply.json()["error"])
        return reply.json() if reply.content else None

    def project(self, files=None):
        """A new directory under the mount root, with the probe in it."""
        folder = self.root / f"project-{next(self._names)}"
        folder.mkdir()
        shutil.copy(PROBE, folder)
        return write(folder, files or {})

    def add(self, spec, name=None):
        name = name or next(self._names)
        self.request("PUT", f"/v1/servers/{name}", spec)
        return name

    def add_probe(self, project=None, *, env=None, args=(), **box):
        box = {"host_path": str(project or self.project()), **box}
        return self.add({"command": "python3", "args": ["probe.py", *args], "env": env or {}, "box": box})

    def probe(self, project=None, **options):
        """A connection to a new probe, which has answered."""
        return self.open(self.add_probe(project, **options))

    def open(self, name):
        peer = self.connect(name)
        peer.request("echo", {})
        return peer

    def connect(self, name, token=None, **options):
        """With a token, over TCP."""
        address = f"ws://{self.tcp if token else 'localhost'}/v1/servers/{quote(name)}/ws"
        options = {"subprotocols": ["mcp"], "max_size": None, "ping_interval": None, "close_timeout": 1, **options}
        stack = contextlib.ExitStack()
        self._peers.append(stack)
        if token:
            return Peer(stack.enter_context(connect(f"{address}?token={token}", proxy=None, **options)))
        return Peer(stack.enter_context(unix_connect(str(self.socket), address, **options)))

    def follow(self, path, body=None):
        """The events of a route that streams its progress."""
        reply = self.http.post(path, json=body)
        *events, last = [json.loads(line) for line in reply.text.splitlines()]
        if "error" in last:
            raise RefusedError(last["error"])
        assert last == {"event": "done"}
        return events

    def prepare(self, name):
        return self.follow(f"/v1/servers/{name}/prepare")

    def log(self, name):
        return "\n".join(entry["text"] for entry in self.request("GET", f"/v1/servers/{name}/logs?tail=9999")["logs"])

    def reload(self, **config):
        self.configure(**config)
        return self.request("POST", "/v1/daemon/reload")

    def audit(self, kind=None):
        return self.request("GET", "/v1/audit?tail=100000" + (f"&kind={kind}" if kind else ""))["audit"]

    def metrics(self):
        """By each sample's name and the values of its labels."""
        samples = (
            each for family in text_string_to_metric_families(self.http.get("/metrics").text) for each in family.samples
        )
        return {
            " ".join([each.name, *(each.labels[key] for key in sorted(each.labels))]): each.value for each in samples
        }

    def processes(self, name):
        return self.request("GET", f"/v1/servers/{name}")["status"]["processes"]

    def environments(self):
        return sorted(os.listdir(self.home / "state/environments"))

    def sandboxes(self):
        """Those that mount this daemon's state, found without boxd's help."""
        if self.backend == "bubblewrap":
            found = [
                each
                for each in psutil.process_iter(["cmdline"])
                if (line := each.info["cmdline"]) and line[0].endswith("bwrap") and f"{self.home}/" in " ".join(line)
            ]
            # The outer bwrap and the one that is pid 1 inside have the same command line.
            return list({tuple(each.info["cmdline"]) for each in found})
        with contextlib.closing(engine()) as client:
            found = client.api.containers(all=True)
        return [each for each in found if any(m["Source"].startswith(f"{self.home}/") for m in each["Mounts"])]
