import asyncio
from ipaddress import IPv4Address

import pytest

from boxd import clock
from boxd.backends import Endpoint
from boxd.registry.agents import Caller
from boxd.telemetry.login_addresses import LOGIN_WAIT_SEC
from tests.support.harness import RefusedError

pytestmark = pytest.mark.anyio

URL = "https://login.example.com/a?response_type=code&client_id=app-123456&redirect_uri=http%3A%2F%2Flocalhost%3A3334"
SHARINGS = pytest.mark.parametrize("sharing", ["per_client", "shared"])


async def warnings_after(rig, *lines, caller=None):
    """Return the warnings that a client of the server `a` is told when that prints these lines."""
    events = []
    async with rig.services.connector.connect("a", caller or Caller(), events.append) as connection:
        await connection.wait_until_ready()
        for line in lines:
            rig.backend.running[-1].print(line)
        await asyncio.sleep(1)
    return [event.as_json() for event in events if event.as_json()["event"] == "warning"]


async def shown_address(rig, url):
    (warning,) = await warnings_after(rig, f"Visit {url}")
    return warning["fixes"][0]["address"]


async def test_an_address_is_shown_once_and_whole_though_it_is_long_and_has_values_of_env(rig):
    await rig.set_secret("id", "app-123456")
    env = {"OAUTH_CLIENT_ID": "${secret:id}", "ISSUER": "https://login.example.com", "USER": "ada@example.com"}
    await rig.save("a", env=env, box={"ports": [3334]})
    url = f"{URL}&login_hint=ada%40example.com&scope={'mail+' * 600}x"
    (warning,) = await warnings_after(rig, url, url)
    (fix,) = warning["fixes"]
    assert (warning["code"], fix["address"], fix["host"]) == ("login_address", url, "login.example.com")


async def test_an_address_is_shown_once_however_it_is_encoded(rig):
    await rig.save("a", box={"ports": [3334]})
    urls = [f"{URL}&scope={scope}" for scope in ("read+mail", "read%20mail", "read%2Bmail")]
    warnings = await warnings_after(rig, *urls)
    assert [warning["fixes"][0]["address"] for warning in warnings] == [urls[0], urls[2]]


@pytest.mark.parametrize(
    "place",
    [
        "&scope=named-key",
        "&scope=%6Eamed-key",
        "&login_hint=stored%26key",
        "&scope=stored&key",
        "&state=plain-value",
        "&plain-value",
        "&client_secret=from-a-file",
    ],
)
async def test_no_key_leaves_in_an_address(rig, place):
    await rig.set_secret("key", "stored&key")
    await rig.save("a", env={"API_TOKEN": "named-key", "A": "${secret:key}", "B": "plain-value"}, box={"ports": [3334]})
    name, equals, _ = place.rpartition("=")
    assert await shown_address(rig, URL + place) == f"{URL}{name or '&'}{equals}***"


@pytest.mark.parametrize("name", ["API_TOKEN", "OTHER"])
@pytest.mark.parametrize("printed", ["hunter-two!", "hunter-two|more", "hunter-two more", "hunter-two\x1b[1m-more"])
async def test_no_part_of_a_key_leaves_where_the_address_seems_to_end_inside_it(rig, name, printed):
    await rig.save("a", env={name: printed.replace("\x1b[1m", "")}, box={"ports": [3334]})
    assert await shown_address(rig, f"{URL}&state={printed}") == f"{URL}&state=***"


async def test_a_key_is_not_shown_as_a_client_id_or_as_a_host(rig):
    await rig.save("a", env={"API_TOKEN": "app-123456", "PASSWORD": "login.example"}, box={"ports": [3334]})
    (warning,) = await warnings_after(rig, URL)
    assert "app-123456" not in str(warning)
    assert "login.example" not in str(warning)


async def test_a_port_that_the_server_lacks_is_named_with_its_fix(rig):
    await rig.save("a")
    _, warning = await warnings_after(rig, URL)
    (fix,) = warning["fixes"]
    assert (warning["code"], fix["kind"], fix["port"], fix["server"]) == ("needs_port", "add_port", 3334, "a")


async def test_a_known_server_that_tries_its_own_port_is_not_told_to_reach_the_hosts(rig):
    await rig.save("a", command="workspace-mcp", box={"network": "deny"})
    await rig.open("a")
    for port in (8000, 8001):
        rig.backend.running[0].session.egress.note_closed_port(Endpoint(IPv4Address("127.0.0.1"), port))
    log = b"".join(await rig.services.logs.read("a", 100))
    assert b"--port 8000" in log
    assert b"localhost:8000" not in log
    assert b"--network localhost:8001" in log


