"""VS Code's `sandbox` rules, in `import`, `wrap` and a pasted config."""

import json

import pytest

from tests.support.harness import write

FILES = ["-y", "@modelcontextprotocol/server-filesystem"]


def vscode_file(folder, servers, **sandbox):
    """Its entries are disabled, so that `wrap` does not start them."""
    servers = {name: entry | {"disabled": True} for name, entry in servers.items()}
    text = json.dumps({"servers": servers, "sandbox": sandbox}, indent=2)
    return write(folder, {".vscode/mcp.json": text}) / ".vscode/mcp.json"


def writing(path):
    return {"command": "x", "sandboxEnabled": True, "sandbox": {"filesystem": {"allowWrite": [path]}}}


def options(file, option):
    """The values of one option of `boxd run`, for each entry that is wrapped."""
    found = {}
    for name, entry in json.loads(file.read_text())["servers"].items():
        args = entry.get("args", [])
        if "--" in args:
            found[name] = [args[at + 1] for at, word in enumerate(args[: args.index("--")]) if word == option]
    return found


def pasted(daemon, file):
    body = {"text": file.read_text(), "workspace": str(file.parents[1])}
    return {each["name"]: each for each in daemon.request("POST", "/v1/drafts/read", body)["servers"]}


@pytest.mark.parametrize("denied", ["${workspaceFolder}/data/keys", "data/k*s/**", "link"])
def test_no_route_mounts_a_denied_folder(start_daemon, denied):
    daemon = start_daemon()
    site = daemon.project({"data/keys/key": "", "data/app.py": "", "out/a": ""})
    (site / "link").symlink_to(site / "data/keys")
    servers = {
        "itself": writing("data/keys"),
        "around": writing("${workspaceFolder}/data"),
        "linked": writing("link"),
        "project": {"command": "python3", "args": [f"{site}/data/app.py"]},
        "volume": {"command": "docker", "args": ["run", "-v", f"{site}/data:/data:ro", "image"]},
        "apart": writing("out"),
        "guessed": {"command": "npx", "args": [*FILES, f"{site}/data/keys", f"{site}/out"]},
    }
    file = vscode_file(site, servers, filesystem={"denyRead": [denied]})

    drafts = pasted(daemon, file)
    assert {name for name, draft in drafts.items() if draft["spec"]} == {"apart", "guessed"}
    assert "data/keys" not in " ".join(drafts["guessed"]["notes"])

    said = daemon.cli("import", file, check=False).stdout
    assert said.count("but denies") == 5
    assert {each["name"] for each in daemon.request("GET", "/v1/servers")["servers"]} == {"apart", "guessed"}
    assert f"To grant: boxd edit guessed --mount {site}/out:rw\n" in said

    assert daemon.cli("wrap", "--yes", file, "--only", "apart").returncode == 0
    assert daemon.cli("wrap", "--yes", file, check=False).returncode == 1
    assert options(file, "--mount") == {"apart": [f"{site}/out:rw"], "guessed": [f"{site}/out:rw"]}


def test_a_guessed_folder_is_written_only_as_far_as_the_rules_allow(daemon):
    site = daemon.project({"docs/fixed/a": "", "out/a": "", "mixed/key": ""})
    outside = daemon.project()
    servers = {
        "partly": {"command": "npx", "args": [*FILES, f"{site}/docs", f"{site}/out"]},
        "unlisted": {"command": "npx", "args": [*FILES, str(outside)], "sandboxEnabled": True},
        "holed": {"command": "npx", "args": [*FILES, f"{site}/mixed"]},
    }
    file = vscode_file(site, servers, filesystem={"denyWrite": ["docs/fixed"], "denyRead": ["mixed/key"]})
    assert "holed: refused" in daemon.cli("wrap", "--yes", file, check=False).stdout
    assert options(file, "--mount") == {"partly": [f"{site}/docs", f"{site}/out:rw"], "unlisted": [str(outside)]}


