"""`box.setup`, and servers that install or download as they run."""

import io
import json
import zipfile

import pytest

from tests.e2e.sandbox.test_install import NODE_PROBE, js
from tests.support.harness import PROBE, RefusedError, docker_only, eventually, write
from tests.support.images import PIP_ONLY_IMAGE
from tests.support.index import Index, build_files, wheel

pytestmark = pytest.mark.slow_on_docker

READ_HOME = "open(os.path.expanduser('~/' + path)).read()"
DOWNLOAD = """
    import os, pathlib, sys, urllib.request
    cache = pathlib.Path.home() / ".cache" / "a model"
    cache.mkdir(parents=True)
    (cache / "small").write_bytes(urllib.request.urlopen(sys.argv[1]).read())
    (cache / "large").write_text("x" * 2_000_000)
    pathlib.Path(sys.prefix, "beside").write_text(repr(dict(os.environ)))
    pathlib.Path("made.txt").write_text(str(sorted(os.listdir())))
"""
# A registry inside the sandbox, whose answer an installer takes for a passing fault.
SERVE_FAILURES = """
    import http.server, threading
    requests = []
    class Failing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(503)
    server = http.server.HTTPServer(("127.0.0.1", 0), Failing)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    result = f"http://127.0.0.1:{server.server_port}"
"""
# As readabilipy does it.
USES_NODE_IF_THERE = """
import os, subprocess
def engine():
    if subprocess.run(["node", "-v"], capture_output=True).returncode:
        return "python"
    folder = os.path.join(os.path.dirname(__file__), "js")
    if not os.path.exists(folder + "/node_modules"):
        subprocess.run(["npm", "install"], cwd=folder, check=True, capture_output=True)
    return subprocess.check_output(["node", "-p", "require('helper').version"], cwd=folder, text=True).strip()
"""


@pytest.fixture(scope="module")
def index(host_address):
    index = Index(host_address, tokens=None)
    yield index
    index.close()


def test_a_setup_runs_once_apart_from_keys_and_mounts_and_the_server_finds_what_it_made(daemon, index):
    index.publish_file("model", "weights", b"0.5")
    project = daemon.project({"download.py": DOWNLOAD, ".env": "KEY=1", "data/private": ""})
    plain = daemon.probe(project)
    options = {
        "setup": f"python download.py {index.url}/files/weights",
        "mounts": [f"{project}/data"],
        "env": {"API_KEY": "key-of-the-server", "UV_DEFAULT_INDEX": f"{index.url}/simple"},
    }

    for persist in (True, False):
        peer = daemon.probe(project, persist=persist, **options)
        assert peer.value(READ_HOME, path=".cache/a model/small") == "0.5"
        assert peer.value(f"len({READ_HOME})", path=".cache/a model/large") == 2_000_000
        assert peer.attempt("open(os.path.expanduser('~/.cache/a model/small'), 'w')") == "ok"
        assert peer.attempt("open(os.path.expanduser('~/.cache/a model/new'), 'w')") == "ok"
        assert peer.attempt("open(sys.prefix + '/beside', 'w')") in ("EROFS", "EACCES")
    assert index.downloads("weights") == ["/files/weights"]

    assert peer.value("os.environ['API_KEY']") == "key-of-the-server"
    assert "key-of-the-server" not in peer.value("open(sys.prefix + '/beside').read()")
    assert peer.value("open('made.txt').read()") == "['download.py', 'probe.py']"
    assert not (project / "made.txt").exists()
    assert plain.attempt("open('made.txt')") == "ENOENT"


def test_a_new_setup_renews_a_kept_home_but_leaves_what_the_server_wrote(daemon):
    script = "cd; for name in edited untouched {0}; do echo {0} >$name; done; yes {0} | head -c 2000000 >large"
    project = daemon.project({"setup.sh": script.format("one")})
    spec = {"command": "sh", "args": ["-c", "exec python3 probe.py"]}
    name = daemon.add(spec | {"box": {"host_path": str(project), "persist": True, "setup": "sh setup.sh"}})
    daemon.open(name).value("sh('cd; echo mine >edited; echo mine >own')")
    daemon.close_peers()

    write(project, {"setup.sh": script.format("two")})
    lines = daemon.open(name).value("sh('cd; for name in *; do echo $name $(head -n 1 $name); done')")
    assert lines.splitlines() == ["edited mine", "large two", "own mine", "two two", "untouched two"]


def test_a_shell_finds_what_a_setup_made_for_a_server_with_nothing_to_install(daemon):
    name = daemon.add({"command": "sh", "args": ["-c", "cat"], "box": {"setup": ["touch", "made"], "persist": False}})
    assert daemon.cli("shell", name, "--", "ls", input="").stdout == "made\n"


def test_a_setup_that_fails_says_so_and_leaves_no_environment(daemon):
    before = daemon.environments()
    name = daemon.add({"command": "sh", "args": ["-c", "cat"], "box": {"setup": "echo no such model; exit 3"}})
    with pytest.raises(RefusedError, match=r"box\.setup: it exited with status 3"):
        daemon.prepare(name)
    assert "no such model" in daemon.log(name)
    assert daemon.environments() == before


