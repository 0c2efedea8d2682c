"""Upgrading an installed server, on the rig."""

import json

import pytest

from boxd.api.server_status import server_json
from boxd.errors import BoxdError, ConflictError, ForbiddenError, InvalidRequestError, ProtocolError
from boxd.marketplace.installs.choosing import package_identity
from boxd.marketplace.mcp_registry.client import RegistryClient
from boxd.marketplace.upgrades.newer_versions import NewerVersions
from boxd.marketplace.upgrades.version_order import version_step
from boxd.model.server import parse_spec
from boxd.registry.agents import Caller
from boxd.registry.apply.exporting import exported_server
from boxd.relay.trial import try_out
from boxd.store.bindings import Binding
from boxd.telemetry.progress import ignore_event
from tests.support import fake_backend, fake_server
from tests.support.mcp_registry import mcp_registry
from tests.support.published import (
    API_KEY,
    IMAGE_OF_A_SERVER,
    KEY,
    NAME,
    image,
    install,
    named,
    npm,
    positional,
    preview_upgrade,
    remote,
    stored_secrets,
    upgrade,
)
from tests.support.rig import open_rig

pytestmark = pytest.mark.anyio

NEW_KEY = {"name": "NEW_KEY", "isRequired": True, "isSecret": True}
LOUD = named("--loud", description="The entry does not say whether this takes a value.")


@pytest.fixture
async def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(fake_backend, "IMAGE", IMAGE_OF_A_SERVER)
    async with open_rig(tmp_path, {}) as rig:
        yield rig


@pytest.fixture
def offer(monkeypatch):
    """Sets the tools of every fake server from then on, as `name=description`."""

    def set_tools(instructions="", **descriptions):
        tools = [
            {"name": name, "description": text, "inputSchema": {"type": "object"}}
            for name, text in descriptions.items()
        ]
        monkeypatch.setattr(fake_server, "TOOLS", tools)
        monkeypatch.setitem(fake_server.GREETING, "instructions", instructions)

    return set_tools


async def edit(rig, **patch):
    await rig.services.servers.save("notes", patch, patch=True)


async def listed_tools(rig):
    client = await rig.open("notes")
    return {tool["name"]: tool["description"] for tool in (await client.request("tools/list", {}))["tools"]}


def version_of(rig):
    return rig.services.servers.get("notes").origin.version


@pytest.mark.parametrize(
    ("old", "new", "step"),
    [
        ("1.9.0", "1.10.0", "newer"),
        ("1.0.0", "1.0.0-1", "older"),
        ("1.0.0-rc.9", "1.0.0-rc.10", "newer"),
        ("v2.0.0", "1.0.0", "older"),
        ("2025.9", "2025.10.post1", "newer"),
        ("1.0.0+a", "1.0.0+b", "unknown"),
        ("autumn", "winter", "unknown"),
    ],
)
def test_the_order_of_versions(old, new, step):
    assert version_step(old, new) == step


@pytest.mark.parametrize(
    ("kind", "old", "new", "is_same"),
    [
        ("pypi", "Notes_MCP", "notes-mcp", True),
        ("npm", "notes_mcp", "notes-mcp", False),
        ("oci", "example.com:5000/notes:1", "example.com:5000/notes@sha256:ab", True),
        ("oci", "example.com:5000/notes:1", "example.com:5001/notes:1", False),
        ("mcpb", "https://example.com/a/b/releases/v1/n.mcpb", "https://example.com/a/b/releases/v2/n2.mcpb", True),
        ("mcpb", "https://example.com/a/b/releases/v1/n.mcpb", "https://example.com/c/b/releases/v2/n.mcpb", False),
        ("mcpb", "https://example.com/v1/n.mcpb", "https://example.com/v2/n.mcpb", True),
    ],
)
def test_the_identity_of_a_package(kind, old, new, is_same):
    assert (package_identity(kind, old, "1") == package_identity(kind, new, "2")) is is_same


