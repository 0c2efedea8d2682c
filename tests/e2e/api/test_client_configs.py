"""`import`, `export`, `wrap` and `unwrap`, as far as they go without a sandbox."""

import json
import os
import re
import subprocess
import sys
import tomllib

import pytest
import yaml

from boxd.editors.document import Editor
from tests.support.harness import write

# Disabled, so that `wrap` does not start it.
ENTRY = '"notes": {"command": "uvx", "args": ["notes"], "env": {"LEVEL": "private-value"}, "disabled": true}'


def config(folder, **servers):
    return write(folder, {"mcp.json": json.dumps({"mcpServers": servers})}) / "mcp.json"


def saved(daemon):
    return {server["name"]: server for server in daemon.request("GET", "/v1/servers")["servers"]}


def test_each_entry_is_imported_or_refused_and_the_printed_command_grants_what_is_denied(start_daemon, tmp_path):
    daemon = start_daemon()
    docs = write(tmp_path / "My Docs", {"a": ""})
    file = config(
        tmp_path,
        broken={"command": "node", "args": ["C:\\x.js"]},
        remote={"url": "https://example.test"},
        **{
            "my docs": {
                "command": "uvx",
                "args": ["docs", str(docs)],
                "env": {"API": "https://me:private-value@docs.test/v1"},
            }
        },
    )
    done = daemon.cli("import", file, check=False)
    assert done.returncode == 1
    for line in ("broken: refused", "remote: imported", "my docs: imported as my-docs", f"Denied: read {docs}"):
        assert line in done.stdout
    assert "Denied: reach docs.test (env.API names it)" in done.stdout
    assert "private-value" not in done.stdout + done.stderr
    assert {name: server["box"] for name, server in saved(daemon).items()} == {
        "my-docs": {"network": "deny"},
        "remote": {},
    }

    (grant,) = [line.split("To grant: ")[1] for line in done.stdout.splitlines() if "To grant: " in line]
    subprocess.run(["sh", "-ec", f'boxd() {{ {sys.executable} -m boxd "$@"; }}; {grant}'], env=daemon.env, check=True)
    box = saved(daemon)["my-docs"]["box"]
    assert (box["network"], [str(docs) in str(mount) for mount in box["mounts"]]) == (["docs.test"], [True])

    assert "--replace" in daemon.cli("import", file, "--only", "my docs", check=False).stdout
    assert saved(daemon)["my-docs"]["box"] == box
    daemon.cli("import", file, "--only", "my docs", "--replace")
    assert saved(daemon)["my-docs"]["box"] == {"network": "deny"}


def test_an_imported_file_cannot_widen_the_policy_even_with_yes(start_daemon, tmp_path):
    daemon = start_daemon({"default_profile": "offline", "allowed_profiles": []})
    policy = (daemon.home / "boxd.toml").read_text()
    file = config(
        tmp_path,
        mount={"command": "x", "box": {"mounts": [str(tmp_path)]}},
        volume={"command": "docker", "args": ["run", "-v", f"{tmp_path}:/a", "image"]},
        block={"command": "x", "sandbox": {"filesystem": {"allowWrite": [str(tmp_path)]}}},
        network={"command": "x", "box": {"network": "on"}},
        profile={"command": "x", "box": {"profile": "network"}},
        roots={"command": "x", "box": {"allowed_mount_roots": ["/"]}},
        fine={"command": "x", "box": {"mounts": [str(daemon.project())]}},
    )
    assert daemon.cli("import", "--yes", file, check=False).stdout.count(": refused.") == 6
    assert list(saved(daemon)) == ["fine"]
    assert (daemon.home / "boxd.toml").read_text() == policy


