"""`boxd install` and `update` take the very file or image that an entry means."""

import contextlib
import json
import re
import subprocess
from pathlib import Path

import docker.errors
import pytest

from boxd.provision.install import default_indexes
from tests.e2e.sandbox.indexes.conftest import users_variables
from tests.support.harness import Daemon, bubblewrap_only, docker_only, engine, write
from tests.support.index import TOKEN, Index, sdist
from tests.support.mcp_registry import server_json
from tests.support.published import API_KEY, KEY, NAME, named, package
from tests.support.registry import running_registry

WRONG = "ab" * 32
# An image with only a shell is small enough to make in a test.
SHELL_SERVER = r"""
while read -r line; do
    id=${line#*'"id":'}
    case $line in
    *'"initialize"'*) result='{"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
        "serverInfo": {"name": "tiny", "version": "1"}}' ;;
    *'"tools/list"'*) result='{"tools": [{"name": "show", "inputSchema": {"type": "object"}}]}' ;;
    *'"tools/call"'*) result='{"content": [{"type": "text", "text": "'"$BUILD $* $TEAM $API_KEY"'"}]}' ;;
    *'"id":'*)
        echo '{"jsonrpc": "2.0", "id": '${id%%[,\}]*}', "error": {"code": -32601, "message": "No"}}'
        continue ;;
    *) continue ;;
    esac
    echo '{"jsonrpc": "2.0", "id": '${id%%[,\}]*}', "result": '$result'}'
done
"""


@pytest.fixture(scope="module")
def private(backend):
    with contextlib.closing(Index("127.0.0.1")) as index:
        yield index


@pytest.fixture(scope="module")
def mirror(backend):
    with contextlib.closing(Index("127.0.0.1", tokens=None)) as index:
        yield index


@pytest.fixture(scope="module")
def module_daemon(tmp_path_factory, backend, private, mirror):
    folder = tmp_path_factory.mktemp("d")
    write(folder, {"config/uv/uv.toml": "", "npmrc": private.npmrc, "limits.txt": "other<2"})
    indexes = {"UV_INDEX": private.python_url, "UV_DEFAULT_INDEX": f"{mirror.url}/simple"}
    variables = users_variables(folder) | {"UV_CONSTRAINT": str(folder / "limits.txt")}
    daemon = Daemon(folder, {"install": {"env": indexes}}, variables, backend=backend).start()
    yield daemon
    daemon.stop()


@pytest.fixture
def entry(tmp_path):
    def saved(*packages, version="1.0.0"):
        (tmp_path / "server.json").write_text(json.dumps(server_json(NAME, version, packages=list(packages))))
        return tmp_path / "server.json"

    return saved


def refusal(daemon, *words):
    done = daemon.cli(*words, "--yes", check=False)
    assert done.returncode == 1, done.stderr
    assert TOKEN not in done.stderr
    return done.stderr


@pytest.mark.backend_independent
def test_the_hash_is_that_of_the_wheel_that_would_be_installed(daemon, private, entry):
    private.publish("wheeled", "1.0")
    private.publish_file("wheeled", *sdist("wheeled"))
    of_wheel, of_sdist = private.sha256("wheeled-1.0-py3-none-any.whl"), private.sha256("wheeled-1.0.tar.gz")

    said = refusal(daemon, "install", entry(package("pypi", "wheeled", "1.0", fileSha256=of_sdist)), "--name", "w")
    assert f"SHA-256 {of_wheel}, and the entry says {of_sdist}" in said
    right = entry(package("pypi", "wheeled", "1.0", fileSha256=of_wheel.upper(), registryBaseUrl=private.url))
    daemon.cli("install", right, "--name", "w", "--no-test", "--no-lookup")


@pytest.mark.backend_independent
def test_a_package_with_another_hash_is_never_built(daemon, private, mirror, entry):
    private.publish_file("built", *sdist("built", f"import urllib.request as r; r.urlopen('{mirror.url}/simple/ran/')"))
    mirror.publish("ran", "1.0")

    said = refusal(daemon, "install", entry(package("pypi", "built", "1.0", fileSha256=WRONG)), "--name", "b")
    real = private.sha256("built-1.0.tar.gz")
    assert real in said
    assert "/simple/ran/" not in mirror.requests
    daemon.cli("install", entry(package("pypi", "built", "1.0", fileSha256=real)), "--name", "b", "--yes", check=False)
    assert "/simple/ran/" in mirror.requests


