"""Each way of being a client, and where a client's secret goes."""

import json
import socket

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from boxd.catalog.trials import Trial
from boxd.editors.exported import Saved, as_spec, outline, with_stored_keys
from boxd.errors import ConflictError, InvalidRequestError, InvalidSpecError, LoginFailedError, RemoteFailedError
from boxd.model.server import parse_spec
from boxd.registry.edit_kinds import EditKind, kind_of_edit
from boxd.telemetry.progress import ignore_event
from tests.support.protected.issuer import AuthorizationServer
from tests.support.protected.web import Answer
from tests.unit.logins.conftest import REDIRECT_URI, call, log_in, save, state

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(60)]

URL = "https://mcp.example.com/mcp"
ROBOT = {"client_id": "robot", "client_secret": "hunter22", "grant": "client_credentials"}


def change_metadata(issuer, **changes):
    def intercept(request):
        return Answer(200, issuer.answer(request).body | changes) if "oauth-auth" in request.path else None

    issuer.intercept = intercept


async def test_a_registered_client_is_asked_for_and_then_used(rig, far):
    far.issuer.allows_registration = False
    with pytest.raises(InvalidSpecError, match=r"oauth\.client_id"):
        await log_in(rig)

    back = "http://localhost:1/back"
    far.issuer.add_client("mine", "hunter22", [back])
    await rig.set_secret("far", "hunter22")
    await save(rig, far.url, oauth={"client_id": "mine", "client_secret": "${secret:far}", "redirect_uri": back})
    await log_in(rig, redirect_uri=None)
    far.issuer.expire_access_tokens()
    assert (await call(rig))["client"] == "mine"
    assert "hunter22" not in rig.store.logins.get(*rig.store.logins.keys_of("far", None)).tokens


async def test_a_metadata_document_is_the_client_where_the_issuer_takes_one(rig, far):
    document = "https://example.com/client.json"
    far.issuer.add_client(document, redirect_uris=[REDIRECT_URI.format(issuer_hash="cimd")])
    change_metadata(far.issuer, client_id_metadata_document_supported=True)
    await save(rig, far.url, oauth={"client_metadata_url": document})
    await log_in(rig)
    assert (await call(rig))["client"] == document


async def test_a_fixed_redirect_uri_needs_an_issuer_that_names_itself(rig, far):
    start = rig.services.logins.start
    assert await start("far", None, "https://example.com/back")
    change_metadata(far.issuer, authorization_response_iss_parameter_supported=False)
    with pytest.raises(InvalidRequestError, match="does not name itself"):
        await start("far", None, "https://example.com/back")
    assert await start("far", None, "https://example.com/{issuer_hash}")


@pytest.mark.parametrize("address", ["javascript:alert(1)", "file:///etc/passwd", "http://example.com/authorize"])
async def test_a_person_is_sent_only_to_a_safe_address(rig, far, address):
    change_metadata(far.issuer, authorization_endpoint=address)
    with pytest.raises(RemoteFailedError, match="cannot sign in"):
        await rig.services.logins.start("far", None, REDIRECT_URI)


async def test_an_agents_login_address_shows_no_key_of_the_url(rig, far):
    await rig.set_secret("far", "hunter22")
    await save(rig, far.url + "?k=${secret:far}")
    assert "hunter22" not in (await rig.services.logins.start("far", "ann", REDIRECT_URI)).url

    far.url += "?k=hunter22"
    with pytest.raises(ConflictError, match="has a key"):
        await rig.services.logins.start("far", "ann", REDIRECT_URI)


async def test_client_credentials_need_no_person_and_the_secret_stays_with_its_issuer(rig, far):
    far.issuer.add_client("robot", "hunter22")
    await save(rig, far.url, oauth=ROBOT | {"client_secret": "wrong"})
    with pytest.raises(RemoteFailedError, match="invalid_client"):
        await call(rig)
    await save(rig, far.url, oauth=ROBOT)
    assert [(await call(rig, agent=agent))["user"] for agent in (None, "ann")] == ["robot"] * 2
    assert (state(rig), far.issuer.grants) == ("client_credentials", ["client_credentials"])
    with pytest.raises(RemoteFailedError, match="more scopes"):
        await call(rig, "write")

    with AuthorizationServer() as other:
        other.add_client("robot", "hunter22")
        other.resources.add(far.url)
        far.issuer = other
        trial = Trial(rig.services.servers, rig.services.connector, rig.services.refusals)
        for use in (call(rig), trial.run(rig.services.servers.get("far"), ignore_event, "far")):
            with pytest.raises(RemoteFailedError, match="is bound to"):
                await use
        assert [request.path for request in other.seen if request.method == "POST"] == []
        await save(rig, far.url, oauth=ROBOT | {"issuer": other.origin})
        assert await call(rig)


