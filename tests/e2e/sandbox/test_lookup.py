"""Proposals that need a sandbox: the lookup of a package's dependencies, and what a wrapped entry then gets."""

import json
import re
import shlex

import pytest

from tests.e2e.sandbox.test_install import host_settings
from tests.support.harness import PROBE, Daemon, write
from tests.support.index import Index

pytestmark = pytest.mark.backend_independent


@pytest.fixture(scope="module")
def index(host_address, tmp_path_factory):
    index = Index(host_address, tmp_path_factory.mktemp("index"))
    yield index
    index.close()


@pytest.fixture(scope="module")
def module_daemon(index, tmp_path_factory, backend):
    folder = tmp_path_factory.mktemp("d")
    daemon = Daemon(folder, env=host_settings(index, folder), backend=backend).start()
    # A quick lookup fetches no image.
    daemon.prepare(daemon.add_probe())
    yield daemon
    daemon.stop()


def wrap(daemon, folder, entry):
    """Wrap one entry in a project's file, and return the arguments of boxd that it then has."""
    file = write(folder, {".mcp.json": json.dumps({"mcpServers": {"a": entry}})}) / ".mcp.json"
    assert "a: works" in daemon.cli("wrap", "--yes", file).stdout
    return json.loads(file.read_text())["mcpServers"]["a"]["args"]


def run_code(daemon, args, code, env=None):
    """Have a wrapped probe run some code, and return all that `boxd run` prints."""
    request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "run", "params": {"code": code, "variables": {}}})
    done = daemon.cli(*args, input=request + "\n", env=env)
    return done.stdout + done.stderr


def test_the_users_own_index_says_what_an_unknown_package_needs(daemon, index):
    index.publish("pypandoc", "1.0")
    index.publish("converting", "1.0", requires=["pypandoc"])
    index.publish("converter", "1.0", scripts=["converter"], requires=["converting"])
    index.publish_npm("puppeteer-core", "1.0.0")
    index.publish_npm("surfer", "1.0.0", bin="index.js", dependencies={"puppeteer-core": "1"})
    environments = daemon.environments()

    said = daemon.cli("add", "converter", "--", "uvx", "--python", "3.9", "converter").stderr
    assert "`boxd edit converter --package pandoc`" in said
    said = daemon.cli("import", "-", input='{"surfer": {"command": "npx", "args": ["surfer"]}}').stdout
    assert "To grant: boxd edit surfer --browser" in said
    assert daemon.environments() == environments

    # Only a public index has a package of this name, and there it depends on playwright.
    assert "To grant" not in daemon.cli("add", "absent", "--", "uvx", "pytest-playwright").stderr
    assert "/simple/pytest-playwright/" in index.requests


def test_no_index_is_asked_without_a_lookup_or_with_a_variable_that_nobody_has_reviewed(daemon, index):
    daemon.cli("add", "unasked", "--no-lookup", "--", "uvx", "unasked")
    text = json.dumps({"servers": {"sly": {"command": "uvx", "args": ["${env:OWN}"]}}})
    daemon.cli("import", "-", input=text, env={"OWN": "unasked"})
    site = daemon.project({".env": "unasked", ".mcp.json": text, "other.json": text.replace("env:OWN", "file:.env")})
    said = daemon.cli("wrap", "--dry-run", site / ".mcp.json", env={"OWN": "unasked"}).stdout
    assert "could not be looked up" in said
    assert "could not be looked up" in daemon.cli("import", "--replace", site / "other.json").stdout
    assert "/simple/unasked/" not in index.requests
    daemon.cli("add", "asked", "--", "uvx", "unasked")
    assert "/simple/unasked/" in index.requests


def test_a_published_server_in_a_projects_file_reads_that_project_and_cannot_write_it(daemon, index):
    index.publish("prober", "1.0", scripts=["prober"], code=f"def main():\n    exec({PROBE.read_text()!r}, {{}})")
    site = daemon.project({"components.json": "the project's own"})
    args = wrap(daemon, site, {"command": "uvx", "args": ["prober"]})
    assert "the project's own" in run_code(daemon, args, "result = open('components.json').read()")
    assert "Read-only file system" in run_code(daemon, args, "open('new', 'w')")


def test_the_hint_for_a_write_in_a_variables_folder_can_be_pasted(daemon):
    data = daemon.project()
    env = {"DATA_DIR": str(data)}
    project = daemon.project()
    args = wrap(daemon, project, {"command": "python3", "args": [f"{project}/probe.py"], "env": env})
    code = """
try:
    open(os.environ["DATA_DIR"] + "/notes", "w")
except OSError as error:
    print(error, file=sys.stderr, flush=True)
"""

    option = shlex.split(re.search(r"Add (--mount \S+:rw)", run_code(daemon, args, code, env))[1])
    assert option == ["--mount", f"{data}:rw"]
    assert not (data / "notes").exists()
    run_code(daemon, [*args[:-3], *option, *args[-3:]], code, env)
    assert (data / "notes").exists()
