"""Host lists, seen from inside. All that is asked for is a mock on this machine."""

import base64
import contextlib
import json
import os
import shlex
import socket
import sys

import psutil
import pytest
import trustme

from tests.support import images, mocks
from tests.support.harness import REPOSITORY, RefusedError, docker_only, eventually, write
from tests.support.index import Index

API = "api.example.test"
PRELUDE = """
    import socket, ssl, urllib.request

    def get(url, **options):
        try:
            return urllib.request.urlopen(url, timeout=30, **options).read().decode()
        except OSError as error:
            return type(getattr(error, "reason", error)).__name__.replace("RemoteDisconnected", "ConnectionResetError")

    def connect(host, port):
        with socket.socket() as link:
            return attempt(lambda: link.connect((host, port)))
"""


@pytest.fixture
def web():
    with mocks.web() as server:
        server.entry, server.url = f"{API}:{server.port}=127.0.0.1", f"http://{API}:{server.port}/"
        yield server


def gated(daemon, *hosts, name=None, **options):
    peer = daemon.open(name or daemon.add_probe(network=list(hosts), **options))
    peer.run(PRELUDE)
    return peer


def refusals(daemon, name):
    return [line for line in daemon.log(name).splitlines() if line.startswith("Refused")]


@pytest.fixture
def resolving(start_daemon, tmp_path):
    """Starts a daemon whose own lookups are answered from a table."""

    def start(table, config=None, env=None):
        (file := tmp_path / "names.json").write_text(json.dumps(table))
        unset = {name: "" for name in os.environ if name.lower().endswith("_proxy")}
        return start_daemon(
            config, unset | (env or {}), program=[sys.executable, REPOSITORY / "tests/support/resolving.py", file]
        )

    return start


def test_a_listed_host_is_reached_and_nothing_else_is(daemon, web, host_address):
    with mocks.web(address=host_address) as other:
        peer = gated(daemon, web.entry)
        assert peer.value("get(url)", url=web.url) == f"hello {API}"
        assert peer.value("get(url)", url=f"http://other.example.test:{web.port}/") == "gaierror"
        assert peer.value("get(url)", url=f"http://sub.{API}:{web.port}/") == "gaierror"
        for host, port in (API, other.port), (API, 80), ("127.0.0.1", web.port), ("localhost", web.port):
            assert peer.value("connect(host, port)", host=host, port=port) == "ECONNREFUSED"
        assert peer.value("connect(host, port)", host=host_address, port=other.port) in ("ECONNREFUSED", "ENETUNREACH")
        assert peer.value("[name for _, name in socket.if_nameindex()]") == ["lo"]
        assert not peer.value("[name for name in os.environ if 'proxy' in name.lower()]")
        assert (len(web.seen), other.seen) == (1, [])

        control = gated(daemon, name=daemon.add_probe(network="on"))
        assert control.value("connect(host, port)", host=host_address, port=other.port) == "ok"


def test_no_datagram_gets_out_so_neither_does_dns(daemon, web, host_address):
    send = "attempt(lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(text.encode(), (host, port)))"
    with socket.socket(type=socket.SOCK_DGRAM) as resolver:
        resolver.bind((host_address, 0))
        resolver.settimeout(30)
        where = {"host": host_address, "port": resolver.getsockname()[1]}
        gated(daemon, web.entry, "*").value(send, text="gated", **where)
        assert gated(daemon, name=daemon.add_probe(network="on")).value(send, text="open", **where) == "ok"
        assert resolver.recv(100) == b"open"


def test_node_and_aiohttp_get_through_unmodified(daemon, web):
    project = daemon.project({"requirements.txt": "aiohttp"})
    peer = gated(daemon, web.entry, project=project, startup_timeout_sec=280)
    script = "fetch(process.argv[1]).then(r => r.text(), e => e.cause.code).then(console.log)"
    node = "subprocess.check_output(['node', '-e', script, url], text=True).strip()"
    assert peer.value(node, script=script, url=web.url) == f"hello {API}"
    assert peer.value(node, script=script, url="http://other.example.test/") == "ENOTFOUND"
    peer.run("""
        import aiohttp, asyncio

        async def fetch(url, family):
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(family=family)) as session:
                return await (await session.get(url)).text()
    """)
    # With AF_INET it asks for AI_ADDRCONFIG, which fails where 127.0.0.1 is the only address.
    for family in (socket.AF_UNSPEC, socket.AF_INET):
        assert peer.value("asyncio.run(fetch(url, family))", url=web.url, family=int(family)) == f"hello {API}"


