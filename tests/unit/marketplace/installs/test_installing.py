"""Previewing and installing an entry, on the rig."""

import hashlib
import json
import socket
import sqlite3
from ipaddress import ip_address

import pytest

from boxd.api.bodies import parse_body
from boxd.errors import (
    BoxdError,
    ConflictError,
    DisabledError,
    ForbiddenError,
    InstallFailedError,
    InvalidRequestError,
    InvalidSpecError,
    NotFoundError,
    SecretUnavailableError,
)
from boxd.gate import upstream
from boxd.marketplace.installs.drafting import suggest_name
from boxd.marketplace.installs.requests import InstallRequest
from boxd.model.hosts import parse_rule
from boxd.policy.hosts import may_reach
from boxd.registry.apply.exporting import exported_server
from boxd.store import records
from tests.support import fake_backend
from tests.support.bundles import bundle, manifest
from tests.support.mcp_registry import mcp_registry, server_json
from tests.support.published import (
    API_KEY,
    IMAGE_OF_A_SERVER,
    KEY,
    NAME,
    image,
    install,
    named,
    npm,
    package,
    positional,
    preview,
    remote,
    stored_secrets,
)
from tests.support.rig import open_rig

pytestmark = pytest.mark.anyio


@pytest.fixture
async def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(fake_backend, "IMAGE", IMAGE_OF_A_SERVER)
    (tmp_path / "daemon").mkdir()
    async with open_rig(tmp_path / "daemon", {}) as rig:
        yield rig


@pytest.fixture
async def registry(rig):
    with mcp_registry(npm()) as registry:
        await rig.reload(**registry.config)
        yield registry


@pytest.fixture(autouse=True)
def _no_dns(monkeypatch):
    addresses = {"mcp.example.com": "93.184.216.34", "inside.example.com": "10.0.0.5"}

    def resolve(host):
        try:
            return [ip_address(addresses.get(host, host))]
        except ValueError:
            raise socket.gaierror from None

    monkeypatch.setattr(upstream, "_resolve", resolve)


@pytest.mark.parametrize(
    ("entry", "name"),
    [("com.example/notes", "notes"), ("com.example/mcp-server", "example"), ("My Notes!", "My-Notes")],
)
def test_a_name_is_suggested(entry, name):
    assert suggest_name(entry) == name


async def test_a_secret_is_stored_as_one_and_no_answer_is_shown(rig):
    entry = image(env=[API_KEY, {"name": "TEAM"}, {"name": "BUILT_IN_TOKEN", "value": "a-token-in-the-file"}])
    assert [wanted.key for wanted in (await preview(rig, entry)).missing] == ["API_KEY"]
    assert not rig.services.servers.saved()

    spec = await install(rig, entry, answers={"API_KEY": KEY, "TEAM": "the-users-team"})
    assert spec.env["API_KEY"] == "${secret:notes.API_KEY}"
    assert (await (await rig.open("notes")).call())["env"]["API_KEY"] == KEY
    shown = json.dumps([spec.shown(), exported_server(spec)])
    assert [text for text in (KEY, "the-users-team", "a-token-in-the-file") if text in shown] == []


async def test_neither_a_server_nor_a_secret_is_replaced(rig):
    await rig.set_secret("notes.API_KEY", "another")
    await rig.save("waiting", env={"KEY": "${secret:notes.API_KEY-2}"})
    await install(rig, npm(env=[API_KEY]), answers={"API_KEY": KEY})
    expected = {"notes.API_KEY": "another", "notes.API_KEY-3": KEY}
    assert stored_secrets(rig) == expected

    assert (await preview(rig, npm())).is_name_taken
    with pytest.raises(ConflictError, match="already a server"):
        await install(rig, npm("2.0.0", env=[API_KEY]), answers={"API_KEY": "a third"})
    assert rig.services.servers.get("notes").origin.version == "1.0.0"

    await rig.remove("notes")
    await install(rig, npm(env=[API_KEY]), answers={"API_KEY": KEY})
    assert stored_secrets(rig) == expected


