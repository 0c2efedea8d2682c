"""What the routes of `boxd files` say of a file that the daemon's user may not read."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from boxd.api import files
from boxd.backends import VolumeId
from boxd.errors import ForbiddenError
from boxd.provision.home_files import FoundHome

pytestmark = pytest.mark.anyio


async def closed(volume, path):
    raise ForbiddenError("The daemon cannot read it.")
    yield


@pytest.mark.parametrize("route", [files.list_files, files.read_file])
async def test_a_closed_file_gets_a_command_that_can_be_pasted(route):
    services = Mock()
    services.choice.backend.storage.volumes = SimpleNamespace(walk=closed, read_file=closed)
    home = FoundHome(VolumeId("ann", "notes"), "/boxd/homes/1/home")
    with pytest.raises(ForbiddenError) as raised:
        await route(services, "notes", SimpleNamespace(agent="ann"), home, "~/a; b")
    assert "`boxd shell notes --agent ann -- cat '/boxd/homes/1/home/a; b' > FILE`" in raised.value.hint