def test_a_real_server_with_a_guard_of_its_own_against_private_addresses_gets_through(daemon, web):
    box = {"network": [web.entry], "startup_timeout_sec": 280}
    name = daemon.add({"command": "uvx", "args": ["mcp-server-fetch==2026.10.24"], "box": box})
    assert f"hello {API}" in daemon.cli("call", name, "fetch", json.dumps({"url": web.url, "raw": True})).stdout


def test_tls_is_end_to_end_and_checked_by_name(daemon):
    authority = trustme.CA()
    with mocks.web(authority.issue_cert(API)) as secure:
        peer = gated(daemon, f"{API}:{secure.port}=127.0.0.1", f"wrong.test:{secure.port}=127.0.0.1")
        fetch = "get(f'https://{host}:{port}/', context=ssl.create_default_context(cadata=ca))"
        given = {"port": secure.port, "ca": authority.cert_pem.bytes().decode()}
        assert peer.value(fetch, host=API, **given) == f"hello {API}"
        assert peer.value(fetch, host="wrong.test", **given) == "SSLCertVerificationError"


@pytest.mark.parametrize(
    ("entry", "host"),
    [
        ("db:{}=127.0.0.1", "DB."),
        ("localhost:{}", "localhost"),
        ("10.9.8.7:{}=127.0.0.1", "10.9.8.7"),
        ("30.64.0.2:{}=127.0.0.1", "30.64.0.2"),
    ],
)
def test_a_raw_client_hears_a_server_that_speaks_first_and_both_ends_see_the_end(daemon, entry, host):
    with mocks.echo() as database:
        talk = """
            data = os.urandom(8 << 20)
            with socket.create_connection((host, port), 60) as link, link.makefile("rb") as replies:
                greeting = replies.readline()
                link.sendall(data)
                link.shutdown(socket.SHUT_WR)
                result = [greeting.decode(), replies.read() == data]
        """
        assert gated(daemon, entry.format(database.port)).run(talk, host=host, port=database.port) == ["ready\n", True]


@pytest.mark.parametrize("nothing", [[], "deny"], ids=str)
def test_an_empty_list_denies_everything_and_says_so(daemon, web, nothing):
    name = daemon.add_probe(network=nothing)
    peer = gated(daemon, name=name)
    assert peer.value("get(url)", url=web.url) == "gaierror"
    assert peer.value("connect('localhost', port)", port=web.port) == "ECONNREFUSED"
    assert peer.value("socket.getfqdn() != ''")
    eventually(lambda: len(refusals(daemon, name)) == 2)
    assert [line.split("--network ")[1] for line in refusals(daemon, name)] == [f"{API}`.", f"localhost:{web.port}`."]
    assert web.seen == []


def test_a_refusal_is_told_once_and_its_command_allows_it(daemon, web):
    name = daemon.add_probe(network=["first.test"])
    for _ in range(2):
        peer = gated(daemon, name=name)
        assert peer.value("[connect('localhost', port) for _ in range(5)]", port=web.port) == ["ECONNREFUSED"] * 5
        assert peer.value("[connect('unlisted.test', 80) != 'ok' for _ in range(5)]") == [True] * 5
    command = f"boxd edit {name} --network localhost:{web.port}"
    for said in (daemon.cli("logs", name).stdout, daemon.cli("test", name).stderr):
        assert (said.count(f"`{command}`"), said.count("Refused unlisted.test")) == (1, 1)
    assert [each["event"] for each in daemon.audit("refusal") if each.get("server") == name] == ["host_refused"] * 2

    daemon.cli(*shlex.split(command)[1:])
    assert daemon.request("GET", f"/v1/servers/{name}")["box"]["network"] == ["first.test", f"localhost:{web.port}"]
    assert gated(daemon, name=name).value("get(url)", url=f"http://localhost:{web.port}/") == "hello localhost"
    said = daemon.cli("test", name).stderr
    assert (said.count("Refused"), said.count("Refused unlisted.test")) == (1, 1)
    daemon.cli("edit", name, "--env", "MODE=other")
    assert "Refused" not in daemon.cli("test", name).stderr


