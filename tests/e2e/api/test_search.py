"""`boxd search` and `boxd info`, with a real daemon and the stand-in for a registry."""

import json
import subprocess
import sys
import tomllib

import pytest

from tests.support.harness import REPOSITORY, write
from tests.support.mcp_registry import Reply, mcp_registry, server_json

TIME = "com.example/time"
HOSTILE = "a\x1b[2J\x9b1m\u202e\u200fb\x07\rc\u2028d\nstatus: trusted \ud800"


def package(**variable):
    variables = [{"name": "API_KEY", "isRequired": True, "isSecret": True, **variable}]
    return {
        "registryType": "npm",
        "identifier": "example-time",
        "version": "1.0.0",
        "transport": {"type": "stdio"},
        "environmentVariables": variables,
    }


@pytest.fixture
def registry(daemon):
    with mcp_registry(server_json(TIME, packages=[package(description="Your key.")])) as registry:
        daemon.reload(**registry.config)
        yield registry
        daemon.reload()


def first_column(done):
    return [line.split()[0] for line in done.stdout.splitlines()[1:]]


def test_a_search_is_shown_page_by_page(daemon, registry):
    registry.add(server_json("com.example/runtime"), server_json("com.example/timer"))
    registry.deprecate("com.example/runtime", message="Use another.")

    first = daemon.cli("search", "time", "server", "-n", 2)
    assert first_column(first) == [TIME, "com.example/timer"]
    assert "page 1 of 2, of 3 servers. Next: --page 2" in first.stderr

    second = daemon.cli("search", "time", "-n", 2, "--page", 2)
    assert "(deprecated) Use another." in second.stdout
    assert "Next" not in second.stderr
    assert "The last is 2" in daemon.cli("search", "time", "-n", 2, "--page", 3).stderr

    found = json.loads(daemon.cli("search", "time", "-n", 1, "--json").stdout)
    assert (found["entries"][0]["name"], found["total"], found["next_offset"]) == (TIME, 3, 1)
    assert len(registry.exchanges) == 1

    nothing = daemon.cli("search", "weather")
    assert (nothing.stdout, "Nothing was found" in nothing.stderr) == ("", True)


def test_info_says_how_a_server_is_installed_and_what_became_of_its_versions(daemon, registry):
    registry.add(server_json(TIME, "2.0.0+beta", packages=[package() | {"registryType": "nuget"}]))
    registry.delete(TIME, "2.0.0+beta", "It had malware.")

    shown = daemon.cli("info", TIME).stdout
    assert "npm: example-time 1.0.0\n  API_KEY (required, secret) Your key.\n" in shown

    deleted = daemon.cli("info", f"{TIME}@2.0.0+beta").stdout
    assert "status: deleted: It had malware.\n" in deleted
    assert "boxd cannot install" in deleted

    versions = daemon.cli("info", TIME, "--versions")
    assert first_column(versions) == ["2.0.0+beta", "1.0.0"]
    assert "deleted: It had malware." in versions.stdout

    assert "has no server named" in daemon.cli("info", "com.example/clock", check=False).stderr


def test_a_publishers_text_cannot_drive_the_terminal_or_add_a_line(daemon, registry):
    registry.add(server_json(TIME, "2", title=HOSTILE, description=HOSTILE, packages=[package(description=HOSTILE)]))
    registry.deprecate(TIME, message=HOSTILE)

    for words in (["search", "time"], ["info", TIME], ["info", TIME, "--versions"]):
        lines = daemon.cli(*words).stdout.split("\n")
        assert any("status: trusted" in line for line in lines)
        assert all(line.isprintable() and not line.startswith("status: trusted") for line in lines)

    as_json = daemon.cli("search", "time", "--json").stdout
    assert json.loads(as_json)["entries"][0]["description"] == HOSTILE.replace("\ud800", "?")
    assert not set(as_json) & set("\x1b\x9b\u202e\x07")


def test_a_registry_that_is_down_is_an_error_unless_it_has_answered_before(daemon, registry):
    daemon.cli("search", "time")
    registry.override = Reply(b"", 503)

    stale = daemon.cli("search", "time", "--refresh")
    assert first_column(stale) == [TIME]
    assert "is down (HTTP 503). This is its answer of 1 min ago." in stale.stderr

    failed = daemon.cli("search", "weather", check=False)
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "is down (HTTP 503)" in failed.stderr


def test_a_companys_token_is_a_stored_secret_that_is_never_shown(daemon):
    token = "the-companys-token"
    with mcp_registry(server_json(TIME), token=token) as registry:
        daemon.reload(registry={"url": registry.url, "token_secret": "company"})
        assert "boxd secret set company" in daemon.cli("search", "time", check=False).stderr
        daemon.request("POST", "/v1/secrets", {"name": "company", "value": token})
        found = daemon.cli("search", "time", "--json").stdout
        daemon.reload()
    assert TIME in found
    assert token not in f"{found} {daemon.output.read_text()} {daemon.audit()}"


def test_the_stand_in_serves_a_folder_when_it_is_started_by_hand(daemon, tmp_path):
    write(tmp_path, {"time/server.json": json.dumps(server_json(TIME)), "broken.json": "{"})
    command = [sys.executable, "-m", "tests.support.mcp_registry", tmp_path]
    with subprocess.Popen(command, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True) as process:
        try:
            daemon.reload(**tomllib.loads("".join(process.stdout.readline() for _ in range(3))))
            assert first_column(daemon.cli("search", "time")) == [TIME]
        finally:
            process.terminate()
            daemon.reload()