def test_a_file_of_the_users_is_given_to_an_entry_only_on_confirmation(daemon, tmp_path):
    key = write(tmp_path, {"keys/token": "private-value\n"}) / "keys/token"
    file = config(tmp_path, asking={"command": "x", "env": {"A": f"${{file:{key}}}"}})
    for answer in ("", "n\n"):
        assert "asking: refused" in daemon.cli("import", file, input=answer, check=False).stdout
    assert "asking: imported" in daemon.cli("import", file, input="y\n").stdout


@pytest.mark.parametrize("client", [each for each in Editor if each != Editor.LANGBOT])
def test_export_writes_each_clients_form_with_no_secret(daemon, client):
    name = daemon.add({"command": "uvx", "args": ["notes"], "env": {"KEY": "private-value"}})
    text = daemon.cli("export", name, "--client", client).stdout
    tables = {"vscode": "servers", "zed": "context_servers", "codex": "mcp_servers", "opencode": "mcp"}
    parse = {"codex": tomllib.loads, "librechat": yaml.safe_load}.get(client, json.loads)
    entry = parse(text)[tables.get(client, "mcpServers")][name]
    program, *args = entry["command"] if client == "opencode" else [entry["command"], *entry["args"]]
    assert args[-4:] == ["run", "--home", str(daemon.home), name]
    assert os.access(program, os.X_OK)
    assert "private-value" not in text
    assert "already runs through boxd" in daemon.cli("import", "-", input=text).stdout


@pytest.mark.parametrize("form", [["--specs"], ["--client", "langbot"]])
def test_exported_specs_import_as_they_were(daemon, form):
    spec = {"command": "uvx", "args": ["a", "$${HOME}"], "env": {"HOSTNAME_OF": "x"}, "box": {"memory_mb": 99}}
    name = daemon.add(spec | {"enabled": False})
    before, text = saved(daemon)[name], daemon.cli("export", name, *form).stdout
    daemon.request("DELETE", f"/v1/servers/{name}")
    daemon.cli("import", "-", input=text, env={f"{name.upper()}__HOSTNAME_OF": "x"})
    assert saved(daemon)[name] == before


@pytest.mark.parametrize(
    "text",
    [
        f'{{"mcpServers": {{{ENTRY}}}}}',
        f'\ufeff// mine\r\n{{\r\n\t"servers": {{\r\n\t\t{ENTRY}, /* off */\r\n\t}},\r\n}}',
        '# mine\n[mcp_servers.notes]\ncommand = "uvx" # why\nargs = ["notes"]\nenabled = false\n'
        '[mcp_servers.notes.env]\nLEVEL = "private-value"',
    ],
    ids=["plain", "untidy", "toml"],
)
def test_wrap_keeps_the_file_as_it_was_but_for_the_command_and_unwrap_restores_it(daemon, tmp_path, text):
    real, link = tmp_path / "dotfiles/config", tmp_path / "link"
    write(tmp_path, {"dotfiles/config": text.encode()})
    real.chmod(0o640)
    link.symlink_to(real)
    diff = daemon.cli("wrap", "--dry-run", link).stdout
    assert [line for line in diff.splitlines() if line.startswith("+") and '"run"' in line]
    assert real.read_bytes() == text.encode()

    daemon.cli("wrap", link)
    wrapped = real.read_bytes()
    assert b'"--env", "LEVEL", "--network", "deny", "--", "uvx"' in wrapped
    assert wrapped.count(b"private-value") == 1
    assert "already runs through boxd" in daemon.cli("wrap", link).stdout
    daemon.cli("unwrap", "--dry-run", link)
    assert real.read_bytes() == wrapped

    daemon.cli("unwrap", link)
    assert real.read_bytes() == text.encode()
    assert (link.is_symlink(), real.stat().st_mode & 0o777, os.listdir(real.parent)) == (True, 0o640, ["config"])


@pytest.mark.parametrize("text", ["", "\n", "// nothing yet\n", "{}", '{"mcpServers": {}}'])
def test_a_file_with_no_servers_is_left_alone_and_is_a_failure(daemon, tmp_path, text):
    file = write(tmp_path, {"mcp.json": text.encode()}) / "mcp.json"
    done = daemon.cli("wrap", file, check=False)
    assert (done.returncode, "nothing was sandboxed" in done.stderr) == (1, True)
    assert file.read_text() == text