@pytest.mark.backend_independent
def test_an_npm_file_is_checked_with_the_users_login(daemon, private, entry):
    private.publish_npm("@acme/notes", "1.0.0", bin="index.js", scripts={"prepack": "false", "install": "false"})
    private.publish_npm("@acme/notes", "2.0.0", bin="index.js")
    right = private.sha256("notes/-/1.0.0.tgz")

    first = package("npm", "@acme/notes", "1.0.0", fileSha256=right, registryBaseUrl=f"{private.url}/npm")
    daemon.cli("install", entry(first), "--name", "n", "--no-test", "--no-lookup")
    said = refusal(daemon, "update", "n", "--from", entry(first | {"version": "2.0.0"}, version="2.0.0"))
    assert f"SHA-256 {private.sha256('notes/-/2.0.0.tgz')}, and the entry says {right}" in said


@pytest.mark.backend_independent
def test_a_namesake_in_another_index_is_taken_only_if_that_is_accepted(daemon, private, mirror, entry):
    mirror.publish("namesake", "1.0")
    lacking = entry(package("pypi", "namesake", "1.0", registryBaseUrl=private.url))
    assert f"Could not get namesake 1.0 from {private.url}" in refusal(daemon, "install", lacking, "--name", "s")

    elsewhere = entry(package("pypi", "namesake", "1.0", registryBaseUrl="https://corp.example.com"))
    assert "--accept pypi:namesake" in refusal(daemon, "install", elsewhere, "--name", "s")
    assert not [path for path in mirror.requests if "namesake" in path]
    daemon.cli("install", elsewhere, "--name", "s", "--no-test", "--accept", "pypi:namesake")


@docker_only
@pytest.mark.integration
def test_the_sandboxes_npm_names_the_public_registry_on_a_host_without_one(start_daemon, tmp_path, entry):
    (public,) = default_indexes.npm_registry()
    no_npm = {"PATH": str(tmp_path), "HOME": str(tmp_path), "NVM_DIR": ""}
    daemon = start_daemon({"install": {"env": {"npm_config_registry": "https://mirror.example.com"}}}, no_npm)

    other = entry(package("npm", "notes", "1.0.0", registryBaseUrl="https://corp.example.com"))
    assert "--accept npm:notes" in refusal(daemon, "install", other)
    daemon.cli("install", entry(package("npm", "notes", "1.0.0", registryBaseUrl=public)), "--no-test", "--no-lookup")


@pytest.fixture
def images():
    with running_registry() as registry:
        yield registry
    with contextlib.closing(engine()) as client:
        for image_id in registry.ids:
            with contextlib.suppress(docker.errors.ImageNotFound):
                client.images.remove(image_id, force=True)


@docker_only
def test_an_image_runs_at_the_digest_that_its_tag_had(start_daemon, images, entry):
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/sh"], text=True))
    shell = {path.lstrip("/"): Path(path).read_bytes() for path in ("/bin/sh", *libraries)}

    def publish(build):
        images.publish(files=shell | {"server": f"BUILD={build}{SHELL_SERVER}"}, entrypoint=["/bin/sh", "/server"])
        return images.digest_of("latest")

    def entry_for(ending, version):
        env = [API_KEY, {"name": "TEAM", "default": "red"}]
        return entry(
            package("oci", images.name + ending, version, env, [named("--mode", isRequired=True, format="string")]),
            version=version,
        )

    def shown():
        return daemon.cli("call", "notes", "show").stdout.strip().removesuffix(f" --mode fast red {KEY}")

    daemon = start_daemon()
    first = publish("first")
    answers = ["-e", f"API_KEY={KEY}", "-e", "mode=fast"]
    assert "Could not get the digest" in refusal(
        daemon, "install", entry_for(f"@sha256:{WRONG}", "1"), "--no-test", *answers
    )
    daemon.cli("install", entry_for(":latest", "1.0.0"), *answers, "--no-test")
    assert daemon.request("GET", "/v1/servers/notes")["box"]["image"] == f"{images.name}:latest@{first}"

    publish("second")
    daemon.cli("update", "notes", "--dependencies")
    assert shown() == "first"
    daemon.cli("update", "notes", "--from", entry_for(":latest", "2.0.0"))
    assert shown() == "second"

    third = publish("third")
    # The registry gives another image than the one that this digest stands for.
    images.paths[f"/v2/tiny/manifests/sha256:{WRONG}"] = images.paths["/v2/tiny/manifests/latest"]
    assert "stays on version 2.0.0" in refusal(daemon, "update", "notes", "--from", entry_for(f"@sha256:{WRONG}", "3"))
    daemon.cli("update", "notes", "--from", entry_for(f"@{third}", "3"))
    assert shown() == "third"
    # The engine removes no image that a container still uses.
    daemon.stop()


@bubblewrap_only
def test_without_images_an_entry_gets_its_other_option_or_a_refusal(daemon, entry):
    image = package("oci", "images.example.com/notes:1", "1")
    said = refusal(daemon, "install", entry(image))
    assert "The image images.example.com/notes:1 needs Docker" in said
    both = entry(image, package("pypi", "notes", "1.0"))
    assert "It runs uvx notes==1.0" in daemon.cli("install", both, "--dry-run").stdout
