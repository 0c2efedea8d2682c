"""The catalog and the command line each read a server's list page by page. None of it depends on the backend."""

import json

import pytest

from tests.support.harness import PROBE, bubblewrap_only
from tests.support.stage import catalog

pytestmark = [bubblewrap_only, pytest.mark.backend_independent]


def add_paged(daemon, kind):
    project = daemon.project({"paged.py": PROBE.with_name("paged.py").read_text()})
    return daemon.add({"command": "python3", "args": ["paged.py", kind], "box": {"host_path": str(project)}})


@pytest.mark.parametrize(
    ("kind", "tools"),
    [
        ("empty cursor", ["a", "b"]),
        ("null cursor", ["a"]),
        ("one cursor for all pages", ["a", "b", "c"]),
        ("same page again", ["a"]),
        ("starts again", ["a", "b"]),
        ("circle", ["a", "b"]),
        ("refuses its empty cursor", ["a"]),
    ],
)
def test_each_tool_is_listed_once(daemon, kind, tools):
    name = add_paged(daemon, kind)
    assert [each["tool"] for each in catalog(daemon, servers=name)["origins"].values()] == tools
    assert [each["name"] for each in json.loads(daemon.cli("test", name, "--json").stdout)["tools"]] == tools


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("refuses its cursor", "No such cursor"), ("dies at its empty cursor", "status 1"), ("endless", "1000 pages")],
)
def test_a_list_whose_end_is_not_reached_is_a_failure(daemon, kind, cause):
    name = add_paged(daemon, kind)
    listed = catalog(daemon, servers=name)
    assert listed["tools"] == []
    assert cause in listed["warnings"][0]
    tested = daemon.cli("test", name, check=False)
    assert tested.returncode != 0
    assert cause in tested.stderr