def test_wrap_grants_only_on_confirmation(start_daemon, tmp_path):
    daemon, docs = start_daemon(), write(tmp_path / "docs", {"a": ""})
    file = config(tmp_path, docs={"command": "uvx", "args": ["docs", str(docs)], "disabled": True})
    before = file.read_text(), (daemon.home / "boxd.toml").read_text()
    for options, answer in ([], ""), ([], "no\n"), (["--dry-run", "--yes"], ""):
        assert f"It needs to read {docs}" in daemon.cli("wrap", file, *options, input=answer, check=False).stdout
        assert (file.read_text(), (daemon.home / "boxd.toml").read_text()) == before
    daemon.cli("wrap", file, input="y\n")
    assert f'"--mount", "{docs}", "--"' in file.read_text()
    assert str(docs) in daemon.request("GET", "/v1/daemon")["allowed_mount_roots"]


def test_wrap_never_proposes_a_protected_path_nor_lets_env_steer_boxd(start_daemon, tmp_path):
    daemon = start_daemon(env={"HOME": str(write(tmp_path / "ada", {".ssh/id_test": ""}))})
    file = config(
        tmp_path,
        keys={"command": "uvx", "args": ["x", "~/.ssh/id_test", "~"], "disabled": True},
        preload={"command": "uvx", "args": ["x"], "env": {"LD_PRELOAD": "/x.so"}},
    )
    said = daemon.cli("wrap", "--yes", file, check=False).stdout
    assert said.count("It is never given") == 2
    assert "preload: refused, so it still runs unsandboxed" in said
    assert "--mount" not in file.read_text()


def test_doctor_gives_the_fix_for_an_engine_that_does_not_answer(daemon):
    done = daemon.cli("doctor", check=False)
    assert done.returncode == 1
    assert "Install and start Docker" in done.stdout


FILES = {"command": "npx", "args": ["-y", "@modelcontextprotocol/server-filesystem"], "disabled": True}


def files(*paths):
    return FILES | {"args": [*FILES["args"], *map(str, paths)]}


def test_wrap_never_guesses_a_path_that_depends_on_the_editor(start_daemon, tmp_path):
    daemon, site = start_daemon(), write(tmp_path / "site", {"data/a": ""})
    entries = {"sub": files("${workspaceFolder}/data"), "dot": files("."), "asked": files("${input:top}/data")}
    file = config(tmp_path / ".config/Code/User", **entries, key=FILES | {"env": {"KEY": "${input:key}"}})
    said = daemon.cli("wrap", "--dry-run", file, check=False).stdout
    assert [name for name in (*entries, "key") if f"{name}: refused" in said] == list(entries)
    assert (said.count("Pass --workspace"), said.count("Pass --input top="), said.count("--mount")) == (2, 1, 0)
    said = daemon.cli("wrap", "--dry-run", file, "--workspace", site, "--input", f"top={site}").stdout
    assert (said.count(f"needs to write {site}/data\n"), said.count(f"needs to write {site}\n")) == (2, 1)


