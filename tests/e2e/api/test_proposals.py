"""The software and the folder that `wrap`, `import`, `add` and a paste propose, and edits that only take away."""

import json
import re
import shlex
import subprocess

import pytest

from tests.support.harness import RefusedError, write

PLAYWRIGHT = {"command": "npx", "args": ["@playwright/mcp@latest"]}
SHADCN = {"command": "npx", "args": ["shadcn@latest", "mcp"]}


def config_file(folder, name, servers):
    """Its entries are disabled, so that `wrap` neither starts them nor looks them up."""
    servers = {key: entry | {"disabled": True} for key, entry in servers.items()}
    return write(folder, {name: json.dumps({"mcpServers": servers})}) / name


def wrapped_options(file, name):
    args = json.loads(file.read_text())["mcpServers"][name]["args"]
    return " ".join(args[args.index("--name") + 2 : args.index("--")])


def proposal(daemon, spec, **fields):
    body = {"name": "entry", "spec": {"box": {}} | spec, "data_directory": "/data/entry", **fields}
    return daemon.request("POST", "/v1/drafts/preview", body)["proposal"]


def test_wrap_writes_the_options_and_unwrap_takes_them_out(daemon):
    site = daemon.project({"components.json": "{}"})
    servers = {
        "browser": PLAYWRIGHT,
        "shadcn": SHADCN,
        "unknown": {"command": "npx", "args": ["-y", "unheard-of"]},
        "pandoc": {"command": "uvx", "args": ["mcp_pandoc"]},
        "time": {"command": "uvx", "args": ["mcp-server-time"]},
    }
    file = config_file(site, ".mcp.json", servers)
    original = file.read_text()
    daemon.cli("wrap", "--yes", file)
    assert {name: wrapped_options(file, name) for name in servers} == {
        "browser": "--browser --network *",
        "shadcn": f"--mount {site} --cwd {site} --network ui.shadcn.com",
        "unknown": f"--network deny --mount {site} --cwd {site}",
        "pandoc": f"--network deny --mount {site}:rw --cwd {site} --package pandoc",
        "time": "--network deny",
    }

    wrapped = file.read_text()
    daemon.cli("wrap", "--yes", file)
    assert file.read_text() == wrapped
    daemon.cli("unwrap", file)
    assert file.read_text() == original


def test_an_entry_whose_folder_is_declined_is_wrapped_without_it(daemon):
    file = config_file(daemon.project(), ".mcp.json", {"unknown": {"command": "npx", "args": ["unheard-of"]}})
    daemon.cli("wrap", file, input="n\n")
    assert wrapped_options(file, "unknown") == "--network deny"


def test_a_later_deny_rule_takes_the_folder_away_again(daemon):
    file = config_file(daemon.project({"keys/a": ""}), ".vscode/mcp.json", {"shadcn": SHADCN})
    daemon.cli("wrap", "--yes", file)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"sandbox": {"filesystem": {"denyRead": ["keys"]}}}))
    daemon.cli("wrap", "--yes", file)
    assert wrapped_options(file, "shadcn") == "--network ui.shadcn.com"


def test_a_file_that_is_not_a_projects_gives_no_folder(daemon):
    file = config_file(daemon.project(), "servers.json", {"shadcn": SHADCN})
    said = daemon.cli("wrap", "--yes", file).stdout
    assert "It works on a folder, and sees none" in said
    assert "--mount" not in file.read_text()


def test_a_folder_is_not_proposed_against_the_rules_or_beside_paths_of_its_own(daemon):
    site = daemon.project({"keys/a": "", "docs/a": ""})
    place = {"folder": str(site), "belongs_to_folder": True}
    assert proposal(daemon, SHADCN, **place)["cwd"] == str(site)
    assert proposal(daemon, SHADCN, **place, rules={"unreadable": [f"{site}/keys"]})["mounts"] == []
    assert proposal(daemon, SHADCN, folder="/etc", belongs_to_folder=True)["mounts"] == []
    with_a_path = proposal(daemon, {"command": "npx", "args": ["unheard-of", f"{site}/docs"]}, **place)
    assert [mount["path"] for mount in with_a_path["mounts"]] == [f"{site}/docs"]


