"""Messages through the relay, to and from a real process."""

import contextlib
import json
import socket
import time

import psutil
import pytest
from websockets.client import ClientProtocol
from websockets.exceptions import ConnectionClosed
from websockets.uri import parse_uri

from tests.support.harness import HAS_FIFOS, PATIENCE_SEC, RefusedError, docker_only, eventually

pytestmark = pytest.mark.stdio

MIB = 1 << 20
FLOOD = "while True: send({'jsonrpc': '2.0', 'method': 'note', 'params': {'text': 'x' * 65536}})"


def padded(size):
    """An `echo` request of exactly `size` bytes."""
    frame = '{"jsonrpc":"2.0","id":7,"method":"echo","params":{"text":"%s"}}'
    return frame % ("0123456789" * (size // 10))[: size - len(frame % "")]


def closed_with(peer):
    with pytest.raises(ConnectionClosed) as closed:
        peer.receive()
    return closed.value.rcvd and closed.value.rcvd.code


def resident_mib(daemon):
    return psutil.Process(daemon.process.pid).memory_info().rss / MIB


@pytest.mark.parametrize("size", [65_535, 65_537, MIB + 1, 20 * MIB])
def test_large_messages_arrive_intact_both_ways(daemon, size):
    peer, frame = daemon.probe(), padded(size)
    peer.socket.send(frame)
    assert peer.receive()["result"] == json.loads(frame)["params"]
    peer.send("run", {"code": "print(frame); stay_silent = True", "variables": {"frame": frame}})
    assert peer.socket.recv(PATIENCE_SEC) == frame


def test_a_message_above_the_cap_fails_alone_and_above_twice_the_cap_closes(start_daemon):
    daemon = start_daemon({"limits": {"max_message_mb": 1}})
    peer = daemon.probe()
    for method, params in ("echo", {"x": "x" * MIB}), ("run", {"code": f"result = 'x' * {MIB}", "variables": {}}):
        with pytest.raises(RefusedError) as error:
            peer.request(method, params)
        assert error.value.code == "message_too_large"
        assert "max_message_mb" in error.value.message
        assert peer.value("1 + 1") == 2
    with pytest.raises(RefusedError) as error:
        peer.value(f"'x' * {2 * MIB}")
    assert error.value.code == "message_too_large"
    assert closed_with(peer) == 1009

    peer = daemon.probe()
    # Only the header of a frame: the refusal must not wait for the rest.
    peer.socket.socket.sendall(b"\x81\xff" + (2 * MIB + 1).to_bytes(8) + b"\0\0\0\0")
    assert closed_with(peer) == 1009


def test_output_is_cut_into_messages_however_it_is_written(daemon):
    peer = daemon.probe()
    notes = [{"jsonrpc": "2.0", "method": "note", "params": {"text": f"検索 🙂\u2028{number}"}} for number in range(5)]
    code = """
lines = [json.dumps(note, ensure_ascii=False).encode() for note in notes]
for byte in lines[0] + b"\\n":
    os.write(1, bytes([byte]))
    __import__("time").sleep(0.002)
os.write(1, b"\\n".join(lines[1:4]) + b"\\n")
os.write(1, lines[4] + b"\\r\\n")
"""
    peer.send("run", {"code": code, "variables": {"notes": notes}})
    assert [peer.socket.recv(PATIENCE_SEC) for _ in notes] == [json.dumps(note, ensure_ascii=False) for note in notes]


def test_a_frame_is_forwarded_as_written_and_a_pretty_printed_one_as_one_line(daemon):
    peer = daemon.probe()
    frame = '{"id": 1e0,  "jsonrpc":"2.0","method":"run","params":{"variables":{},"code":"result = last_line"}}'
    peer.socket.send(frame)
    assert peer.receive()["result"] == frame + "\n"
    request = {"jsonrpc": "2.0", "id": "two", "method": "echo", "params": {"text": "line\nbreak"}}
    peer.socket.send(json.dumps(request, indent=2).replace("\n", "\r\n"))
    assert peer.receive() == {"jsonrpc": "2.0", "id": "two", "result": request["params"]}


def test_a_frame_that_is_no_message_is_answered_and_not_forwarded(daemon):
    peer = daemon.probe()
    peer.socket.send("{not json")
    assert peer.receive()["error"]["code"] == -32700
    assert peer.value("1 + 1") == 2


def test_stdout_that_is_no_message_goes_to_the_log(daemon):
    name = daemon.add_probe()
    noise = ["Starting up", "", "42", '{"level":"info"}']
    assert daemon.open(name).run("print(*noise, sep='\\n', flush=True); result = 'reply'", noise=noise) == "reply"
    assert daemon.log(name).splitlines()[-3:] == list(filter(None, noise))


@pytest.mark.parametrize("unit", ["b'x' * 65536", "(b'y' * 127 + b'\\n') * 512"], ids=["one line", "many lines"])
def test_a_reply_follows_a_flood_on_stderr_and_memory_and_the_log_stay_bounded(start_daemon, unit):
    daemon = start_daemon()
    peer = daemon.probe()
    before = resident_mib(daemon)
    assert peer.run(f"for _ in range(800): sys.stderr.buffer.write({unit})\nresult = 'reply'") == "reply"
    assert resident_mib(daemon) - before < 15
    assert sum(file.stat().st_size for file in (daemon.home / "state/logs").iterdir()) < 3 * MIB


def test_a_stalled_reader_slows_only_itself_and_leaves_memory_flat(start_daemon):
    daemon = start_daemon()
    stalled, neighbour = daemon.connect(daemon.add_probe(), max_queue=1), daemon.probe()
    stalled.request("echo", {})
    before = resident_mib(daemon)
    stalled.send("run", {"code": FLOOD, "variables": {}})
    for _ in range(30):
        assert neighbour.value("1 + 1") == 2
        time.sleep(0.1)
    assert resident_mib(daemon) - before < 15
    # The client that only stalled is kept, and gets more than any buffer held.
    assert {stalled.receive()["method"] for _ in range(1000)} == {"note"}


@pytest.mark.parametrize("code", ["pass", FLOOD], ids=["quiet server", "talkative server"])
def test_a_client_that_vanishes_is_released_and_one_that_answers_pings_is_kept(start_daemon, code):
    daemon = start_daemon({"limits": {"client_timeout_sec": 4}})
    kept, name = daemon.probe(), daemon.add_probe()
    protocol = ClientProtocol(parse_uri(f"ws://localhost/v1/servers/{name}/ws"))
    with contextlib.closing(socket.socket(socket.AF_UNIX)) as silent:
        silent.connect(str(daemon.socket))
        protocol.send_request(protocol.connect())
        silent.sendall(b"".join(protocol.data_to_send()))
        protocol.receive_data(silent.recv(4096))
        request = {"jsonrpc": "2.0", "id": 1, "method": "run", "params": {"code": code, "variables": {}}}
        protocol.send_text(json.dumps(request).encode())
        silent.sendall(b"".join(protocol.data_to_send()))
        assert daemon.processes(name) == 1
        eventually(lambda: not daemon.processes(name), 20)  # The usual deadline is three times that.
    assert kept.value("1 + 1") == 2


def test_a_client_is_kept_while_its_input_waits_on_a_busy_server(start_daemon):
    peer = start_daemon({"limits": {"client_timeout_sec": 3}}).probe()
    sent = [peer.send("run", {"code": "import time; time.sleep(7)", "variables": {}})]
    sent += [peer.send("echo", {"text": "x" * size}) for size in (6 * MIB, 1)]
    assert [peer.receive()["id"] for _ in sent] == sent


@pytest.mark.parametrize("redirect", ["", ">&2"], ids=["stdout", "stderr"])
def test_a_neighbour_is_served_throughout_an_endless_flood(daemon, redirect):
    neighbour, name = daemon.probe(), daemon.add_probe()
    daemon.open(name).send("run", {"code": f"os.system('yes {redirect}')", "variables": {}})
    eventually(lambda: daemon.log(name).endswith("y\ny"))
    assert [neighbour.value("number", number=number) for number in range(200)] == list(range(200))


def test_each_client_has_a_process_of_its_own(daemon):
    name = daemon.add_probe()
    first, second = daemon.open(name), daemon.open(name)
    first.run("mark = 'first'")
    assert (first.value("'mark' in dir()"), second.value("'mark' in dir()")) == (True, False)
    assert first.socket.subprotocol == "mcp"


def test_frames_sent_before_the_server_runs_arrive_in_order(daemon):
    peer = daemon.connect(daemon.add_probe(session="private"))
    # The replies are short, since this client reads nothing while it sends, and would block on long ones.
    sent = [peer.send("run", {"code": "result = len(text)", "variables": {"text": "x" * MIB}}) for _ in range(8)]
    replies = [peer.receive() for _ in sent]
    assert [reply["id"] for reply in replies] == sent
    assert {reply["result"] for reply in replies} == {MIB}


def test_a_crash_at_start_gives_the_status_and_the_end_of_stderr(daemon):
    project = daemon.project({"probe.py": "import not_installed"})
    name = daemon.add_probe(project)
    late = daemon.connect(name)
    eventually(lambda: "exited with status" in daemon.log(name))
    for peer in (late, daemon.connect(name)):
        with pytest.raises(RefusedError) as error:
            peer.request("initialize")
        assert (error.value.code, error.value.phase) == ("process_exited", "start")
        assert "status 1" in error.value.message
        assert error.value.log.endswith("No module named 'not_installed'")
        assert "Nothing was installed" in error.value.hint
        assert closed_with(peer) == 1011


def test_a_crash_in_mid_call_fails_every_open_request_and_the_next_connection_works(daemon):
    name = daemon.add_probe()
    peer = daemon.open(name)
    unanswered = peer.send("run", {"code": "stay_silent = True", "variables": {}})
    # The child keeps the server's stdout open after it has gone.
    crash = peer.send(
        "run", {"code": "subprocess.Popen(['sleep', '600']); sys.exit('ImportError: x')", "variables": {}}
    )
    replies = [peer.receive(), peer.receive()]
    assert [reply["id"] for reply in replies] == [unanswered, crash]
    for error in (reply["error"]["data"] for reply in replies):
        assert (error["code"], error["phase"], error["log"]) == ("process_exited", "run", "ImportError: x")
        assert "status 1" in error["message"]
    assert daemon.open(name).value("1 + 1") == 2


def test_a_reply_written_just_before_the_exit_is_delivered(daemon):
    peer = daemon.probe()
    assert peer.run("send({'jsonrpc': '2.0', 'id': id, 'result': 'x' * 500_000}); os._exit(0)") == "x" * 500_000
    assert closed_with(peer) == 1011


def test_a_program_that_the_image_lacks_is_named(daemon):
    with pytest.raises(RefusedError) as error:
        daemon.open(daemon.add({"command": "jvm", "args": ["-jar", "x.jar"]}))
    assert "no `jvm`" in error.value.message + error.value.hint
    assert "box.image" in error.value.hint


@docker_only  # bubblewrap keeps a copy of the descriptor.
@pytest.mark.skipif(not HAS_FIFOS, reason="the engine tells of the end of stdout only at the exit")
def test_a_server_whose_stdout_ends_counts_as_exited_and_is_stopped(daemon):
    peer = daemon.open(name := daemon.add_probe())
    with pytest.raises(RefusedError) as error:
        peer.run("os.close(1); __import__('time').sleep(600)")
    assert (error.value.code, daemon.processes(name)) == ("process_exited", 0)