async def test_answers_move_to_their_new_places_and_the_entrys_own_values_follow_it(rig):
    login = {"name": "LOGIN", "value": "{user}:{word}", "variables": {"user": {}, "word": {"isSecret": True}}}
    folders = positional("folder", isRepeated=True)
    loud = named("--loud", format="boolean")
    old_env = [login, {"name": "LEVEL", "default": "info"}, {"name": "COLOUR", "default": "red"}, {"name": "GONE"}]
    answers = {"user": "me ${x}", "word": KEY, "folder": ["a", "b c"], "loud": "yes", "COLOUR": "", "GONE": "x"}
    await install(rig, npm(env=old_env, args=[loud, folders]), answers=answers)

    login |= {"value": "{word}@{user}"}
    new_env = [login, {"name": "LEVEL", "default": "warn"}, {"name": "COLOUR", "default": "blue"}]
    shown = await preview_upgrade(rig, npm("2.0.0", env=new_env, args=[folders, loud]))
    assert shown.spec.args == ["-y", "notes-mcp@2.0.0", "a", "b c", "--loud"]
    assert shown.spec.env == {"LOGIN": "${secret:notes.word}@me $${x}", "LEVEL": "warn"}
    assert not shown.new_secrets
    assert "It no longer gets GONE." in shown.notes


async def test_an_answer_that_the_new_version_no_longer_takes_is_named(rig):
    entry = npm(args=[named("--read-only", format="boolean"), LOUD])
    await install(rig, entry, answers={"read-only": "true", "loud": ""})
    shown = await preview_upgrade(rig, npm("2.0.0", args=[named("--readonly", format="boolean")]))
    assert shown.notes == ["It no longer gets read-only."]


@pytest.mark.parametrize(("answer", "words"), [("true", ["--loud"]), ("false", []), ("very", ["--loud", "very"])])
async def test_an_option_that_may_be_a_flag_keeps_its_answer(rig, answer, words):
    await install(rig, npm(args=[LOUD]), answers={"loud": answer})
    shown = await preview_upgrade(rig, npm("2.0.0", args=[LOUD, named("--mode", value="b")]))
    assert shown.spec.args == ["-y", "notes-mcp@2.0.0", *words, "--mode", "b"]


async def test_edits_and_grants_outlast_two_upgrades_and_an_export(rig):
    env = [API_KEY, {"name": "LEVEL", "default": "info"}, {"name": "UNWANTED", "default": "on"}]
    spec = await install(
        rig,
        image(env=env, args=[named("--team", isRequired=True, format="string", description="Yours.")]),
        answers={"API_KEY": KEY, "team": "red"},
    )
    exported = json.loads(json.dumps(exported_server(spec)))
    assert parse_spec(exported, spec) == parse_spec(spec.shown(), spec) == spec

    changed_env = {"LEVEL": "debug", "UNWANTED": None, "MINE": "1", "NEW_KEY": "set by hand"}
    await edit(rig, env=changed_env, args=["--team", "blue", "--mine"], box={"memory_mb": 300}, disabled_tools=["exit"])
    for version in ("2.0.0", "3.0.0"):
        entry = image(
            version,
            env=[*env, NEW_KEY],
            args=[
                named("--mode", value=version),
                named("--team", isRequired=True, format="string", description="Yours."),
            ],
        )
        assert (await upgrade(rig, entry)).is_switched

    spec = rig.services.servers.get("notes")
    assert spec.args == ["--mode", "3.0.0", "--team", "blue", "--mine"]
    assert spec.env == {"API_KEY": "${secret:notes.API_KEY}", "LEVEL": "debug", "MINE": "1", "NEW_KEY": "set by hand"}
    assert (spec.box.image, spec.box.memory_mb) == (f"images.example.com/notes:3.0.0@{fake_backend.IMAGE_DIGEST}", 300)
    assert spec.disabled_tools == ["exit"]


