"""`box.browser`, with Debian's Chromium and pages that the tests serve."""

import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.harness import bubblewrap_only

PLAYWRIGHT = "@playwright/mcp@0.0.86"
DEVTOOLS = ["chrome-devtools-mcp@1.13.0", "--no-usage-statistics", "--no-performance-crux"]


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    """Where this machine's loopback serves a page."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "index.html").write_text("<title>Served</title><h1>A heading</h1>")
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def add(daemon, port, *args):
    box = {"browser": True, "network": [f"site.test:{port}=127.0.0.1"]}
    name = daemon.add({"command": "npx", "args": ["-y", *args], "box": box})
    daemon.prepare(name)
    return name


def connect(daemon, name):
    peer = daemon.connect(name)
    client = {"name": "test", "version": "1"}
    peer.request("initialize", {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client})
    return peer


def call(peer, tool, **arguments):
    number = peer.send("tools/call", {"name": tool, "arguments": arguments})
    reply = peer.receive()
    while reply.get("id") != number:
        reply = peer.receive()
    return reply["result"]["content"][0]["text"]


def is_a_kept_png(daemon, filename):
    (file,) = (daemon.home / "state/homes").rglob(filename)
    return file.read_bytes().startswith(b"\x89PNG")


@bubblewrap_only
def test_the_browser_starts_unaided_and_reaches_only_its_hosts(daemon, port):
    peer = daemon.probe(browser=True, network=[f"site.test:{port}=127.0.0.1"])
    dump = "subprocess.run([program, '--dump-dom', url], capture_output=True, text=True).stdout"
    assert "A heading" in peer.value(dump, program="/opt/google/chrome/chrome", url=f"http://site.test:{port}/")
    assert "A heading" not in peer.value(dump, program="google-chrome", url=f"http://127.0.0.1:{port}/")
    assert "NoNewPrivs:\t1" in peer.value("open('/proc/self/status').read()")

    assert not daemon.probe().value("os.path.exists('/opt/google/chrome/chrome')")


@pytest.mark.integration
def test_playwrights_server_opens_a_page_for_each_client_and_keeps_screenshots(daemon, port):
    name = add(daemon, port, PLAYWRIGHT)
    # Both have the same HOME, and so ask for the same profile.
    for peer in [connect(daemon, name), connect(daemon, name)]:
        assert "Page Title: Served" in call(peer, "browser_navigate", url=f"http://site.test:{port}/")
    assert "A heading" in call(peer, "browser_snapshot")
    call(peer, "browser_take_screenshot", filename="playwright.png")
    assert is_a_kept_png(daemon, "playwright.png")
    assert "Refused" not in daemon.log(name)


@pytest.mark.integration
def test_an_install_may_ask_playwright_for_the_browser_and_its_libraries_and_gets_no_root(daemon):
    # Nothing listens at that address in the sandbox, so a download would fail the install.
    install = "PLAYWRIGHT_DOWNLOAD_HOST=http://127.0.0.1:1 node_modules/.bin/playwright install --with-deps chromium"
    box = {"browser": True, "setup": f"{install} && ! sudo -- sh -c id"}
    name = daemon.add({"command": "npx", "args": ["-y", PLAYWRIGHT], "box": box})
    daemon.prepare(name)
    assert "a sandbox has no root" in daemon.log(name)


@bubblewrap_only
@pytest.mark.integration
def test_the_devtools_server_opens_a_page_and_keeps_screenshots(daemon, port):
    peer = connect(daemon, add(daemon, port, *DEVTOOLS))
    assert "Served" in call(peer, "new_page", url=f"http://site.test:{port}/")
    call(peer, "take_screenshot", pageId=2, filePath="devtools.png")
    assert is_a_kept_png(daemon, "devtools.png")
