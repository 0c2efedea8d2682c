"""`box.ports`, seen from the host and from inside. All that is connected to is the test's own."""

import json
import socket
import subprocess

import psutil
import pytest

from tests.support import images, mocks
from tests.support.harness import PROBE, docker_only, eventually
from tests.support.ports import LISTEN, free_port, knock

# Like a server's `auth` command, it exits as soon as it has answered.
LOGIN_COMMAND = """
import socket, sys
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print("listening", flush=True)
connection, _ = listener.accept()
connection.sendall(b"welcome " + connection.makefile("rb").read().strip() + b"." * 100_000)
"""


@pytest.fixture
def port():
    return free_port()


def open_probe(daemon, name):
    peer = daemon.open(name)
    peer.run(LISTEN)
    return peer


def listen(peer, port, address="127.0.0.1", name="server"):
    peer.run("listen(address, port, name)", address=address, port=port, name=name)


def host_addresses_that_listen(daemon, port):
    held = psutil.Process(daemon.process.pid).net_connections("tcp")
    return {each.laddr.ip for each in held if each.status == psutil.CONN_LISTEN and each.laddr.port == port}


def test_a_callback_comes_from_the_hosts_loopback_and_opens_nothing_else(daemon, port, host_address):
    neighbour = open_probe(daemon, daemon.add_probe())
    listen(neighbour, port, name="neighbour")
    assert knock(port) == "refused"

    name = daemon.add_probe(ports=[port])
    peer = open_probe(daemon, name)
    assert knock(port) == "reset"
    for inside, outside in [("127.0.0.1", "::1"), ("0.0.0.0", "127.0.0.1"), ("::1", "127.0.0.1"), ("::", "::1")]:
        listen(peer, port, inside)
        assert knock(port, outside) == "server got code"

    assert host_addresses_that_listen(daemon, port) == {"127.0.0.1", "::1"}
    if host_address != "127.0.0.1":
        assert knock(port, host_address) == "refused"
    with mocks.web(address=host_address) as web:
        socket.create_connection((host_address, web.port)).close()
        assert peer.value("connect(host, port)", host=host_address, port=web.port) != "ok"
    assert peer.value("[name for _, name in socket.if_nameindex()]") == ["lo"]

    daemon.cli("edit", name, "--unset", "ports")
    assert knock(port) == "refused"


@pytest.mark.slow_on_docker
@pytest.mark.parametrize("network", ["deny", "on", ["api.example.test"]])
def test_it_arrives_with_any_network(daemon, port, network):
    name = daemon.add_probe(ports=[port], network=network)
    peer = open_probe(daemon, name)
    assert knock(port) in ("reset", "refused")
    listen(peer, port)
    assert knock(port) == "server got code"
    # The gate does not take the daemon's knock for the server's wish to go out.
    assert "localhost" not in daemon.log(name)
    peer.close()
    eventually(lambda: knock(port) == "refused")


@docker_only
@pytest.mark.integration
def test_it_needs_no_program_of_the_images(daemon, port):
    entry_point = json.dumps(["/usr/bin/server", "-c", PROBE.read_text()])
    bare = "RUN cd /usr/bin && cp python3 server && rm python3* sh dash bash"
    image = images.derive("boxd-test-no-python", f"{bare}\nENTRYPOINT {entry_point}")
    listen(open_probe(daemon, daemon.add({"box": {"image": image, "ports": [port]}})), port)
    assert knock(port) == "server got code"


@pytest.mark.backend_independent
def test_the_commands_take_and_show_ports(daemon, port):
    name = daemon.add_probe(ports=[port])
    other = free_port()
    daemon.cli("edit", name, "--port", other)
    assert daemon.request("GET", f"/v1/servers/{name}")["box"]["ports"] == sorted({port, other})
    assert f"port {other}" in daemon.cli("ls").stdout

    with socket.create_server(("127.0.0.1", port)):
        tested = daemon.cli("run", "--port", port, "--", "true", input="", check=False)
    assert f"Port {port} cannot be offered" in tested.stderr
    refused = daemon.cli("shell", daemon.add_probe(profile="strict"), "--port", port, "--", "true", check=False)
    assert "box.ports" in refused.stderr


@pytest.mark.slow_on_docker
@pytest.mark.parametrize("is_in_the_spec", [True, False])
def test_a_login_command_gets_the_port_and_its_last_reply_arrives(daemon, port, is_in_the_spec):
    name = daemon.add_probe(ports=[port] if is_in_the_spec else [])
    options = [] if is_in_the_spec else ["--port", str(port)]
    words = [*daemon.program, "shell", name, *options, "--", "python3", "-c", LOGIN_COMMAND, str(port)]
    with subprocess.Popen(words, env=daemon.env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as command:
        try:
            assert command.stdout.readline() == b"listening\n"
            assert knock(port) == "welcome code" + "." * 100_000
            assert command.wait(60) == 0
        finally:
            command.kill()
    assert knock(port) == "refused"