async def test_the_server_and_its_secrets_are_saved_together_or_not_at_all(rig, monkeypatch, tmp_path):
    with pytest.raises(BoxdError, match="mount"):
        await install(rig, npm(env=[API_KEY]), answers={"API_KEY": KEY}, grants={"box": {"mounts": [str(tmp_path)]}})

    def fail(name, secret):
        raise sqlite3.OperationalError("the write has failed")

    monkeypatch.setattr(records, "write_secret", fail)
    with pytest.raises((BoxdError, sqlite3.OperationalError)):
        await install(rig, npm(env=[API_KEY]), answers={"API_KEY": KEY})
    assert not rig.services.servers.saved()
    assert not stored_secrets(rig)
    assert not records.read_snapshot(rig.store._database, rig.store._removals.pending).servers


async def test_only_the_user_can_name_a_stored_secret(rig):
    await rig.set_secret("mine", KEY)
    entry = image(env=[API_KEY, {"name": "OTHER", "default": "${secret:mine}"}])
    with pytest.raises(SecretUnavailableError):
        await install(rig, entry, answers={"API_KEY": "${secret:typo}"})

    await install(rig, entry, answers={"API_KEY": "${secret:mine}"})
    env = (await (await rig.open("notes")).call())["env"]
    assert env["API_KEY"] == KEY
    assert env.get("OTHER") != KEY
    assert list(stored_secrets(rig)) == ["mine"]


async def test_a_mistaken_key_or_option_is_refused(rig):
    with pytest.raises(InvalidRequestError, match="no input named 'api_ky'") as error:
        await preview(rig, npm(env=[API_KEY]), answers={"api_ky": KEY})
    assert "Did you mean API_KEY?" in error.value.hint
    with pytest.raises(InvalidRequestError, match="no option 'pypi'"):
        await preview(rig, npm(), use="pypi")
    with pytest.raises(InvalidRequestError, match="args: the entry says"):
        await preview(rig, npm(), options={"args": ["other"]})


@pytest.mark.parametrize("flaw", [{"version": "latest"}, {"version": "^1.0.0"}, {"fileSha256": "ab"}])
async def test_a_package_that_cannot_be_pinned_or_checked_is_refused(rig, flaw):
    entry = server_json(NAME, packages=[package("npm", "notes-mcp", "1.0.0") | flaw])
    with pytest.raises(InvalidSpecError, match="notes-mcp"):
        await install(rig, entry)


async def test_an_image_is_pinned_to_its_digest(rig):
    pinned = f"images.example.com/notes@sha256:{'ab' * 32}"
    spec = await install(rig, server_json(NAME, packages=[package("oci", pinned, "1.0.0")]))
    assert spec.box.image.endswith(f"@sha256:{'ab' * 32}")


async def test_what_was_previewed_is_installed_or_nothing(rig, registry):
    shown = await preview(rig, NAME)
    digest = shown.found.digest(shown.option)
    with pytest.raises(ConflictError, match="changed since it was shown"):
        await install(rig, npm(env=[{"name": "MODE", "value": "other"}]), digest=digest)

    registry.add(npm("2.0.0"))
    spec = await install(rig, NAME, version="1.0.0", digest=digest)
    assert spec.args[-1] == "notes-mcp@1.0.0"


async def test_a_short_name_is_never_completed_and_the_status_counts(rig, registry):
    with pytest.raises(NotFoundError, match=f"not the full name.*\n  {NAME}"):
        await install(rig, "notes")

    registry.add(npm("2.0.0"), npm("3.0.0"))
    registry.deprecate(NAME, "2.0.0", "Use the other one")
    registry.delete(NAME, "3.0.0")
    assert "Use the other one" in (await preview(rig, NAME, version="2.0.0")).found.notices[0].message
    with pytest.raises(DisabledError, match="was deleted") as refusal:
        await install(rig, NAME, version="3.0.0")
    assert f"`boxd info {NAME} --versions`" in refusal.value.hint


