"""A key that is written into a command line, or into a URL, reaches its server and nobody else."""

import json

import pytest

from tests.support.harness import RefusedError, eventually

pytestmark = pytest.mark.slow_on_docker

KEY = "hunter-of-keys"
COMMAND_LINES = "sh('cat /proc/[0-9]*/cmdline')"


@pytest.mark.parametrize("args", [["--api-key", KEY], [f"postgres://me:{KEY}@db.example.com/app"]], ids=str)
def test_no_neighbour_listing_or_log_has_it(daemon, args):
    name = daemon.add_probe(args=args)
    server, neighbour = daemon.open(name), daemon.probe()
    assert KEY in server.value(COMMAND_LINES)
    assert KEY not in neighbour.value(COMMAND_LINES)

    server.run("print('argv:', sys.argv, file=sys.stderr, flush=True)")
    eventually(lambda: "argv:" in daemon.log(name))
    shown = [daemon.log(name), json.dumps(daemon.audit()), daemon.http.get("/v1/servers?details=true").text]
    for command in (["ls"], ["ls", "--json"], ["ps", "--json"], ["export", "--specs"], ["export", "--client=langbot"]):
        done = daemon.cli(*command)
        shown.append(done.stdout + done.stderr)
    assert [text for text in shown if KEY in text] == []


def test_writing_back_what_was_shown_keeps_it(daemon):
    name = daemon.add_probe(args=["--api-key", KEY])
    spec = daemon.request("GET", f"/v1/servers/{name}")
    assert spec["args"] == ["probe.py", "--api-key", "<hidden>"]
    daemon.add(spec | {"args": [*spec["args"], "-v"]}, name)
    assert daemon.open(name).value("sys.argv[1:]") == ["--api-key", KEY, "-v"]
    with pytest.raises(RefusedError, match="Give the real value"):
        daemon.add(spec)


def test_a_remote_servers_key_is_kept_only_for_the_same_address(daemon):
    name = daemon.add({"url": f"https://mcp.example.com/mcp?api_key={KEY}"})
    spec = daemon.request("GET", f"/v1/servers/{name}")
    assert spec["url"] == "https://mcp.example.com/mcp?api_key=<hidden>"
    edits = len(daemon.audit("change"))
    daemon.add(spec, name)
    assert len(daemon.audit("change")) == edits
    with pytest.raises(RefusedError, match="Give the real value"):
        daemon.add(spec | {"url": spec["url"].replace("mcp.example", "other.example")}, name)