@pytest.mark.parametrize(
    ("files", "command", "expected"),
    [
        (
            {"requirements.txt": "PyPandoc>=1 # x\r\npython_magic\r\n", "a.py": ""},
            "python3 {}/a.py",
            {"packages": ["pandoc", "libmagic1"]},
        ),
        ({"requirements.txt": "psycopg[binary]\npypandoc\npypandoc_binary", "a.py": ""}, "python3 {}/a.py", {}),
        ({"a.py": "# /// script\n# dependencies = ['playwright']\n# ///\n"}, "uv run {}/a.py", {"browser": True}),
        (
            {"pyproject.toml": "[project]\nname='a'\nversion='1'\ndependencies=['unidic']", "a.py": ""},
            "python3 {}/a.py",
            {"setup": "python -m unidic download"},
        ),
        ({"package.json": '{"dependencies": {"puppeteer": "*"}}', "a.js": ""}, "node {}/a.js", {"browser": True}),
        ({"package.json": '{"devDependencies": {"puppeteer": "*"}}', "a.js": ""}, "node {}/a.js", {}),
        ({"package.json": "{", "a.js": ""}, "node {}/a.js", {}),
        ({}, "uvx --with pytesseract unheard-of", {"packages": ["tesseract-ocr"]}),
        ({}, "npx @playwright/mcp --cdp-endpoint=http://localhost:9222", {}),
    ],
)
def test_what_a_server_depends_on_decides_its_software(daemon, files, command, expected):
    program, *args = command.format(daemon.project(files)).split()
    assert proposal(daemon, {"command": program, "args": args})["software_options"] == expected


def test_a_proposal_obeys_locks_and_keeps_the_profiles_packages(start_daemon):
    profile = {"defaults": {"packages": ["jq"], "browser": False}, "locked": ["browser", "mounts"]}
    daemon = start_daemon({"profiles": {"default": profile}})
    spec = {"command": "uvx", "args": ["unheard-of"]}
    place = {"folder": str(daemon.project()), "belongs_to_folder": True}
    found = proposal(daemon, spec, dependencies=["playwright", "pypandoc"], **place)
    assert (found["software_options"], found["mounts"]) == ({"packages": ["jq", "pandoc"]}, [])
    assert sum("locks it" in note for note in found["notes"]) == 2
    assert "--browser" not in daemon.cli("add", "locked", "--", "npx", "@playwright/mcp").stderr