def test_a_package_that_would_run_npm_install_does_without_node_unless_a_setup_has_done_that(daemon, index):
    index.publish_npm("helper", "1.0.0")
    files = {"reader/__init__.py": USES_NODE_IF_THERE, "reader/js/package.json": '{"dependencies": {"helper": "1"}}'}
    index.publish_file("reader", *wheel_with("reader", files))
    project = daemon.project({"requirements.txt": "reader"})
    env = {"UV_DEFAULT_INDEX": f"{index.url}/simple", "npm_config_registry": f"{index.url}/npm/"}

    peer = daemon.probe(project, env=env, network=["example.com"])
    assert peer.value("__import__('reader').engine()") == "python"
    assert peer.value("sh('node -p 1+1')") == "2\n"

    setup = f"npm_config_registry={index.url}/npm/ python -c 'import reader; reader.engine()'"
    assert daemon.probe(project, env=env, setup=setup).value("__import__('reader').engine()") == "1.0.0"


def test_a_package_that_never_asks_for_nodes_version_leaves_it_alone(daemon, index):
    files = {"kit/__init__.py": "BUILD = ['npm', 'install']", "kit/js/package.json": '{"dependencies": {"a": "1"}}'}
    index.publish_file("kit", *wheel_with("kit", files))
    peer = daemon.probe(daemon.project({"requirements.txt": "kit"}), env={"UV_DEFAULT_INDEX": f"{index.url}/simple"})
    assert peer.value("sh('node --version')").startswith("v")


def test_a_file_of_variables_in_the_project_reaches_only_the_server(daemon, index):
    near = {f"near/{path}": text for path, text in build_files("near", "SEEN = sorted(os.listdir())").items()}
    project = daemon.project({**near, "near/prod.env": "API_KEY=key"})
    args = ["run", "--env-file", "near/prod.env", "--with-editable", "near", "probe.py"]
    spec = {"command": "uv", "args": args, "cwd": str(project), "env": {"UV_DEFAULT_INDEX": f"{index.url}/simple"}}
    peer = daemon.open(daemon.add(spec | {"box": {"setup": "ls near >seen"}}))

    assert peer.value("os.environ['API_KEY']") == "key"
    for seen in (peer.value("open('seen').read().split()"), peer.value("__import__('near').SEEN")):
        assert "backend.py" in seen
        assert "prod.env" not in seen


def test_the_file_of_nodes_env_file_option_reaches_only_the_server(daemon):
    project = daemon.project({"package.json": "{}", "prod.env": "API_KEY=key", "index.js": NODE_PROBE})
    spec = {"command": "node", "args": ["--env-file=prod.env", "index.js"], "cwd": str(project)}
    peer = daemon.open(daemon.add(spec | {"box": {"setup": "ls >seen"}}))

    assert js(peer, "process.env.API_KEY") == "key"
    seen = js(peer, "require('fs').readFileSync('seen', 'utf8')").split()
    assert "index.js" in seen
    assert "prod.env" not in seen


def test_a_setup_gets_the_projects_registries_without_their_logins(daemon, index):
    index.publish_npm("lib", "1.0.0")
    npmrc = f"registry={index.url}/npm/\n@acme:registry={index.url}/acme/\n//corp.test/:_authToken=t0ken\n"
    package = json.dumps({"dependencies": {"lib": "1"}})
    project = daemon.project({"package.json": package, ".npmrc": npmrc, "index.js": NODE_PROBE})
    setup = "npm config get @acme:registry >seen; npm config get registry >>seen; cat $npm_config_userconfig >>seen"
    spec = {"command": "node", "args": ["index.js"], "cwd": str(project)}
    peer = daemon.open(daemon.add(spec | {"box": {"setup": setup, "install_network": [index.host]}}))

    seen = js(peer, "require('fs').readFileSync('seen', 'utf8')")
    assert seen.splitlines()[:2] == [f"{index.url}/acme/", f"{index.url}/npm/"]
    assert "t0ken" not in seen


@docker_only
@pytest.mark.integration
def test_an_image_of_docker_run_gets_what_its_setup_made(daemon):
    args = ["run", "-i", PIP_ONLY_IMAGE, "python3", "-c", PROBE.read_text()]
    name = daemon.add({"command": "docker", "args": args, "box": {"setup": "echo hello >~/made"}})
    assert daemon.open(name).value(READ_HOME, path="made") == "hello\n"


def test_an_install_at_run_time_is_not_tried_again_and_its_fix_is_a_setup(daemon, index):
    index.publish_npm("late", "1.0.0")
    project = daemon.project({"js/package.json": json.dumps({"dependencies": {"late": "1"}})})
    npm = "npm install --no-audit --no-update-notifier --registry={}/npm/ 2>&1"

    name = daemon.add_probe(project, network="deny")
    peer = daemon.open(name)
    registry = peer.run(SERVE_FAILURES)
    peer.value("sh(line)", line="cd js; " + npm.format(registry))
    assert peer.value("requests") == ["/npm/late"]

    peer.run("server.shutdown(); server.server_close()")
    output = peer.value("sh(line)", line="cd js; " + npm.format(registry))
    peer.run("print(output, file=sys.stderr, flush=True)", output=output)
    eventually(lambda: "box.setup" in daemon.log(name))

    allowed = daemon.probe(project, network="on")
    assert "added 1 package" in allowed.value("sh(line)", line="cp js/package.json ~; cd; " + npm.format(index.url))


def wheel_with(name, files):
    filename, content = wheel(name, "1.0")
    with zipfile.ZipFile(buffer := io.BytesIO(content), "a") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return filename, buffer.getvalue()
