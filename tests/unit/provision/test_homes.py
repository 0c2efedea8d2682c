import pytest

from boxd.policy.plan import Limits, SessionPlan
from boxd.provision import home_names
from boxd.provision.homes import KeptHomes
from tests.support.fake_storage import FakeVolumes

pytestmark = pytest.mark.anyio

SESSION = SessionPlan(None, network=False, limits=Limits(1, 64, 16), private=True)


async def test_a_server_that_starts_right_after_its_namesake_was_removed_gets_an_empty_home():
    volumes = FakeVolumes()
    homes = KeptHomes(volumes)
    async with homes.lend(home_names.for_saved("notes"), SESSION) as loan:
        volumes.by_id[loan.id].files["note"] = b"private"

    homes.set_aside_for_server("notes", saved=True)
    async with homes.lend(home_names.for_saved("notes"), SESSION) as loan:
        assert volumes.by_id[loan.id].files == {}
    assert (await homes.collect(None)).owners == ["notes"]


async def test_gc_removes_the_empty_home_of_an_unsaved_server_only_once_it_is_not_in_use():
    homes = KeptHomes(FakeVolumes())
    async with homes.lend(home_names.HomeName(home_names.label_id("db"), "db"), SESSION):
        assert (await homes.collect(None)).unsaved_kept == 1
    assert (await homes.collect(None)).owners == ["db, which was empty"]