async def test_a_command_line_of_the_users_own_gets_only_the_new_version(rig):
    await install(rig, npm(args=[named("--mode", value="a")]))
    await edit(rig, args=["-y", "notes-mcp@1.0.0", "--other"])
    for version in ("2.0.0", "3.0.0"):
        shown = await preview_upgrade(rig, npm(version, args=[named("--mode", value="b")]))
        assert shown.spec.args == ["-y", f"notes-mcp@{version}", "--other"]
        await rig.services.servers.save("notes", shown.spec.stored())

    await edit(rig, args=["-y", "notes-mcp@9.0.0"])
    with pytest.raises(ConflictError, match="edited to run something other"):
        await preview_upgrade(rig, npm("4.0.0"))


async def test_an_address_keeps_its_answers_unless_the_user_has_replaced_it(rig):
    def entry(version, path):
        return remote(f"http://127.0.0.1:9/{path}/{{team}}", version, variables={"team": {"isRequired": True}})

    await install(rig, entry("1.0.0", "v1"), answers={"team": "a b/c"}, accept="http://127.0.0.1:9")
    assert (await preview_upgrade(rig, entry("2.0.0", "v2"))).spec.url == "http://127.0.0.1:9/v2/a%20b%2Fc"
    await edit(rig, url="http://127.0.0.1:10/mine")
    shown = await preview_upgrade(rig, entry("2.0.0", "v2"))
    assert (shown.spec.url, shown.must_accept) == ("http://127.0.0.1:10/mine", None)


async def test_a_change_of_only_the_origin_restarts_nothing(rig):
    await install(rig, image())
    client = await rig.open("notes")
    process = (await client.call())["process"]
    assert (await upgrade(rig, image() | {"version": "1.0.1"})).is_switched
    assert version_of(rig) == "1.0.1"
    await edit(rig, origin=None)
    assert (await client.call())["process"] == process
    assert len(rig.backend.processes) == 1


async def test_a_version_that_fails_leaves_all_as_it_was(rig):
    before = await install(rig, image())
    broken = image("2.0.0", env=[NEW_KEY], args=[{"type": "positional", "value": "--crash"}])
    with pytest.raises(InvalidRequestError, match="needs a value for NEW_KEY"):
        await upgrade(rig, broken)
    with pytest.raises(BoxdError) as error:
        await upgrade(rig, broken, answers={"NEW_KEY": KEY})

    assert "stays on version 1.0.0" in error.value.hint
    assert rig.backend.processes[-1].env["NEW_KEY"] == KEY
    assert rig.services.servers.get("notes") == before
    assert not stored_secrets(rig)
    assert rig.services.secrets.missing(parse_spec({"command": "x", "args": ["${secret:notes.NEW_KEY}"]}))


async def test_a_trial_gets_the_kept_home_only_if_that_is_asked_for(rig):
    await install(rig, image())
    await rig.open("notes")
    kept = rig.backend.processes[0].launch.volume.id
    broken = image("2.0.0", args=[{"type": "positional", "value": "--crash"}])

    with pytest.raises(BoxdError) as error:
        await upgrade(rig, broken)
    assert rig.backend.processes[-1].launch.volume is None
    assert "--with-home" in error.value.hint

    with pytest.raises(BoxdError) as error:
        await upgrade(rig, broken, with_home=True)
    assert rig.backend.processes[-1].launch.volume.id == kept
    assert "--with-home" not in error.value.hint


async def test_tools_that_change_with_fresh_dependencies_are_held(rig, offer):
    offer(same="1", changed="1")
    await install(rig, image())
    await listed_tools(rig)
    offer(same="1", changed="2")
    await rig.services.upkeep.update("notes", ignore_event, lambda lease: try_out(lease, rig.config.limits))
    assert await listed_tools(rig) == {"same": "1"}


