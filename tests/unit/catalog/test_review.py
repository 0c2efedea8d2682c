import pytest

from boxd.errors import NotFoundError

pytestmark = pytest.mark.anyio


async def test_an_unknown_server_cannot_be_reviewed_or_trusted(rig):
    with pytest.raises(NotFoundError):
        await rig.services.catalog.differences("missing")
    with pytest.raises(NotFoundError):
        await rig.services.catalog.trust("missing", None)