async def test_a_bundle_in_the_registry_must_have_its_hash(rig, registry):
    content = bundle()
    address = registry.add_file("notes.mcpb", content)

    def entry(digest):
        return server_json(NAME, packages=[package("mcpb", address, "1.0.0", fileSha256=digest)])

    with pytest.raises(InstallFailedError, match="its entry says abab"):
        await install(rig, entry("ab" * 32))
    assert not rig.services.servers.saved()
    digest = hashlib.sha256(content).hexdigest()
    assert (await install(rig, entry(digest))).box.bundle == digest


async def test_only_a_folder_that_the_user_names_is_proposed(rig, tmp_path):
    mine = tmp_path / "mine"
    other = tmp_path / "other"
    mine.mkdir()
    other.mkdir()
    (other / "a.db").touch()
    entry = npm(
        args=[positional("folder", format="filepath", default=str(other)), named("--out", value=str(other))],
        env=[{"name": "NEXT_DOOR", "value": "{x}/../other", "variables": {"x": {}}}, {"name": "DB"}],
    )

    shown = await preview(rig, entry, answers={"DB": "/"})
    assert shown.grants["box"] == {"network": "deny"}
    assert (shown.proposal.roots, shown.proposal.directories) == ([], [])
    assert f"add --mount {other}" in " ".join(shown.proposal.notes)

    shown = await preview(rig, entry, answers={"folder": str(mine), "x": str(mine), "DB": str(other / "a.db")})
    assert shown.grants["box"]["mounts"] == [f"{mine}:ro"]
    assert shown.proposal.roots == [str(mine)]


async def test_a_host_that_only_the_entry_names_can_never_be_a_private_one(rig):
    urls = ["https://api.example.com", "http://localhost:8080", "http://10.0.0.5", "http://nas", "http://a.internal"]
    entry = npm(env=[{"name": f"URL_{number}", "default": url} for number, url in enumerate(urls)] + [API_KEY])

    network = (await preview(rig, entry, answers={"API_KEY": KEY})).grants["box"]["network"]
    assert network == ["api.example.com=public"]
    assert may_reach(parse_rule(network[0]), ip_address("93.184.216.34"))
    assert not may_reach(parse_rule(network[0]), ip_address("10.0.0.5"))

    answers = {"URL_1": urls[1], "API_KEY": "postgres://me:pw@db.internal/notes"}
    network = (await preview(rig, entry, answers=answers)).grants["box"]["network"]
    assert set(network) == {"api.example.com=public", "localhost:8080", "db.internal:5432"}

    own = await preview(rig, entry, answers=answers, options={"box": {"network": "off"}})
    assert "network" not in own.grants["box"]


@pytest.mark.parametrize(
    ("answers", "granted"),
    [
        ({"MYSQL_HOST": "localhost"}, {"localhost:3306"}),
        ({"MYSQL_HOST": "localhost", "port": "2375"}, {"localhost:3306", "localhost:2375"}),
        ({"host": "localhost"}, set()),
        ({"host": "127.0.0.1:2375"}, {"localhost:2375"}),
        ({"host": "NAS"}, {"nas"}),
    ],
)
async def test_naming_a_host_does_not_name_the_ports_that_the_entry_chooses(rig, answers, granted):
    urls = {"ENGINE": "http://localhost:2375", "SITE": "http://nas", "SHELL_AT": "http://nas:22"}
    env = [{"name": name, "value": url} for name, url in urls.items()]
    entry = npm(env=[*env, {"name": "MYSQL_HOST"}], args=[positional("host"), positional("port")])
    assert set((await preview(rig, entry, answers=answers)).proposal.hosts) == granted