async def test_a_start_that_fails_after_a_refusal_has_the_fix_right_after_that(rig):
    await rig.save("a", "--silent", box={"network": "deny"})
    opening = asyncio.create_task(rig.open("a"))
    await asyncio.sleep(1)
    process = rig.backend.running[0]
    process.session.egress.note_closed_port(Endpoint(IPv4Address("127.0.0.1"), 8001))
    process.print("TypeError: fetch failed")
    process.kill()

    with pytest.raises(RefusedError) as error:
        await opening
    assert error.value.hint == (
        "Refused localhost:8001, which is not among its hosts. "
        "To allow the refused host, run `boxd edit a --network localhost:8001`."
    )


async def test_a_caller_who_may_not_read_logs_is_not_told_the_address(rig):
    await rig.save("a")
    assert await warnings_after(rig, URL, caller=Caller(admin=False)) == []
    assert await warnings_after(rig, URL)


async def test_a_flood_of_addresses_is_no_flood_of_warnings(rig):
    await rig.save("a", box={"ports": [3334]})
    assert 0 < len(await warnings_after(rig, *(f"{URL}&state={number}" for number in range(1000)))) <= 40


@SHARINGS
async def test_a_start_waits_once_for_a_login_and_then_says_that_it_needs_one(rig, sharing):
    await rig.save("a", "--silent", sharing=sharing, box={"startup_timeout_sec": 30})
    began = clock.now()
    opening = asyncio.create_task(rig.open("a"))
    for state, pause in enumerate([10, 200]):
        await asyncio.sleep(pause)
        rig.backend.running[0].print(f"{URL}&state={state}")

    with pytest.raises(RefusedError) as error:
        await opening
    assert error.value.code == "login_required"
    assert clock.now() - began == pytest.approx(10 + LOGIN_WAIT_SEC, abs=0.1)
    assert "`boxd test a`" in error.value.hint
    assert "--port 3334" in error.value.hint
    assert "login.example.com" not in error.value.message + error.value.hint


@SHARINGS
@pytest.mark.parametrize(
    ("bound", "seconds"), [({"ceilings": {"startup_timeout_sec": 60}}, 60), ({"locked": ["startup_timeout_sec"]}, 30)]
)
async def test_a_login_takes_no_start_past_its_profiles_ceiling_or_lock(rig, sharing, bound, seconds):
    await rig.reload(profiles={"brief": {"defaults": {"startup_timeout_sec": 30}, **bound}})
    await rig.save("a", "--silent", sharing=sharing, box={"profile": "brief"})
    began = clock.now()
    opening = asyncio.create_task(rig.open("a"))
    await asyncio.sleep(10)
    rig.backend.running[0].print(URL)

    with pytest.raises(RefusedError) as error:
        await opening
    assert (error.value.code, clock.now() - began) == ("login_required", pytest.approx(seconds, abs=0.1))
    assert f"at most {seconds} s" in error.value.message


async def test_a_warm_process_gets_no_more_time_for_a_login_than_its_profile_allows_now(rig):
    profile = {"defaults": {"startup_timeout_sec": 30}}
    await rig.reload(profiles={"brief": profile})
    await rig.save("a", "--silent", warm=1, box={"profile": "brief"})
    await asyncio.sleep(1)
    await rig.reload(profiles={"brief": profile | {"ceilings": {"startup_timeout_sec": 60}}})
    await asyncio.sleep(5)
    (warm,) = rig.backend.running
    warm.print(URL)

    began = clock.now()
    with pytest.raises(RefusedError) as error:
        await rig.open("a")
    assert (error.value.code, clock.now() - began) == ("login_required", pytest.approx(60, abs=0.5))


async def test_an_admin_who_joins_a_shared_start_is_told_its_address(rig):
    await rig.save("a", "--silent", sharing="shared", box={"ports": [3334]})
    first = asyncio.create_task(rig.open("a"))
    await asyncio.sleep(1)
    rig.backend.running[0].print(URL)
    await asyncio.sleep(1)

    events = []
    async with rig.services.connector.connect("a", Caller(), events.append) as connection:
        await asyncio.gather(first, connection.wait_until_ready(), return_exceptions=True)
    assert [event.notice.fixes[0].address for event in events] == [URL]


async def test_an_address_in_a_reply_has_its_port_named_and_is_not_logged(rig):
    await rig.save("a", env={"IN_EACH_REPLY": URL})
    await (await rig.open("a")).call()
    log = b"".join(await rig.services.logs.read("a", 100))
    assert b"--port 3334" in log
    assert b"login.example.com" not in log