def test_a_server_that_dies_of_a_refusal_has_the_command_in_its_error(daemon):
    project = daemon.project(
        {"probe.py": "import os, socket; socket.getaddrinfo(f's3.{os.getenv(\"REGION\")}.test', 443)"}
    )
    name = daemon.add_probe(project, network="deny", env={"REGION": "EU-west"})
    done = daemon.cli("test", name, check=False)
    command = done.stderr.partition("hint: ")[2].split("`")[1]
    assert (command, "eu-west" in done.stderr.lower()) == (f"boxd edit {name} --network 's3.{{REGION}}.test'", False)
    daemon.cli(*shlex.split(command)[1:])
    assert daemon.request("GET", f"/v1/servers/{name}")["box"]["network"] == ["s3.eu-west.test"]
    words = ("run", "--network", "deny", "--", "python3", "-c", "import socket; socket.getaddrinfo('wanted.test', 80)")
    assert "add `--network wanted.test` before the `--`" in daemon.cli(*words, input="", check=False).stderr


def test_made_up_names_and_broken_queries_neither_fill_the_log_nor_stop_the_gate(daemon, web):
    name = daemon.add_probe(network=[web.entry])
    peer = gated(daemon, name=name)
    peer.run(r"""
        noise = socket.socket(type=socket.SOCK_DGRAM)
        noise.settimeout(30)
        for packet in (b"", b"\xff" * 600, bytes(12), b"\0\0\0\0\0\1" + bytes(6) + b"\xc0\x0c\0\1\0\1"):
            noise.sendto(packet, ("127.0.0.1", 53))
        noise.sendto(b"\0\0\0\0\0\1" + bytes(6) + b"\x0a`id`\x1b[2J;x\0\0\1\0\1", ("127.0.0.1", 53))
        assert noise.recv(512)[3] & 15 == 3
        for number in range(300):
            attempt(lambda: socket.gethostbyname(f"n{number}.test"))
    """)
    assert peer.value("get(url)", url=web.url) == f"hello {API}"
    assert len(refusals(daemon, name)) == 100
    assert "More than 100 hosts" in daemon.log(name)
    assert "`id`" not in daemon.log(name)


def test_neither_a_wildcard_nor_a_name_reaches_loopback_and_an_address_does(resolving, web):
    daemon = resolving({API: ["127.0.0.1"], "mapped.example.test": ["::ffff:127.0.0.1"]})
    for entry in (f"*:{web.port}", f"*.example.test:{web.port}", f"{API}:{web.port}"):
        name = daemon.add_probe(network=[entry])
        peer = gated(daemon, name=name)
        assert peer.value("get(url)", url=web.url) == "ConnectionResetError"
        assert "a loopback address" in refusals(daemon, name)[0]
        assert f"--network {web.entry}`" in refusals(daemon, name)[0]
        for host in ("mapped.example.test", "127.0.0.1", "127.9.9.9", "30.64.9.9", "localhost"):
            assert not peer.value("get(url)", url=f"http://{host}:{web.port}/").startswith("hello")
    assert web.seen == []
    assert gated(daemon, f"*:{web.port}", web.entry).value("get(url)", url=web.url) == f"hello {API}"


@docker_only
def test_a_name_reaches_a_private_address_the_one_that_was_checked_and_a_wildcard_does_not(resolving, host_address):
    daemon = resolving(
        {API: [host_address, "127.0.0.1"], "wild.example.test": [host_address], "named.test": [host_address]}
    )
    with mocks.web(address=host_address) as web:
        peer = gated(daemon, f"{API}:{web.port}", f"*.example.test:{web.port}", f"named.test:{web.port}=public")
        assert peer.value("get(url)", url=f"http://named.test:{web.port}/") == "ConnectionResetError"
        assert peer.value("get(url)", url=f"http://wild.example.test:{web.port}/") == "ConnectionResetError"
        assert peer.value("get(url)", url=f"http://{API}:{web.port}/") == f"hello {API}"
        assert peer.value("get(url)", url=f"http://{API}:{web.port}/") == "ConnectionResetError"
        assert len(web.seen) == 1


