"""A list is applied whole or not at all, shows no key, and has no effect the second time."""

import json

import pytest

from boxd.errors import ConflictError, DiskFullError, InvalidSpecError
from tests.unit.registry.test_full_disk import full_disk

pytestmark = pytest.mark.anyio

KEY = "sk-A1b2C3d4E5f6G7h8J9"
LIST = {
    "servers": {
        "b": {"url": f"https://example.com/mcp?token={KEY}", "headers": {"X-Key": f"{KEY}:${{secret:tail}}"}},
        "a": {
            "command": "fake",
            "args": ["--token", KEY, f"--password={KEY}${{secret:tail}}"],
            "env": {"REGION": "north", "DEBUG": "true", "API_KEY": KEY, "OTHER": "${secret:tail}"},
            "box": {"memory_mb": 256},
        },
    },
    "agents": {
        "x": {"servers": {"a": {"env": {"API_KEY": KEY}}, "b": {}}, "limits": {"max_processes": 2}},
        "y": {"mode": "auto"},
    },
}


async def apply(rig, listed, **options):
    return await rig.services.applier.apply(json.dumps(listed).encode(), **options)


async def export(rig, *plain):
    return json.loads(await rig.services.applier.export(plain))


def summary(result):
    return [f"{change.action} {change.kind} {change.name}" for change in result.changes]


async def mistakes(rig, listed, **options):
    before = rig.store.snapshot
    with pytest.raises(InvalidSpecError) as error:
        await apply(rig, listed, **options)
    assert rig.store.snapshot is before
    lines = error.value.message.partition("\nAnd these")[0].splitlines()[1:]
    return [line.split()[0].removesuffix(":") for line in lines]


async def test_neither_the_same_list_nor_its_export_has_any_effect(rig, tmp_path):
    await rig.set_secret("tail", "value")
    first = await apply(rig, LIST)
    assert summary(first) == ["add server b", "add server a", "add agent x", "add agent y"]
    client = await rig.open("a", "x")
    process = (await client.call())["process"]
    snapshot = rig.store.snapshot
    audit = await rig.services.monitor.audit.read(1000, "change")
    assert b"agent_added" in b"".join(audit)

    for listed in (LIST, await export(rig), await export(rig, "*")):
        assert (await apply(rig, listed, prune=True)).changes == []
    assert rig.store.snapshot is snapshot
    assert audit == await rig.services.monitor.audit.read(1000, "change")
    assert (await client.call())["process"] == process


async def test_an_export_is_sorted_and_has_references_and_settings_but_no_key(rig):
    result = await apply(rig, LIST)
    exported = await export(rig)
    assert list(exported["servers"]) == ["a", "b"]
    assert list(exported["servers"]["a"]["env"].items()) == [
        ("API_KEY", "<hidden>"),
        ("DEBUG", "true"),
        ("OTHER", "${secret:tail}"),
        ("REGION", "<hidden>"),
    ]
    with_settings = await export(rig, "*")
    assert with_settings["servers"]["a"]["env"]["REGION"] == "north"
    assert KEY not in repr([result, exported, with_settings])


async def test_an_export_tells_an_empty_daemon_which_keys_are_missing(rig):
    await apply(rig, LIST)
    exported = await export(rig)
    await apply(rig, {"servers": {}, "agents": {}}, prune=True)
    assert await mistakes(rig, exported) == [
        "servers.a.env.API_KEY",
        "servers.a.env.REGION",
        "servers.a.args.1",
        "servers.a.args.2",
        "servers.b.headers.X-Key",
        "servers.b.url",
        "agents.x.servers.a.env.API_KEY",
    ]


async def test_a_key_in_an_install_command_is_hidden_and_kept(rig):
    box = {"setup": f"fetch --token {KEY} && unpack"}
    servers = {"a": {"command": "fake", "box": box}, "b": {"command": "fake", "box": {"setup": ["get", f"KEY={KEY}"]}}}
    result = await apply(rig, {"servers": servers})
    exported = await export(rig)
    assert exported["servers"]["a"]["box"]["setup"] == "fetch --token <hidden> && unpack"
    assert KEY not in repr([result, exported])
    assert (await apply(rig, exported)).changes == []

    exported["servers"]["a"]["box"]["setup"] += " --all"
    assert await mistakes(rig, exported) == ["servers.a.box.setup"]


