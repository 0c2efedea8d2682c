import pytest
from prometheus_client.parser import text_string_to_metric_families

from boxd.store import Snapshot
from boxd.telemetry.metrics import Metrics
from boxd.tenants import Tenant

pytestmark = pytest.mark.anyio


def saving(servers, agents):
    saved = Snapshot(dict.fromkeys(servers), dict.fromkeys(agents), {}, {})
    return saved, Metrics("fake", lambda: saved)


def call(metrics, server, agent, outcome="ok", seconds=0.5):
    metrics.count_calls(server, agent, Tenant("agent", agent), outcome, [seconds])


async def samples(metrics, name):
    lines = [line for line in (await metrics.text({})).decode().splitlines() if line.startswith(name + "{")]
    families = text_string_to_metric_families("\n".join(lines))
    return {tuple(each.labels.values()): each.value for family in families for each in family.samples}


async def test_calls_are_counted_and_timed_by_server_agent_and_outcome():
    _, metrics = saving(['a "\\'], ["bot"])
    for seconds in (0.5, 2):
        call(metrics, 'a "\\', "bot", seconds=seconds)
    call(metrics, "made up", "bot", "not_found")

    assert await samples(metrics, "boxd_calls_total") == {
        ('a "\\', "bot", "ok"): 2,
        ("(unsaved)", "bot", "not_found"): 1,
    }
    assert (await samples(metrics, "boxd_call_seconds_total"))['a "\\', "bot", "ok"] == 2.5
    buckets = await samples(metrics, "boxd_call_duration_seconds_bucket")
    assert [buckets['a "\\', bound] for bound in ("0.25", "0.5", "2.5", "+Inf")] == [0, 1, 2, 2]


async def test_many_agents_make_a_bounded_number_of_series_in_which_a_late_hog_shows():
    agents = [f"agent{number}" for number in range(5000)]
    _, metrics = saving(["s"], [*agents, "hog"])
    for agent in agents:
        call(metrics, "s", agent)
    calls = await samples(metrics, "boxd_calls_total")
    assert (len(calls), sum(calls.values()), calls["(other)", "(other)", "ok"]) == (2001, 5000, 3000)

    for agent in agents[:1000]:
        call(metrics, "s", "hog")
        call(metrics, "s", agent)
    assert (await samples(metrics, "boxd_calls_total"))["s", "hog", "ok"] > 950
    by_tenant = await samples(metrics, "boxd_tenant_calls_total")
    assert (len(by_tenant), by_tenant["agent:hog",] > 950) == (501, True)


async def test_what_is_removed_frees_its_series():
    saved, metrics = saving(["kept", "gone"], ["stays", "leaves"])
    for server in saved.servers:
        metrics.starts.count(server)
        for agent in saved.agents:
            call(metrics, server, agent)
            metrics.count_refusal(Tenant("agent", agent), "capacity")
    assert len(await samples(metrics, "boxd_calls_total")) == 4

    del saved.servers["gone"], saved.agents["leaves"]
    text = await metrics.text({})
    assert [name in text for name in (b'"kept"', b'stays"', b'"gone"', b'leaves"')] == [True, True, False, False]