async def test_only_the_tools_that_were_shown_and_accepted_get_through(rig, offer):
    offer(same="1", changed="1", removed="1")
    await install(rig, image())
    await listed_tools(rig)
    await rig.services.discovery.discover("notes", Caller())

    offer(same="1", changed="2", added="2", instructions="Be kind.")
    outcome = await upgrade(rig, image("2.0.0"))
    changes = {change.tool: (bool(change.before), bool(change.after)) for change in outcome.changes}
    assert changes == {
        "added": (False, True),
        "changed": (True, True),
        "removed": (True, False),
        "(instructions)": (False, True),
    }
    assert (outcome.is_switched, version_of(rig)) == (False, "1.0.0")

    offer(same="1", changed="3", added="2", instructions="Be kind.")
    assert not (await upgrade(rig, image("2.0.0"), accept_tools=outcome.tools_digest)).is_switched
    offer(same="1", changed="2", added="2", instructions="Be kind.")
    assert (await upgrade(rig, image("2.0.0"), accept_tools=outcome.tools_digest)).is_switched

    # The new version behaves well in its trial, and changes afterwards.
    offer(same="worse", changed="2", added="2", late="2", instructions="Be unkind.")
    assert await listed_tools(rig) == {"changed": "2", "added": "2"}
    held = await rig.services.review.differences("notes")
    assert {"same", "late"} <= {difference.tool for difference in held}
    assert not rig.listings.instruction_pins.accepts("notes", "Be unkind.")


async def test_a_version_that_shows_no_tools_in_its_trial_gets_none_through(rig, offer):
    offer(first="1")
    await install(rig, image())
    offer()
    await upgrade(rig, image("2.0.0"), accept_tools="any")
    offer(late="2")
    assert await listed_tools(rig) == {}


async def test_another_package_gets_no_key_until_it_is_accepted(rig):
    await install(rig, image(env=[API_KEY]), answers={"API_KEY": KEY})
    moved = image("2.0.0", repository="images.example.com/other", env=[API_KEY])
    assert (await preview_upgrade(rig, moved)).must_accept == "oci:images.example.com/other"
    with pytest.raises(ForbiddenError):
        await upgrade(rig, moved, accept_tools="any", accept="oci:images.example.com/third")
    assert not rig.backend.processes

    assert (await upgrade(rig, moved, accept="oci:images.example.com/other")).is_switched
    assert rig.backend.processes[0].env["API_KEY"] == KEY


async def test_a_downgrade_must_be_named(rig):
    await install(rig, image("2.0.0"))
    for entry in (image("1.0.0"), image("2.0.0") | {"version": "winter"}, image("1.0.0") | {"version": "3.0.0"}):
        with pytest.raises(ConflictError, match="older than"):
            await upgrade(rig, entry)
    assert (await upgrade(rig, image("1.0.0"), version="1.0.0")).is_switched


async def test_the_registry_is_asked_only_about_what_came_from_it(rig):
    with mcp_registry(image()) as registry:
        await rig.reload(**registry.config)
        spec = await install(rig, NAME)
        await install(rig, image(), name="from-a-file")
        assert not (await preview_upgrade(rig)).is_due

        registry.add(image("2.0.0"))
        registry.deprecate(NAME, "1.0.0")
        versions = rig.services.newer_versions
        assert versions.known_for(spec.origin) is None
        (report,) = await versions.check()
        assert (report.server, report.latest, report.step, report.status) == ("notes", "2.0.0", "newer", "deprecated")
        assert versions.known_for(spec.origin) == "2.0.0"

        await upgrade(rig)
        registry.delete(NAME, "2.0.0")
        assert not (await preview_upgrade(rig)).is_due
        registry.is_down = True
        assert (await versions.check())[0].error