def test_a_linked_worktree_is_proposed_with_its_git_directory(daemon, tmp_path):
    git = ["git", "-C", tmp_path / "main", "-c", "user.name=a", "-c", "user.email=a@a.test"]
    (tmp_path / "main").mkdir()
    for words in (["init"], ["commit", "--allow-empty", "-ma"], ["worktree", "add", "../linked"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    spec = {"command": "uvx", "args": ["mcp-server-git", "--repository", f"{tmp_path}/linked"]}
    assert proposal(daemon, spec)["roots"] == [f"{tmp_path}/linked", f"{tmp_path}/main/.git"]
    assert proposal(daemon, spec, rules={"unwritable": [f"{tmp_path}/main"]})["roots"] == [f"{tmp_path}/linked"]

    subprocess.run([*git, "worktree", "add", daemon.root / "allowed"], check=True, capture_output=True)
    said = daemon.cli("add", "worktree", "--mount", daemon.root / "allowed", "--", "x").stderr
    assert f"boxd allow {tmp_path}/main/.git" in said


def test_a_bare_host_in_a_variable_is_proposed_with_its_port(daemon):
    env = {"MYSQL_HOST": "db.test", "DATA_HOST": "b.test", "DATA_PORT": "81", "MCP_HOST": "c.test", "MCP_PORT": "82"}
    assert list(proposal(daemon, {"command": "x", "env": env})["hosts"]) == ["db.test:3306", "b.test:81"]


def test_add_and_import_print_a_command_that_grants_it_and_a_paste_has_it(daemon):
    added = daemon.cli("add", "added", "--", "npx", "@playwright/mcp@latest").stderr
    assert "browser" not in daemon.request("GET", "/v1/servers/added")["box"]
    text = json.dumps({"mcpServers": {"imported": PLAYWRIGHT}})
    imported = daemon.cli("import", "-", input=text).stdout

    for command in (re.search("To grant that, run `boxd (.*)`", added), re.search("To grant: boxd (.*)", imported)):
        assert "warning" not in daemon.cli(*shlex.split(command[1])).stderr
    exported = json.loads(daemon.cli("export", "--specs", "added", "imported").stdout)["mcpServers"]
    assert [spec["box"]["browser"] for spec in exported.values()] == [True, True]
    assert daemon.request("POST", "/v1/drafts/read", {"text": text})["servers"][0]["spec"]["box"]["browser"]


def test_add_proposes_the_current_folder_only_to_a_server_that_is_known_to_work_on_one(daemon):
    site = daemon.project()
    assert f"--mount {site} --cwd {site}" in daemon.cli("add", "known", "--", "npx", "shadcn", "mcp", cwd=site).stderr
    assert "--mount" not in daemon.cli("add", "other", "--no-lookup", "--", "npx", "unheard-of", cwd=site).stderr


def test_a_mounted_folder_keeps_its_registry(daemon):
    site = daemon.project({".npmrc": "registry=https://npm.example.test/\n"})
    daemon.cli("add", "mounted", "--no-lookup", "--mount", site, "--cwd", site, "--", "npx", "private")
    assert "BOXD_PROJECT_NPMRC" in daemon.request("GET", "/v1/servers/mounted")["env"]


def test_a_server_whose_folder_was_moved_can_be_given_less_but_not_more(daemon):
    project = daemon.project()
    name = daemon.add_probe(project, env={"KEY": "a"}, network=["a.test", "b.test"])
    project.rename(f"{project}-moved")

    daemon.cli("disable", name, "run")
    daemon.cli("disable", name)
    daemon.cli("disable", name)
    daemon.request("PATCH", f"/v1/servers/{name}", {"env": {"KEY": None}, "box": {"network": ["a.test"]}})
    for more in ({"enabled": True}, {"disabled_tools": None}, {"box": {"network": "on"}}, {"env": {"KEY": "b"}}):
        with pytest.raises(RefusedError, match="cannot open"):
            daemon.request("PATCH", f"/v1/servers/{name}", more)
    saved = daemon.request("GET", f"/v1/servers/{name}")
    assert (saved["enabled"], saved["disabled_tools"], saved["box"]["network"]) == (False, ["run"], ["a.test"])


@pytest.mark.parametrize(
    ("files", "package", "entry", "is_given"),
    [
        ([".env.local"], "unheard-of", {}, True),
        ([".env.local"], "unheard-of", {"env": {"API_URL": "https://api.test"}}, False),
        (["prod.env"], "unheard-of", {"env": {"SERVICE_TOKEN": "a"}}, False),
        ([".env"], "unheard-of", {"box": {"network": "on"}}, False),
        ([".env.example", ".env/bin/python"], "unheard-of", {"box": {"network": "on"}}, True),
        ([".env.local"], "shadcn", {}, True),
    ],
)
def test_a_guess_never_gives_a_folder_with_keys_together_with_hosts(daemon, files, package, entry, is_given):
    site = str(daemon.project(dict.fromkeys(files, "")))
    found = proposal(daemon, {"command": "npx", "args": [package]} | entry, folder=site, belongs_to_folder=True)
    assert [mount["path"] for mount in found["mounts"]] == ([site] if is_given else [])
    assert any(f"keys in {files[0]}." in note for note in found["notes"]) == (files[0] != ".env.example")