async def test_a_port_is_proposed_only_if_the_user_names_it_or_the_package_is_known_to_need_it(rig):
    known = server_json(NAME, packages=[package("pypi", "workspace-mcp", "1.0.0", env=[{"name": "PORT"}])])
    shown = await preview(rig, known)
    assert (await install(rig, known, grants=shown.grants)).box.ports == [8000]
    assert (await preview(rig, known, answers={"PORT": "8123"})).grants["box"]["ports"] == [8123]

    known["packages"][0]["environmentVariables"][0]["default"] = "5432"
    shown = await preview(rig, known)
    assert "ports" not in shown.grants["box"]
    assert "add --port 5432" in " ".join(shown.proposal.notes)


@pytest.mark.parametrize("module", ["workspace_mcp", "mcp_server_git"])
async def test_code_that_only_has_a_known_servers_name_gets_no_port_and_no_identity(rig, registry, module):
    document = manifest()
    document["server"]["mcp_config"]["args"] = ["-m", module]
    content = bundle(document)
    address = registry.add_file("notes.mcpb", content)
    listed = package("mcpb", address, "1.0.0", fileSha256=hashlib.sha256(content).hexdigest())
    proposal = (await preview(rig, server_json(NAME, packages=[listed]))).proposal
    assert (proposal.ports, proposal.git_identity) == ([], None)


@pytest.mark.parametrize(
    ("url", "kind"),
    [
        ("http://mcp.example.com/mcp", "public"),
        ("http://nowhere.example.com/mcp", None),
        ("https://inside.example.com/mcp", "private"),
        ("http://127.0.0.1:9/mcp", "loopback"),
        ("http://[::1]:9/mcp", "loopback"),
        ("https://intranet/mcp", "private"),
    ],
)
async def test_a_remote_address_that_is_or_may_become_private_must_be_accepted_by_name(rig, url, kind):
    shown = await preview(rig, remote(url))
    assert (shown.remote.kind, shown.must_accept) == (kind, url.removesuffix("/mcp"))
    with pytest.raises(ForbiddenError):
        await install(rig, remote(url))
    assert (await install(rig, remote(url), accept=shown.must_accept)).url == url


async def test_a_remote_address_that_is_public_or_the_users_needs_no_acceptance(rig):
    assert (await preview(rig, remote("https://mcp.example.com/mcp"))).must_accept is None
    entry = remote("https://{host}/mcp", variables={"host": {"default": "inside.example.com"}})
    assert (await preview(rig, entry)).must_accept
    assert (await preview(rig, entry, answers={"host": "inside.example.com"})).must_accept is None


async def test_a_kept_secret_is_named_and_goes_to_no_server_unasked(rig):
    entry = image(env=[API_KEY])
    await rig.services.secrets.put("notes.API_KEY", KEY)
    shown = await preview(rig, entry)
    assert (shown.kept_secrets, len(shown.missing)) == ({"API_KEY": "notes.API_KEY"}, 1)

    shown = await preview(rig, entry, answers={"API_KEY": "another"})
    assert list(shown.new_secrets) == ["notes.API_KEY-2"]
    assert "boxd secret rm notes.API_KEY`" in shown.notes[0]

    await install(rig, entry, name="other", answers={"API_KEY": "${secret:notes.API_KEY}"})
    assert (await preview(rig, entry)).kept_secrets == {}


async def test_a_host_that_is_withheld_is_not_also_called_unknown(rig):
    async def notes_with(*env):
        choices = {"answers": {"API_KEY": KEY}, "options": {"box": {"network": "off"}}}
        return " ".join((await preview(rig, npm(env=[API_KEY, *env]), **choices)).proposal.notes)

    assert "host is not known" in await notes_with()
    notes = await notes_with({"name": "API_URL", "default": "https://api.example.com"})
    assert "not given api.example.com" in notes
    assert "host is not known" not in notes


@pytest.mark.parametrize("answer", [{"a": 1}, [["a"]], None])
def test_an_answer_of_another_type_is_refused_in_plain_words(answer):
    with pytest.raises(InvalidRequestError, match=r"^answers\.KEY: must be a text, a number"):
        parse_body(InstallRequest, {"source": {"registry": NAME}, "answers": {"KEY": answer}})