async def test_a_private_key_signs_an_assertion_for_the_issuer(rig, far):
    def check_the_assertion(request):
        if request.path == "/token":
            assertion = request.form["client_assertion"]
            claims = jwt.decode(assertion, key.public_key(), ["ES256"], audience=far.issuer.origin, issuer="robot")
            request.body += f"&client_secret=hunter22&client_id={claims['sub']}"

    key = ec.generate_private_key(ec.SECP256R1())
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    far.issuer.add_client("robot", "hunter22")
    far.issuer.intercept = check_the_assertion
    await save(rig, far.url, oauth=ROBOT | {"client_secret": None, "private_key": "no key"})
    with pytest.raises(InvalidSpecError, match="in PEM form"):
        await call(rig)
    await save(rig, far.url, oauth=ROBOT | {"client_secret": None, "private_key": pem.decode()})
    assert (await call(rig))["user"] == "robot"


@pytest.mark.parametrize(
    ("oauth", "said"),
    [
        ({"client_secret": "hunter22"}, "needs its client_id"),
        ({"client_id": "a", "grant": "client_credentials"}, "needs a client_id, and"),
        ({"client_id": "a", "client_secret": "${secret:hunter22"}, "write a secret as"),
        ({"client_id": "a", "client_secret": "<hidden>"}, "there is none"),
        ({"scopes": ["a b"]}, "one word"),
        ({"issuer": "http://example.com"}, "must start with https"),
        ({"client_metadata_url": "https://example.com/%2e%2e/a"}, r"no '\.\.'"),
        ({"redirect_uri": "https://me:hunter22@example.com/"}, "no login"),
    ],
)
def test_a_mistake_is_named_without_its_value(oauth, said):
    with pytest.raises(InvalidSpecError, match=said) as error:
        parse_spec({"url": URL, "oauth": oauth})
    assert "hunter22" not in error.value.message


async def test_a_clients_secret_is_a_key_like_any_other(rig):
    spec = parse_spec({"url": URL, "oauth": ROBOT})
    saved = Saved(outline("a", spec), spec.shown())
    exported = as_spec(saved.outline)
    assert (
        parse_spec(spec.shown(), spec) == parse_spec(with_stored_keys(exported, saved, {}, is_spec=True), spec) == spec
    )
    assert parse_spec({"url": URL, "oauth": {}}) == parse_spec({"url": URL})
    rotated = parse_spec({"url": URL, "oauth": ROBOT | {"client_secret": "hunter23"}})
    assert kind_of_edit(spec, rotated) is EditKind.NARROWS

    applier = rig.services.applier
    result = await applier.apply(json.dumps({"servers": {"a": spec.stored()}}).encode())
    listed = await applier.export([])
    assert not (await applier.apply(listed)).changes
    assert "hunter22" not in repr([saved, exported, result.changes, listed, spec])
    await rig.remove("a")
    with pytest.raises(InvalidSpecError, match=r"oauth\.client_secret: this key is missing"):
        await applier.apply(listed)


async def test_a_wrong_secret_is_not_mended_by_another_login(rig, far):
    far.issuer.add_client("mine", "hunter22", ["http://localhost:1/back"])
    await save(rig, far.url, oauth={"client_id": "mine", "client_secret": "hunter23"})
    with pytest.raises(LoginFailedError, match="invalid_client") as failure:
        await log_in(rig, redirect_uri="http://localhost:1/back")
    assert failure.value.hint.startswith("Check oauth.client_id, and its client_secret")


async def test_a_login_works_at_once_after_the_provider_has_forgotten_its_clients(rig, far):
    await log_in(rig)
    far.issuer.clients.clear()
    assert (await log_in(rig)).state == "signed_in"


async def test_a_login_is_still_refreshed_as_its_own_client_after_another_was_abandoned(rig, far):
    await log_in(rig)
    client = (await call(rig))["client"]
    await rig.services.logins.start("far", None, REDIRECT_URI)
    assert len(far.issuer.clients) == 2

    far.issuer.expire_access_tokens()
    assert (await call(rig))["client"] == client
    assert far.issuer.grants == ["authorization_code", "refresh_token"]

    await log_in(rig)
    assert (await call(rig))["client"] != client
    assert len(rig.store.logins.keys_of("far", None)) == 1


@pytest.mark.parametrize(
    ("query", "resource", "named"),
    [
        ("", "http://localhost:1/mcp", ", 'http://localhost:1/mcp'."),
        ("", "http://localhost:1/\u202e", ", 'http://localhost:1/%E2%80%AE'."),
        ("", "http://localhost:1/\x1b[2J", "."),
        ("?api_key=hunter22", "http://localhost:1/hunter22", ", 'http://localhost:1'."),
    ],
)
async def test_the_address_in_the_metadata_is_named_as_safe_text(rig, far, query, resource, named):
    await save(rig, far.url + query)
    far.url = resource
    with pytest.raises(RemoteFailedError) as failure:
        await log_in(rig)
    assert failure.value.message.endswith(f"that of another address{named}")


async def test_a_login_says_why_it_cannot_connect(rig):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        await save(rig, f"http://127.0.0.1:{deaf.getsockname()[1]}/mcp")
        with pytest.raises(RemoteFailedError, match="connection attempts failed"):
            await log_in(rig)
