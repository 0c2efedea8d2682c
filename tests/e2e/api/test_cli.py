import json
import subprocess

import pytest

from tests.support.harness import Daemon, eventually, write


def saved(daemon, name):
    return daemon.request("GET", f"/v1/servers/{name}")


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (b'allowed_mount_root = ["/srv"]', "did you mean 'allowed_mount_roots'?"),
        (b"[limits]\nmax_sesions = 1", "limits: unknown key 'max_sesions'"),
        (b'[profiles.mine]\nlocked = ["netwrok"]', "[profiles.mine], locked: 'netwrok'"),
        (b'[profiles.mine.defaults]\nnetwrok = "off"', "[profiles.mine], defaults: unknown key"),
        (b"[profiles.default.ceilings]\nmemory_mb = 100", "defaults.memory_mb is above ceilings.memory_mb"),
        (b'default_profile = "stirct"', "there is no profile 'stirct'"),
        (b'allowed_mount_roots = ["srv"]', "must be an absolute path"),
        (b'listen = "5410"', "must be HOST:PORT"),
        (b'socket_group = "no-such-group"', "socket_group"),
        (b'backend = "none"', "backend: Input should be"),
        (b"listen = ", "not valid TOML"),
        ('listen = "x:1"'.encode("utf-16"), "Save it as UTF-8"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_serve_refuses_a_bad_or_missing_config(tmp_path, config, said):
    write(tmp_path, {"named.toml": config} if config else {})
    done = Daemon(tmp_path).cli("serve", "--config", tmp_path / "named.toml", check=False, timeout=60)
    assert done.returncode == 1
    assert said in done.stderr
    assert "\nhint: " in done.stderr


def test_a_second_daemon_in_one_home_is_refused_and_the_first_goes_on(daemon):
    assert "already running" in daemon.cli("serve", check=False, timeout=60).stderr
    assert daemon.request("GET", "/healthz")


@pytest.mark.parametrize("variable", ["BOXD_HOME", "XDG_STATE_HOME"])
def test_the_daemon_and_its_client_agree_on_a_home_however_long_its_path(tmp_path, variable):
    daemon, home = Daemon(tmp_path), tmp_path / ("long " * 30)
    del daemon.env["BOXD_HOME"]
    daemon.env |= {variable: str(home), "XDG_CONFIG_HOME": str(tmp_path / "config")}
    daemon.start()
    try:
        assert daemon.cli("ls", "--json").stdout == "[]\n"
        assert list(home.rglob("boxd.sock"))
    finally:
        daemon.stop()


def test_add_turns_flags_into_a_spec_and_edit_changes_only_what_it_names(daemon):
    project, data = daemon.project(), daemon.project()
    flags = ["--host-path", ".", "--rw", "--mount", f"../{data.name}:rw", "--network", "on", "--startup-timeout", 9]
    daemon.cli(
        "add", "flags", *flags, "-e", "A=b=c", "--constraint", "a<2", "--", "python", "probe.py", "--rw", cwd=project
    )
    box = {"host_path": str(project), "host_path_mode": "rw", "network": "on", "startup_timeout_sec": 9}
    box |= {"mounts": [{"source": str(data), "mode": "rw"}], "constraints": ["a<2"]}
    assert (saved(daemon, "flags")["args"], saved(daemon, "flags")["box"]) == (["probe.py", "--rw"], box)

    daemon.cli("edit", "flags", "--ro", "--mount", project, "--unset", "network", "--unset", "env.A", "-e", "PATH")
    del box["network"]
    box |= {"host_path_mode": "ro", "mounts": [*box["mounts"], {"source": str(project), "mode": "ro"}]}
    assert (list(saved(daemon, "flags")["env"]), saved(daemon, "flags")["box"]) == (["PATH"], box)
    assert "python probe.py --rw" in daemon.cli("ls").stdout


def test_add_never_replaces_a_server(daemon):
    daemon.cli("add", "once", "--", "first")
    assert "boxd edit once" in daemon.cli("add", "once", "--", "second", check=False).stderr
    assert saved(daemon, "once")["command"] == "first"
    daemon.cli("rm", "once")
    assert "no server named 'once'" in daemon.cli("rm", "once", check=False).stderr


def test_add_reads_a_spec_file(daemon, tmp_path):
    spec = {"mode": "stdio", "extra_args": {"command": "uvx", "args": ["検索"], "box": {"network": "on"}}}
    write(tmp_path, {"spec.json": json.dumps(spec, ensure_ascii=False).encode("utf-8-sig")})
    daemon.cli("add", "file", "--spec", tmp_path / "spec.json", "--cpus", 1)
    assert (saved(daemon, "file")["args"], saved(daemon, "file")["box"]) == (["検索"], {"network": "on", "cpus": 1})


@pytest.mark.parametrize(
    ("line", "args", "has_cwd"),
    [
        ("python probe.py", ["{}/probe.py"], True),
        ("python -m probe", ["-m", "probe"], True),
        ("uv run server", ["run", "server"], True),
        ("npm start", ["start"], True),
        ("uvx probe", ["probe"], False),
        ("poetry run server", ["run", "server"], True),
        ("uvx --from=./sub tool", ["--from={}/sub", "tool"], False),
        ("uv run --project sub sub/main.py", ["run", "--project", "{}/sub", "{}/sub/main.py"], False),
        ("uv --directory sub run main.py", ["--directory", "{}/sub", "run", "main.py"], False),
        ("sub/.venv/bin/python sub/main.py", ["{}/sub/main.py"], False),
    ],
)
def test_a_command_means_what_it_meant_where_it_was_typed(daemon, line, args, has_cwd):
    project = daemon.project({"pyproject.toml": "", "sub/pyproject.toml": "", "sub/main.py": ""})
    daemon.cli("add", project.name, "--", *line.split(), cwd=project)
    spec = saved(daemon, project.name)
    assert (spec["args"], spec.get("cwd")) == ([arg.format(project) for arg in args], str(project) if has_cwd else None)


def test_a_script_that_is_not_built_yet_gets_a_warning(daemon):
    project = daemon.project({"package.json": "{}"})
    said = daemon.cli("add", "unbuilt", "--", "node", "dist/index.js", cwd=project).stderr
    assert f"warning: {project}/dist/index.js does not exist" in said


def test_a_bad_value_in_a_spec_file_is_not_covered_up_by_the_flags(daemon):
    done = daemon.cli("add", "bad", "--spec", "-", "--", "x", input='{"box": 3}', check=False)
    assert "box: must be an object" in done.stderr


def test_allow_keeps_the_files_layout_and_takes_effect_at_once(start_daemon, tmp_path):
    daemon = start_daemon()
    real = (
        write(tmp_path, {"real.toml": b"# mine\r\n[limits]\r\nmax_sessions = 3 # few\r\n", 'a "b"/x': ""}) / "real.toml"
    )
    real.chmod(0o640)
    config, folder = daemon.home / "boxd.toml", tmp_path / 'a "b"'
    config.unlink()
    config.symlink_to(real)
    assert daemon.cli("add", "m", "--mount", folder, "--", "x", check=False).returncode == 1
    for _ in range(2):
        assert str(config) in daemon.cli("allow", folder.name, cwd=tmp_path).stderr
    daemon.cli("add", "m", "--mount", folder, "--", "x")
    assert daemon.request("GET", "/v1/daemon")["allowed_mount_roots"] == [str(folder)]
    assert (config.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)
    assert b"# mine\r\n" in real.read_bytes()
    assert real.read_bytes().endswith(b"[limits]\r\nmax_sessions = 3 # few\r\n")


def test_allow_works_before_there_is_a_daemon_or_a_config(tmp_path):
    daemon = Daemon(tmp_path)
    (daemon.home / "boxd.toml").unlink()
    daemon.cli("allow", daemon.root)
    assert (daemon.home / "boxd.toml").read_text() == f'allowed_mount_roots = ["{daemon.root}"]\n'
    assert not daemon.socket.exists()


def test_a_reload_of_a_bad_config_keeps_the_old_policy(start_daemon):
    daemon = start_daemon()
    daemon.configure(allowed_mount_roots=[], typo=1)
    assert daemon.http.post("/v1/daemon/reload").json()["error"]["code"] == "invalid_config"
    assert daemon.request("GET", "/v1/daemon")["allowed_mount_roots"] == [str(daemon.root)]


def test_logs_can_be_followed_until_the_daemon_stops(start_daemon):
    daemon = start_daemon()
    name = daemon.add({"command": "x"})
    daemon.cli("test", name, check=False)
    eventually(lambda: daemon.log(name))
    with subprocess.Popen([*daemon.program, "logs", name, "-f"], env=daemon.env, stdout=subprocess.PIPE) as follower:
        assert b"No Docker engine" in follower.stdout.readline()
        daemon.cli("shutdown")
        assert follower.wait(60) == 0