@pytest.mark.parametrize("network", ["off", "on"])
def test_no_route_allows_a_denied_domain_whatever_the_profile_gives(start_daemon, network):
    daemon = start_daemon({"profiles": {"default": {"defaults": {"network": network}}}})
    servers = {
        "listed": {"command": "x", "sandbox": {"network": {"allowedDomains": ["*.a.test"]}}},
        "named": {"command": "x", "args": ["https://bad.a.test:8443", "https://good.a.test"]},
        "any": {"command": "uvx", "args": ["mcp-server-fetch"]},
        "confined": {"command": "x", "args": ["https://good.a.test"], "sandboxEnabled": True},
    }
    file = vscode_file(daemon.project(), servers, network={"deniedDomains": ["bad.a.test", "localhost"]})

    drafts = pasted(daemon, file)
    assert "but denies bad.a.test" in drafts.pop("listed")["error"]["message"]
    assert {name: draft["hosts"] for name, draft in drafts.items()} == {
        "named": ["good.a.test"],
        "any": [],
        "confined": [],
    }
    assert [draft["spec"]["box"]["network"] for draft in drafts.values()] == ["deny"] * 3

    said = daemon.cli("import", file, check=False).stdout
    assert [line.strip() for line in said.splitlines() if "--network" in line] == [
        "To grant: boxd edit named --network good.a.test"
    ]
    assert [each["box"]["network"] for each in daemon.request("GET", "/v1/servers")["servers"]] == ["deny"] * 3

    daemon.cli("wrap", "--yes", file, check=False)
    assert options(file, "--network") == {"named": ["good.a.test"], "any": ["deny"], "confined": ["deny"]}


def test_wrap_turns_the_editors_sandbox_off_and_unwrap_turns_it_on(daemon):
    servers = {"on": {"command": "x", "sandboxEnabled": True}, "off": {"command": "x", "sandboxEnabled": False}}
    file = vscode_file(daemon.project(), servers)
    original = file.read_text()
    daemon.cli("wrap", file)
    wrapped = json.loads(file.read_text())
    assert [entry.get("sandboxEnabled") for entry in wrapped["servers"].values()] == [None, False]
    daemon.cli("unwrap", file)
    assert file.read_text() == original

    file.write_text(json.dumps(wrapped, indent="\t", sort_keys=True))  # As when the editor saves it anew.
    daemon.cli("unwrap", file)
    assert json.loads(file.read_text())["servers"]["on"]["sandboxEnabled"] is True


def test_an_entry_that_was_wrapped_without_its_rules_is_mended_and_still_unwraps_whole(daemon):
    site = daemon.project({"keys/a": "", "docs/a": "", "out/a": ""})
    rules = '{"filesystem": {"denyRead": ["keys"], "denyWrite": ["docs"]}, "network": {"deniedDomains": ["bad.test"]}}'
    layout = '{"servers": {"x": {"command": %s"pkg"], "sandboxEnabled": true, "disabled": true}}, "sandbox": %s}'
    added = ["run", "--name", "x", "--mount", f"{site}/keys", "--mount", f"{site}/docs:rw", "--mount", f"{site}/out:rw"]
    added += ["--network", "bad.test", "--network", "good.test", "--memory-mb", "99", "--", "uvx"]
    original = layout % ('"uvx", "args": [', rules)
    wrapped = layout % (f'"/bin/boxd", "args": {json.dumps(added)[:-1]}, ', rules)
    file = write(site, {".vscode/mcp.json": wrapped}) / ".vscode/mcp.json"
    daemon.cli("unwrap", file)
    assert file.read_text() == original

    file.write_text(wrapped)
    assert "x: to be mended" in daemon.cli("wrap", file).stdout
    assert options(file, "--mount") == {"x": [f"{site}/docs", f"{site}/out:rw"]}
    assert options(file, "--network") == {"x": ["deny", "good.test"]}
    assert options(file, "--memory-mb") == {"x": ["99"]}
    assert "sandboxEnabled" not in json.loads(file.read_text())["servers"]["x"]
    assert "already runs through boxd" in daemon.cli("wrap", file).stdout
    daemon.cli("unwrap", file)
    assert file.read_text() == original
