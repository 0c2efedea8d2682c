"""A spec that is absurdly large or deep is refused before any work is done on it."""

import resource

import pytest

from tests.support.harness import RefusedError

DEEP = "/a" * 60_000
# A daemon that did work on such a path would need many times this.
MEMORY_CAP = 4 << 30


@pytest.fixture
def project(daemon):
    resource.prlimit(daemon.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    return str(daemon.project())


def specs_with(path, project):
    probe = {"command": "python3", "args": [f"{project}/probe.py"]}
    return {
        "script": {"command": "python3", "args": [f"{project}{path}.py"]},
        "relative script": {"command": "node", "args": [f".{path}.js"], "box": {"host_path": project}},
        "program": {"command": f"{project}{path}"},
        "uv's directory": {"command": "uv", "args": ["run", "--directory", f"{project}{path}", "probe.py"]},
        "cwd": probe | {"cwd": f"{project}{path}"},
        "project": probe | {"box": {"host_path": f"{project}{path}"}},
        "mount": probe | {"box": {"mounts": [f"{project}{path}"]}},
        "target": probe | {"box": {"mounts": [{"source": project, "target": path}]}},
    }


@pytest.mark.parametrize("path", [DEEP, "/a" * 129, "/" + "a" * 5000], ids=["huge", "deep", "long"])
def test_an_oversized_path_is_refused_wherever_it_stands(daemon, project, path):
    for place, spec in specs_with(path, project).items():
        with pytest.raises(RefusedError) as refused:
            daemon.add(spec)

        assert refused.value.code == "invalid_spec", place
        assert "is too long" in refused.value.message, place
        assert len(refused.value.message) < 200, place


def test_a_deep_path_within_the_limit_is_taken(daemon, project):
    name = daemon.add(specs_with("/a" * 100, project)["relative script"])

    assert daemon.request("GET", f"/v1/servers/{name}")["args"][0].endswith("/a.js")


def test_an_argument_that_boxd_need_not_follow_may_look_like_such_a_path(daemon, project):
    name = daemon.add({"command": "python3", "args": [f"{project}/probe.py", DEEP]})

    assert daemon.request("GET", f"/v1/servers/{name}")["args"][1] == DEEP


@pytest.mark.parametrize("depth", [600, 100_000])
@pytest.mark.parametrize("kind", ["servers", "agents"])
def test_a_deeply_nested_patch_is_refused_and_changes_nothing(daemon, project, kind, depth):
    path = f"/v1/{kind}/nested"
    daemon.request("PUT", path, {"command": "python3", "args": [f"{project}/probe.py"]} if kind == "servers" else {})
    before = daemon.request("GET", path)

    reply = daemon.http.patch(path, content='{"box":' * depth + "1" + "}" * depth)

    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "invalid_spec")
    assert daemon.request("GET", path) == before


def test_an_error_does_not_quote_a_huge_name_in_full(daemon):
    with pytest.raises(RefusedError) as refused:
        daemon.add({"command": "x", "k" * 500_000: 1})

    assert refused.value.message.startswith("unknown key 'kkk")
    assert len(refused.value.message) < 1100