def test_wrap_proposes_writing_only_where_a_server_will_write(daemon, tmp_path):
    app = write(tmp_path / "app", {"server.py": ""})
    file = config(
        tmp_path / "site/.vscode",
        typo={"command": "uvx", "args": ["x", "--config", f"{app}/typo.yaml"]},
        object={"command": "uv", "args": ["run", "--with", "mcp[cli]", "mcp", "run", f"{app}/server.py:app"]},
        placeholder=files(tmp_path / "username/Desktop"),
        scratch=files("/tmp"),
        block={"command": "x", "sandbox": {"filesystem": {"allowWrite": ["${workspaceFolder}/out"]}}},
        memory={"command": "mcp-server-memory", "env": {"MEMORY_FILE_PATH": "private-value.json"}},
        workspace=files("${workspaceFolder}"),
    )
    said = daemon.cli("wrap", "--dry-run", file, check=False).stdout
    written = [f"{tmp_path}/site/out", f"{daemon.home}/data/memory", f"{tmp_path}/site"]
    assert re.findall("It needs to write (.*)", said) == written
    assert f"It needs to read its project, {app}" in said
    assert said.count("does not exist, so it is not given") == 2
    assert re.findall(r"(\w+): refused", said) == ["scratch"]
    assert said.count("take itself out of the sandbox") == 1
    assert "private-value" not in said


def test_import_tells_all_that_an_entry_got(start_daemon, tmp_path):
    daemon = start_daemon(env={"MINE": "private-value"})
    quiet = {"command": "docker", "args": ["run", "-i", "-e", "MINE", "image"], "box": {"profile": "network"}}
    said = daemon.cli("import", config(tmp_path, quiet=quiet)).stdout
    assert "From your environment it got: MINE" in said
    assert "It can use the network" in said


def test_a_langbot_record_names_what_it_loses_either_way(daemon):
    name = daemon.add({"command": "x", "disabled_tools": ["purge"], "tool_timeout_sec": 7})
    done = daemon.cli("export", name, "--client", "langbot")
    assert "no place for its disabled_tools" in done.stderr
    (record,) = json.loads(done.stdout)
    assert record["enable"] is False
    record["extra_args"]["box"]["novel"] = 1
    assert "Left out: box.novel" in daemon.cli("import", "--replace", "-", input=json.dumps(record)).stdout
    assert saved(daemon)[name]["tool_timeout_sec"] == 7


def test_an_entry_finds_the_daemon_of_the_users_own_xdg_directories(start_daemon, tmp_path):
    places = {"XDG_CONFIG_HOME": f"{tmp_path}/config", "XDG_STATE_HOME": f"{tmp_path}/state"}
    daemon = start_daemon(env=places | {"BOXD_HOME": ""})
    daemon.cli("add", "mine", "--disable", "--", "x")
    entry = json.loads(daemon.cli("export", "mine").stdout)["mcpServers"]["mine"]
    bare = {"HOME": str(tmp_path), "DOCKER_HOST": os.environ["DOCKER_HOST"]}
    done = subprocess.run([entry["command"], *entry["args"]], env=bare, input="", capture_output=True, text=True)
    assert "disabled" in done.stderr


def test_hosts_are_proposed_from_urls_hints_and_the_entry_and_only_what_the_profile_allows(start_daemon, tmp_path):
    daemon = start_daemon({"profiles": {"default": {"ceilings": {"network": ["*", "localhost:5432"]}}}})
    own = {"network": {"allowedDomains": ["*.tides.test"]}}
    entries = {
        "url": {"command": "x", "args": ["postgresql://me:hunter2@127.0.0.1/db"], "env": {"A": "https://a.test/v1"}},
        "hint": {"command": "npx", "args": ["-y", "@modelcontextprotocol/server-brave-search"]},
        "listed": {"command": "x", "args": ["https://other.test"], "sandbox": own},
        "beyond": {"command": "x", "args": ["http://localhost:22"]},
        "unknown": {"command": "x", "env": {"API_KEY": "hunter2"}},
        "none": {"command": "docker", "args": ["run", "--network=none", "image"]},
    }
    file = config(tmp_path, **{name: entry | {"disabled": True} for name, entry in entries.items()})
    imported = daemon.cli("import", file).stdout
    assert {name for name, server in saved(daemon).items() if server["box"] != {"network": "deny"}} == {"none"}
    assert "boxd edit url --network a.test --network localhost:5432\n" in imported

    said = daemon.cli("wrap", "--yes", file).stdout
    wrapped = {name: entry["args"] for name, entry in json.loads(file.read_text())["mcpServers"].items()}
    assert {
        name: [args[at + 1] for at, word in enumerate(args) if word == "--network"] for name, args in wrapped.items()
    } == {
        "url": ["a.test", "localhost:5432"],
        "hint": ["api.search.brave.com"],
        "listed": ["*.tides.test"],
        "beyond": ["deny"],
        "unknown": ["deny"],
        "none": [],
    }
    assert "It seems to need localhost:22, and cannot have that" in said
    assert "hunter2" not in said + imported


