import asyncio
import time

from prometheus_client import CollectorRegistry

from boxd.api.loop_watch import watch_the_loop
from boxd.telemetry.loop_holds import LoopHolds
from tests.support.virtual_time import VirtualTimeLoop


def test_a_hold_late_in_a_request_is_seen_and_an_idle_daemon_is_left_alone():
    registry = CollectorRegistry()

    async def app(scope, receive, send):
        await asyncio.sleep(5)
        time.sleep(0.06)

    async def main():
        await watch_the_loop(app, LoopHolds(registry))({"type": "http", "method": "GET", "path": "/"}, None, None)
        await asyncio.sleep(30)
        ticks = registry.get_sample_value("boxd_loop_hold_seconds_count")
        await asyncio.sleep(3600)
        assert registry.get_sample_value("boxd_loop_hold_seconds_count") == ticks
        assert registry.get_sample_value("boxd_loop_hold_seconds_bucket", {"le": "0.05"}) < ticks
        assert registry.get_sample_value("boxd_loop_hold_max_seconds") >= 0.06

    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        runner.run(main())