async def test_a_newer_version_is_remembered_through_a_restart_and_an_outage(rig, tmp_path):
    def start_anew():
        client = RegistryClient(lambda: rig.config, rig.services.secrets.value_of)
        return NewerVersions(client, rig.services.servers, tmp_path / "latest")

    (tmp_path / "latest").write_bytes(b'{"cut \xff')
    with mcp_registry(image()) as registry:
        await rig.reload(**registry.config)
        origin = (await install(rig, NAME)).origin
        registry.add(image("2.0.0"))
        await start_anew().check()

        registry.is_down = True
        assert (await start_anew().check())[0].error
        assert start_anew().known_for(origin) == "2.0.0"

        registry.is_down = False
        registry.delete(NAME, "2.0.0")
        await start_anew().check()
        assert start_anew().known_for(origin) is None


async def test_a_newer_version_is_found_though_the_registry_has_dropped_the_installed_one(rig):
    with mcp_registry(image()) as registry:
        await rig.reload(**registry.config)
        await install(rig, NAME)
    with mcp_registry(image("2.0.0")) as registry:
        await rig.reload(**registry.config)
        (report,) = await rig.services.newer_versions.check()
    assert (report.latest, report.status, report.error) == ("2.0.0", None, None)


async def test_a_deleted_version_is_remembered_until_the_server_leaves_it(rig, tmp_path):
    def start_anew():
        client = RegistryClient(lambda: rig.config, rig.services.secrets.value_of)
        return NewerVersions(client, rig.services.servers, tmp_path / "latest")

    with mcp_registry(image()) as registry:
        await rig.reload(**registry.config)
        origin = (await install(rig, NAME)).origin
        await start_anew().check()
        assert start_anew().warning_for(origin) is None

        registry.delete(NAME, "1.0.0")
        await start_anew().check()
        registry.is_down = True
        await start_anew().check()
    assert start_anew().warning_for(origin).code == "deleted"
    assert start_anew().warning_for(origin.model_copy(update={"version": "2.0.0"})) is None


async def test_a_version_with_a_tool_that_clients_refuse_is_not_taken_unless_that_is_disabled(rig, monkeypatch):
    await install(rig, image())
    monkeypatch.setattr(fake_server, "TOOLS", [{"name": "read", "inputSchema": {"$schema": "draft-07"}}])
    with pytest.raises(ProtocolError, match="tool 'read' is not valid") as refusal:
        await upgrade(rig, image("2.0.0"), accept_tools="any")
    assert [(fix.server, fix.value) for fix in refusal.value.fixes] == [("notes", "zod@<4")]
    assert version_of(rig) == "1.0.0"

    await edit(rig, disabled_tools=["read"])
    assert (await upgrade(rig, image("2.0.0"), accept_tools="any")).is_switched


@pytest.mark.parametrize(
    ("first", "second", "asked"),
    [("x", "y", []), ("x:1", "y", ["a", "b"]), ("x", "1:y", ["a", "b"]), ("::x", "y", ["a", "b"])],
)
async def test_answers_that_cannot_be_told_apart_are_asked_for_again(rig, first, second, asked):
    def entry(version, value):
        variables = {"a": {"default": "usual"}, "b": {}, "c": {}}
        return npm(version, env=[{"name": "PLACE", "value": value, "variables": variables}])

    answers = {"a": first, "b": second, "c": "z"}
    await install(rig, entry("1.0.0", "{a}:{b}/{c}"), answers=answers)
    reordered = entry("2.0.0", "{c}/{b}@{a}")
    assert sorted(wanted.key for wanted in (await preview_upgrade(rig, reordered)).missing) == asked
    shown = await preview_upgrade(rig, reordered, answers={key: answers[key] for key in asked})
    assert shown.spec.env == {"PLACE": f"z/{second}@{first}"}


async def test_what_was_known_of_the_old_versions_dependencies_is_not_said_of_the_new(rig):
    await install(rig, image("1.0.0"))
    await rig.services.upgrades.accepted.present("notes")  # The upgrade then need not start the old version.
    bindings = rig.services.bindings
    await bindings.put(Binding("notes", "the old request", "recipe", "image", None, 0, held_back_to="2024-12-04"))

    await upgrade(rig, image("2.0.0"))

    assert "held_back_to" not in server_json(rig.services, "notes", Caller())["status"]