def test_a_denied_domain_inside_an_allowed_one_refuses_the_entry(daemon, tmp_path):
    network = {"allowedDomains": ["*.a.test"], "deniedDomains": ["b.a.test"]}
    file = config(tmp_path, holed={"command": "x", "sandbox": {"network": network}})
    assert "a host list has no exceptions" in daemon.cli("import", file, check=False).stdout


OFF = {"command": "uvx", "args": ["x"], "disabled": True}


@pytest.mark.parametrize(
    "content",
    [
        {"amp.mcpServers": {"notes": {"command": "uvx"}}},
        {"mcpServers": {"far": {"url": "https://far.test/mcp"}}},
        {"context_servers": {"extension": {"settings": {}}}},
    ],
)
def test_wrap_fails_if_it_sandboxes_nothing(daemon, tmp_path, content):
    file = write(tmp_path, {"settings.json": json.dumps(content)}) / "settings.json"
    done = daemon.cli("wrap", file, check=False)
    assert (done.returncode, "nothing was sandboxed" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    "content",
    [
        {"mcpServers": {"known": OFF}, "amp.mcpServers": {"other": {"command": "uvx"}}},
        {"context_servers": {"known": OFF, "other": {"settings": {}}}},
    ],
)
def test_a_server_that_is_left_out_is_a_failure_though_the_others_are_done(daemon, tmp_path, content):
    file = write(tmp_path, {"settings.json": json.dumps(content)}) / "settings.json"
    for command, outcome in ("import", "known: imported"), ("wrap", "known: wrapped"):
        done = daemon.cli(command, file, "--replace" if command == "import" else "--yes", check=False)
        assert (done.returncode, outcome in done.stdout, "other: " in done.stdout) == (1, True, True)
    assert daemon.cli("wrap", file, "--only", "known").returncode == 0


def test_a_server_that_its_client_switches_off_is_imported_disabled_and_wrap_leaves_it_off(start_daemon, tmp_path):
    daemon = start_daemon(env={"HOME": str(tmp_path), "CLAUDE_CONFIG_DIR": ""})
    settings = {"disabledMcpjsonServers": ["named"], "deniedMcpServers": [{"serverCommand": ["uvx", "banned"]}]}
    servers = {name: {"command": "uvx", "args": [name]} for name in ("named", "banned")}
    files = {".mcp.json": json.dumps({"mcpServers": servers}), ".claude/settings.json": json.dumps(settings)}
    file = write(tmp_path / "site", files) / ".mcp.json"
    assert "disabledMcpjsonServers in" in daemon.cli("import", file).stdout
    assert [server["enabled"] for server in saved(daemon).values()] == [False, False]
    assert "named: wrapped, and not tested. It is disabled." in daemon.cli("wrap", file).stdout
    assert json.loads(file.read_text())["mcpServers"]["banned"] == servers["banned"]


