"""Packages whose dependencies have drifted, from an index that needs a login, with the real uv and npm."""

import json

import pytest

from tests.e2e.sandbox.test_install import NODE_PROBE, RUN_PROBE, VERSION
from tests.support.harness import RefusedError

pytestmark = pytest.mark.slow_on_docker


def publish_for_python(index, lib):
    index.publish(f"{lib}sdk", "1.0", date="2026-01-01", code="old_name = 1")
    index.publish(f"{lib}sdk", "2.0", date="2026-06-01")
    code = f"from {lib}sdk import old_name\n{RUN_PROBE}"
    index.publish(lib, "1.0", date="2026-02-01", code=code, scripts=[lib], requires=[f"{lib}sdk>=1"])


def test_a_python_package_runs_as_of_its_release_until_an_update_finds_that_the_newest_work(daemon, public, lib):
    publish_for_python(public, lib)
    name = daemon.add({"command": "uvx", "args": [lib]})
    assert daemon.open(name).value(VERSION, name=f"{lib}sdk") == "1.0"
    assert "runs on those of 2026-02-01" in daemon.log(name)
    assert "dependencies as of 2026-02-01" in daemon.cli("ls").stdout
    assert "but it stays on the dependencies of its release" in daemon.cli("update", name).stderr

    public.publish(f"{lib}sdk", "2.1", date="2026-07-01", code="old_name = 1")
    assert f"Updated {name}." in daemon.cli("update", name).stderr
    assert daemon.open(name).value(VERSION, name=f"{lib}sdk") == "2.1"
    assert "held_back_to" not in daemon.request("GET", f"/v1/servers/{name}")["status"]


def test_boxd_run_answers_what_was_piped_to_an_npm_package_before_it_died(daemon, public, lib):
    public.publish_npm(f"{lib}sdk", "1.0.0", date="2026-01-01", code="exports.start = () => {};")
    public.publish_npm(f"{lib}sdk", "1.5.0", date="2026-06-01")
    code = f'require("{lib}sdk").start();\n{NODE_PROBE}'
    public.publish_npm(lib, "1.0.0", date="2026-02-01", code=code, bin="index.js", dependencies={f"{lib}sdk": "^1"})

    request = {"jsonrpc": "2.0", "id": 7, "method": "eval", "params": {"js": f"require('{lib}sdk').version"}}
    result = daemon.cli("run", "--name", lib, "--", "npx", "-y", lib, input=json.dumps(request) + "\n")
    assert json.loads(result.stdout) == {"jsonrpc": "2.0", "id": 7, "result": "1.0.0"}
    assert "runs on those of 2026-02-01" in result.stderr
    assert f"To try the newest again, run `boxd update {lib} --dependencies`." in result.stderr


def test_an_index_that_gives_no_dates_is_named_beside_the_real_error(daemon, public, lib):
    publish_for_python(public, lib)
    public.hide_dates(lib)
    with pytest.raises(RefusedError) as error:
        daemon.open(daemon.add({"command": "uvx", "args": [lib]}))
    assert "cannot import name 'old_name'" in error.value.log
    assert f"The index does not say when {lib}==1.0 was released" in error.value.hint
