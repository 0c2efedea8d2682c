"""`boxd shell`, through pipes and at a terminal."""

import contextlib
import os
import select
import signal
import subprocess
import termios

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.harness import BASE_IMAGE, PATIENCE_SEC, bubblewrap_only, docker_only, eventually, marker, running


def start_shell(daemon, *words, **streams):
    return subprocess.Popen([*daemon.program, "shell", *words], env=daemon.env, cwd="/", **streams)


class Screen:
    """The user's end of a terminal on which `boxd shell` runs."""

    def __init__(self, daemon, *words):
        self.keyboard, self.device = os.openpty()
        termios.tcsetwinsize(self.device, (30, 100))
        self.process = start_shell(daemon, *words, stdin=self.device, stdout=self.device, stderr=self.device)
        self._unread = b""

    def type(self, keys):
        os.write(self.keyboard, keys.encode())

    def expect(self, text):
        while text.encode() not in self._unread:
            assert select.select([self.keyboard], [], [], PATIENCE_SEC)[0], self._unread
            self._unread += os.read(self.keyboard, 65536)
        self._unread = self._unread.partition(text.encode())[2]

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard)
        os.close(self.device)


def test_a_command_has_the_sandbox_of_a_server_that_cannot_start(daemon):
    mounted = daemon.project({"data": "mounted"})
    unseen = daemon.project({"data": "unseen"})
    project = daemon.project({"probe.py": "raise SystemExit(3)"})
    name = daemon.add_probe(project, env={"KEY": "the key"}, mounts=[str(mounted)])

    script = f"echo $KEY; cat probe.py {mounted}/data {unseen}/data; echo kept > ~/note; exit 7"
    done = daemon.cli("shell", name, "--", "sh", "-c", script, input="", check=False)
    assert (done.returncode, done.stdout) == (7, "the key\nraise SystemExit(3)mounted")
    assert "No such file" in done.stderr
    assert daemon.cli("shell", name, input="cat ~/note").stdout == "kept\n"

    servers = daemon.request("GET", "/v1/servers?details=true")["servers"]
    assert [server["status"]["error"] for server in servers if server["name"] == name] == [None]
    opened = [entry for entry in daemon.audit("change") if entry["event"] == "shell_opened"]
    assert [entry.get("program") for entry in opened if entry["server"] == name] == ["sh", None]


@pytest.mark.stdio
def test_bytes_pass_unchanged_and_a_signal_gets_past_unread_input(daemon):
    name = daemon.add_probe()
    data = os.urandom(2_000_000)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    copying = start_shell(daemon, name, "--", "sh", "-c", r"cat; printf '\377\r' >&2", **pipes)
    assert copying.communicate(data, PATIENCE_SEC) == (data, b"\xff\r")

    script = "trap 'exit 9' USR1; echo ready; sleep 600 & wait"
    with (
        open("/dev/zero") as endless,
        start_shell(daemon, name, "--", "sh", "-c", script, stdin=endless, stdout=subprocess.PIPE) as waiting,
    ):
        assert waiting.stdout.readline() == b"ready\n"
        waiting.send_signal(signal.SIGUSR1)
        assert waiting.wait(PATIENCE_SEC) == 9


@pytest.mark.slow_on_docker
def test_at_a_terminal_the_shell_has_a_terminal_of_its_own(daemon):
    name = daemon.add_probe()
    seconds = marker()
    with contextlib.closing(Screen(daemon, name)) as screen:
        screen.expect(f"[{name}] ")
        screen.type(f'test "$(stat -Lc %d /dev/stdin)" != {os.fstat(screen.device).st_dev} && stty size\r')
        screen.expect("30 100")

        termios.tcsetwinsize(screen.device, (40, 90))
        screen.process.send_signal(signal.SIGWINCH)
        screen.type(f"sleep {seconds}\r")
        eventually(lambda: running(seconds))
        screen.type("\x03")
        eventually(lambda: not running(seconds))
        screen.type("stty size; (exit 5)\r")
        screen.expect("40 90")
        screen.expect(f"[{name}] ")

        screen.type("\x04")
        assert screen.process.wait(PATIENCE_SEC) == 5
        assert termios.tcgetattr(screen.device)[3] & termios.ICANON


@docker_only
@pytest.mark.integration
def test_an_image_without_python_has_a_terminal_too_and_words_stay_words(daemon):
    name = daemon.add({"command": "cat", "box": {"image": BASE_IMAGE}})
    script = 'command -v python3 || stty size; printf "<%s>" "$@"; exit 4'
    with contextlib.closing(Screen(daemon, name, "--", "sh", "-c", script, "sh", "it's $(id)", "", "a\n")) as screen:
        screen.expect("30 100\r\n<it's $(id)><><a\r\n>")
        assert screen.process.wait(PATIENCE_SEC) == 4


@bubblewrap_only
def test_only_an_admin_gets_a_shell_and_it_ends_with_its_client_or_the_daemon(start_daemon):
    daemon = start_daemon({"listen": "127.0.0.1:0"})
    name = daemon.add_probe()
    address = f"ws://{daemon.tcp}/v1/servers/{name}/shell?token="
    tokens = {
        admin: daemon.request("POST", "/v1/tokens", {"name": f"t{admin}", "admin": admin}) for admin in (False, True)
    }
    with pytest.raises(InvalidStatus, match="403"):
        connect(address + tokens[False]["token"], proxy=None)

    seconds = marker()
    with connect(address + tokens[True]["token"], proxy=None) as socket:
        socket.send(f'{{"command": ["sleep", "{seconds}"]}}')
        eventually(lambda: running(seconds))
    eventually(lambda: not running(seconds))

    with connect(address + tokens[True]["token"], proxy=None) as socket:
        socket.send("{}")
        next(frame for frame in socket if '"done"' in frame)
        daemon.process.terminate()
        assert "shutting down" in next(frame for frame in socket if '"exit"' in frame)