def test_the_daemons_proxy_gets_the_checked_address_and_the_server_never_sees_the_proxy(resolving, web):
    # The proxy goes to the mock whatever it is asked for, so no connection is made to these addresses.
    table = {"public.example.test": ["192.88.100.1", "10.0.0.1"], "inner.example.test": ["10.0.0.1"]}
    with mocks.proxy(web.port, "Basic " + base64.b64encode(b"me:p@ss").decode()) as proxy:
        env = {"HTTPS_PROXY": f"http://me:p%40ss@127.0.0.1:{proxy.port}", "NO_PROXY": ".direct.test"}
        daemon = resolving(table, env=env)
        name = daemon.add_probe(network=["*.example.test:81", "named.test:81", "a.direct.test:81", web.entry])
        peer = gated(daemon, name=name)

        def get(host):
            return peer.value("get(url)", url=f"http://{host}:81/")

        assert [get("public.example.test"), get("named.test")] == ["hello public.example.test", "hello named.test"]
        for refused in ("inner.example.test", "unresolved.example.test", "a.direct.test"):
            assert get(refused) == "ConnectionResetError"
        assert peer.value("get(url)", url=web.url) == f"hello {API}"
        assert proxy.seen == ["192.88.100.1:81", "named.test:81"]
        assert "set proxy_resolves" in daemon.log(name)
        assert "p%40ss" not in daemon.log(name) + daemon.output.read_text() + peer.value("str(os.environ)")

        daemon.reload(gate={"proxy_resolves": True})
        peer = gated(daemon, "*.example.test:81")
        assert get("unresolved.example.test") == "hello unresolved.example.test"
        peer = gated(daemon, "*:81")
        assert get("a.localhost") in ("ConnectionResetError", "ConnectionRefusedError")
        assert get("0x7f000001") == "ConnectionResetError"
        assert proxy.seen[2:] == ["unresolved.example.test:81"]


def test_a_connection_through_a_tls_proxy_ends_once_the_server_has_closed_it(resolving, tmp_path):
    (authority := trustme.CA()).cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
    with mocks.echo() as database, mocks.proxy(database.port, None, authority.issue_cert("127.0.0.1")) as proxy:
        env = {"HTTPS_PROXY": f"https://127.0.0.1:{proxy.port}", "SSL_CERT_FILE": str(ca_file)}
        peer = gated(resolving({}, {"gate": {"max_connections": 1}}, env), "db.test:81")
        greeting = "attempt(lambda: socket.create_connection(('db.test', 81), 30).recv(9))"
        assert peer.value(greeting) == "ok"
        eventually(lambda: peer.value(greeting) == "ok")
        assert proxy.seen == ["db.test:81"] * 2


def test_the_command_for_another_port_keeps_the_hosts_address(daemon, web):
    name = daemon.add_probe(network=[f"{API}:1=127.0.0.1"])
    assert gated(daemon, name=name).value("get(url)", url=web.url) == "ConnectionRefusedError"
    assert f"--network {web.entry}`" in eventually(lambda: refusals(daemon, name))[0]
    assert [each["by"] for each in daemon.audit("refusal") if each.get("server") == name] == ["sandbox"]


def test_a_host_that_is_allowed_and_down_is_told_apart_from_a_refusal(daemon):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        name = daemon.add_probe(network=[f"down.test:{port}=127.0.0.1"])
        assert gated(daemon, name=name).value("get(url)", url=f"http://down.test:{port}/") == "ConnectionResetError"
    assert f"down.test:{port} is allowed, but could not be reached: Connection refused." in daemon.log(name)
    assert "could not be reached" not in daemon.cli("test", name).stderr