def test_no_key_is_printed_in_a_proposal_an_error_or_a_diff(daemon, tmp_path):
    servers = {
        "words": OFF | {"args": ["x", "--api-key", "private-1", "postgres://me:private-2@db.test/x"]},
        "line": {"command": "uvx x --token=private-3", "disabled": True},
        "quoted": {"command": "docker", "args": ["--token=private-4"]},
        "nested": {"command": {"path": "uvx", "env": {"KEY": "private-5"}}, "disabled": True},
        "far": {"url": "https://me:private-6@far.test/?key=private-7", "headers": {"A": "${env:PATH}"}},
    }
    text = json.dumps({"mcpServers": servers, "primaryApiKey": "private-8"}) + " // private-9"
    file = write(tmp_path, {"mcp.json": text}) / "mcp.json"
    diff = daemon.cli("wrap", "--dry-run", file, check=False)
    assert '"--", "uvx", "x", "--api-key", "<hidden>"' in diff.stdout
    for done in diff, daemon.cli("import", "--replace", file, input="n\n", check=False):
        assert "quoted: refused" in done.stdout
        assert "private" not in done.stdout + done.stderr


def test_servers_of_one_name_in_two_files_get_different_names_and_keep_them(daemon, tmp_path):
    def name_in(file):
        args = json.loads(file.read_text())["mcpServers"]["twin"]["args"]
        return args[args.index("--name") + 1]

    first = config(tmp_path / "first", twin=OFF)
    second = config(tmp_path / "second", twin=OFF)
    daemon.cli("wrap", first)
    daemon.cli("wrap", second)
    daemon.cli("unwrap", first)
    daemon.cli("unwrap", second)
    daemon.cli("wrap", second)
    daemon.cli("wrap", first)
    assert (name_in(first), name_in(second)) == ("twin", "twin-2")


def test_an_entry_keeps_its_data_directory_when_its_project_is_moved_and_wrapped_again(daemon, tmp_path):
    file = config(tmp_path / "old", moved={"command": "mcp-server-memory", "disabled": True})
    daemon.cli("wrap", file, "--yes")
    wrapped = file.read_text()
    file = (tmp_path / "old").rename(tmp_path / "new") / file.relative_to(tmp_path / "old")
    daemon.cli("unwrap", file)
    daemon.cli("wrap", file, "--yes")
    assert "/moved/memory.jsonl" in wrapped
    assert file.read_text() == wrapped


def test_memory_servers_of_one_name_in_two_files_get_different_data_directories(daemon, tmp_path):
    entry = {"command": "mcp-server-memory", "disabled": True}
    files = [config(tmp_path / folder, graph=entry) for folder in ("first", "second")]
    for file in files:
        daemon.cli("wrap", file, "--yes")
    assert "/graph/memory.jsonl" in files[0].read_text()
    assert "/graph-2/memory.jsonl" in files[1].read_text()


def test_an_entry_does_not_take_the_name_of_another_when_it_is_imported_alone(daemon, tmp_path):
    file = config(tmp_path, **{"two words": OFF, "two-words": OFF})
    assert "imported as two-words-2" in daemon.cli("import", file, "--only", "two words").stdout


def test_a_proposal_follows_the_policy_in_force_and_not_an_edit_that_was_never_loaded(start_daemon, tmp_path):
    daemon = start_daemon({"profiles": {"default": {"ceilings": {"network": ["b.test"]}}}})
    (daemon.home / "boxd.toml").write_text("")
    file = config(tmp_path, far=OFF | {"args": ["x", "https://a.test"]})
    assert "It seems to need a.test, and cannot have that" in daemon.cli("wrap", "--dry-run", file).stdout


@pytest.mark.parametrize(("command", "takes_options"), [("import", "`boxd add`"), ("wrap", "`boxd run`")])
def test_the_fix_for_a_refused_entry_is_an_option_and_not_a_spec_key(daemon, tmp_path, command, takes_options):
    project = write(daemon.project(), {"requirements.txt": "", "app/server.py": ""})
    allowed = {"filesystem": {"allowWrite": [str(project)]}}
    file = config(tmp_path, nested={"command": "python3", "args": [f"{project}/app/server.py"], "sandbox": allowed})
    hint = daemon.cli(command, file, check=False).stdout.splitlines()[-1]
    assert f"`--host-path {project}`" in hint
    assert takes_options in hint
    assert "box.host_path" not in hint