async def test_a_variable_that_is_not_filled_in_gets_a_warning(rig):
    servers = {"a": {"command": "fake", "env": {"K": "${K}"}}, "b": {"command": "fake", "env": {"K": "$${K}"}}}
    agents = {"x": {"servers": {"b": {"env": {"K": "${env:K}"}}}}}
    result = await apply(rig, {"servers": servers, "agents": agents})
    assert [each.partition(":")[0] for each in result.warnings if "from_env" in each] == [
        "servers.a",
        "agents.x.servers.b",
    ]


async def test_a_changed_key_shows_only_by_its_name(rig):
    await apply(rig, {"servers": {"a": {"command": "fake", "env": {"K": "first-key"}, "box": {"cpus": 1}}}})
    edited = {"servers": {"a": {"command": "fake", "env": {"K": "second-key"}, "box": {"cpus": 0.5}}}}
    (change,) = (await apply(rig, edited, dry_run=True)).changes
    assert [(each.field, each.old, each.new) for each in change.fields] == [
        ("env.K", "<hidden>", "<hidden>"),
        ("box.cpus", 1, 0.5),
    ]
    assert rig.store.snapshot.servers["a"].env == {"K": "first-key"}


async def test_every_mistake_is_named_and_nothing_is_saved(rig):
    servers = {
        "good": {"command": "fake"},
        "typo": {"comand": "fake"},
        "refused": {"command": "fake", "box": {"mounts": ["/etc"]}},
        "a/b": {"command": "fake"},
    }
    agents = {
        "fine": {"servers": {"good": {}, "typo": {}}},
        "unknown": {"servers": {"nowhere": {}}},
        "unsuited": {"servers": {"good": {"headers": {"X-Key": "k"}}}},
        "number": 1,
        "bare": {"servers": {"good": None}},
    }
    assert await mistakes(rig, {"servers": servers, "agents": agents}) == [
        "servers",
        "servers.typo",
        "servers.refused",
        "agents.unknown",
        "agents.unsuited",
        "agents.number",
        "agents.bare.servers.good",
    ]


async def test_a_list_that_the_disk_refuses_changes_nothing(rig):
    before = rig.store.snapshot
    with full_disk(), pytest.raises(DiskFullError):
        await apply(rig, LIST)
    assert rig.store.snapshot is before


async def test_pruning_removes_only_what_was_shown_and_only_from_the_lists_sections(rig):
    await apply(rig, LIST)
    only_b = {"servers": {"b": LIST["servers"]["b"]}}
    assert (await apply(rig, only_b)).changes == []
    assert await mistakes(rig, only_b | {"agents": LIST["agents"]}, prune=True) == ["agents.x"]

    shown = await apply(rig, only_b, prune=True, dry_run=True)
    assert summary(shown) == ["remove server a", "change agent x"]
    await rig.save("newcomer")
    with pytest.raises(ConflictError):
        await apply(rig, only_b, prune=True, digest=shown.digest)
    await rig.remove("newcomer")
    await apply(rig, only_b, prune=True, digest=shown.digest)
    assert list(rig.store.snapshot.servers) == list(rig.store.snapshot.agents["x"].servers) == ["b"]


async def test_a_pruned_agent_loses_its_tokens_and_its_processes(rig):
    await apply(rig, {"servers": {"a": {"command": "fake"}}, "agents": {"x": {"mode": "auto"}, "y": {"mode": "auto"}}})
    token = await rig.services.tokens.create("of-x", "use", "x")
    gone = await rig.open("a", "x")
    stays = await rig.open("a", "y")
    await apply(rig, {"agents": {"y": {"mode": "auto"}}}, prune=True)
    assert (await gone.ending()).code == "stopped"
    assert rig.services.tokens.find(token) is None
    assert "process" in await stays.call()


async def test_an_agents_text_never_opens_a_secret(rig):
    await rig.set_secret("operators", "value")
    agents = {"x": {"servers": {"a": {"env": {"K": "${secret:operators}"}}}}}
    result = await apply(rig, {"servers": {"a": {"command": "fake"}}, "agents": agents})
    assert "literally" in result.warnings[-1]
    assert rig.services.servers.require_enabled("a", "x").spec.secret_names() == set()
