import pytest

from boxd.model.server import parse_spec
from boxd.registry.edit_kinds import EditKind, gives_less, kind_of_edit

LOCAL = {"command": "server", "args": ["--token", "first-value"], "env": {"A": "1"}}
REMOTE = {"url": "https://mcp.example.com/mcp?api_key=first-value", "headers": {"X-Key": "1"}}


@pytest.mark.parametrize(
    ("spec", "change", "kind"),
    [
        (LOCAL, {"tool_timeout_sec": 1, "idle_timeout_sec": 1, "warm": 1, "trusted": True}, EditKind.LIVE),
        (LOCAL, {"enabled_tools": [], "box": {"startup_timeout_sec": 1}}, EditKind.LIVE),
        (LOCAL, {"args": ["--verbose", "--token", "first-value"]}, EditKind.REPLACES),
        (LOCAL, {"env": {"A": "1", "B": "2"}}, EditKind.REPLACES),
        (LOCAL, {"sharing": "shared"}, EditKind.REPLACES),
        (LOCAL, {"args": ["--token", "second-value"]}, EditKind.NARROWS),
        (LOCAL, {"env": {"A": "2"}}, EditKind.NARROWS),
        (LOCAL, {"env": {}}, EditKind.NARROWS),
        (LOCAL | {"args": ["${secret:one}"]}, {"args": ["${secret:two}"]}, EditKind.NARROWS),
        (LOCAL | {"sharing": "shared"}, {"sharing": "per_client"}, EditKind.NARROWS),
        (REMOTE, {"headers": {"X-Key": "1", "X-More": "2"}}, EditKind.REPLACES),
        (REMOTE, {"headers": {"X-Key": "2"}}, EditKind.NARROWS),
        (REMOTE, {"url": "https://mcp.example.com/mcp?api_key=second-value"}, EditKind.NARROWS),
    ],
)
def test_an_edit_is_judged_by_its_keys(spec, change, kind):
    assert kind_of_edit(parse_spec(spec), parse_spec(spec | change)) is kind


@pytest.mark.parametrize(
    ("more", "less"),
    [
        ({"network": "on"}, {"network": ["a.test"]}),
        ({"network": ["a.test", "b.test"]}, {"network": ["a.test"]}),
        ({"memory_mb": 8000}, {}),
        ({"disk_mb": 100}, {"disk_mb": 50}),
        ({"persist": True}, {"persist": False}),
        ({"packages": ["pandoc"]}, {}),
        ({"line": "docker run -i -e A=1 image"}, {"line": "docker run -i image"}),
    ],
)
def test_only_the_smaller_of_two_sandboxes_gives_less(plan, more, less):
    spec = parse_spec({"command": "server"})
    assert gives_less(plan(**more), plan(**less), spec)
    assert not gives_less(plan(**less), plan(**more), spec)


def test_a_mount_that_becomes_read_only_gives_less_and_another_image_does_not(plan, tmp_path):
    spec = parse_spec({"command": "server"})
    assert gives_less(plan(mounts=[f"{tmp_path}:rw"]), plan(mounts=[f"{tmp_path}:ro"]), spec)
    assert not gives_less(plan(image="one:1"), plan(image="one:2"), spec)