def test_an_installer_reaches_its_index_through_the_gate_and_only_if_that_is_listed(resolving, tmp_path):
    index = Index("127.0.0.1", tmp_path, name="index.example.test")
    index.publish("gatedlib", "1.0")
    port = int(index.host.partition(":")[2])
    with mocks.proxy(port) as proxy:
        env = {
            "UV_DEFAULT_INDEX": index.python_url,
            "HTTPS_PROXY": f"http://127.0.0.1:{proxy.port}",
            "UV_HTTP_RETRIES": "0",
        }
        daemon = resolving(
            {}, {"install": {"ca_file": str(index.ca_file), "env": env}}, {"UV_INDEX": "", "PIP_EXTRA_INDEX_URL": ""}
        )
        name = daemon.add_probe(daemon.project({"requirements.txt": "gatedlib"}), install_network="deny")
        with pytest.raises(RefusedError) as error:
            daemon.open(name)
        assert error.value.code == "install_failed"
        assert daemon.log(name).count(f"`boxd edit {name} --install-network index.example.test`") == 1
        assert (index.requests, proxy.seen) == ([], [])

        daemon.cli("edit", name, "--install-network", index.host)
        peer = gated(daemon, name=name)
        assert peer.value("__import__('gatedlib').VERSION") == "1.0"
        assert set(proxy.seen) == {index.host}
        assert peer.value("connect('index.example.test', port)", port=port) != "ok"
    index.close()


@docker_only
def test_servers_with_a_list_share_a_session_with_no_other_and_any_image_has_a_gate(daemon, web):
    first, second = (daemon.add_probe(network=[web.entry], image=images.PIP_ONLY_IMAGE) for _ in range(2))
    peers = [gated(daemon, name=name) for name in (first, first, second)]
    assert {peer.value("get(url)", url=web.url) for peer in peers} == {f"hello {API}"}
    one, again, other = (peer.value("socket.gethostname()") for peer in peers)
    assert one == again != other


def test_where_the_gate_cannot_start_there_is_no_network_and_the_next_connection_tries_again(
    start_daemon, web, tmp_path
):
    sabotage = f"""
        import os, boxd.cli
        from boxd.backends.local import gate_sockets
        orders = gate_sockets.helper_orders
        broken = {str(tmp_path / "broken")!r}
        gate_sockets.helper_orders = lambda routes: orders(routes) + ["listen:192.0.2.1:1"] * os.path.exists(broken)
        boxd.cli.main()
    """
    daemon = start_daemon(program=[sys.executable, write(tmp_path, {"main.py": sabotage, "broken": ""}) / "main.py"])
    name = daemon.add_probe(network=[web.entry])
    peer = gated(daemon, name=name)
    assert peer.value("[get(url), len(socket.if_nameindex())]", url=web.url) == ["gaierror", 1]
    assert "The gate could not start (OSError: [Errno 99]" in daemon.log(name)
    (tmp_path / "broken").unlink()
    assert gated(daemon, name=name).value("get(url)", url=web.url) == f"hello {API}"


def test_connections_are_bounded_and_all_of_a_gate_goes_with_its_session(start_daemon):
    daemon = start_daemon({"gate": {"max_connections": 3}})
    daemon.probe(session="private", network="deny").close()
    eventually(lambda: not daemon.sandboxes() and not daemon.request("GET", "/v1/sessions")["sessions"])

    def held():
        links = []
        for fd in os.listdir(f"/proc/{daemon.process.pid}/fd"):
            with contextlib.suppress(FileNotFoundError):  # The daemon has closed it meanwhile.
                links.append(os.readlink(f"/proc/{daemon.process.pid}/fd/{fd}"))
        unix = {each.fd for each in psutil.Process(daemon.process.pid).net_connections("unix")}
        return sum("socket:" in link for link in links) - len(unix)

    before = held()
    with mocks.echo() as database:
        name = daemon.add_probe(network=[f"localhost:{database.port}"], session="private")
        peer = gated(daemon, name=name)
        # By address, since a reset that comes before `connect` returns would have a name's next address tried.
        hold = "attempt(lambda: (links.append(socket.create_connection(('127.0.0.1', port), 30)), links[-1].recv(9)))"
        assert peer.value(f"[{hold} for _ in range(4)]", links=[], port=database.port) == ["ok"] * 3 + ["ECONNRESET"]
        assert "max_connections" in daemon.log(name)
        assert held() > before
        peer.close()
        eventually(lambda: held() == before and not daemon.sandboxes())
