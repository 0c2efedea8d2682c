import asyncio
import gc
import weakref
from functools import partial

import pytest

from boxd.api.streamable.merged import make_server
from boxd.api.streamable.merged_session import serve_merged_session
from boxd.api.streamable.sessions import HttpSession
from tests.unit.catalog.asking import everything_of

pytestmark = pytest.mark.anyio


async def test_an_ended_session_is_freed_without_a_garbage_collection(rig):
    catalog = rig.services.catalog
    selection = everything_of()
    serve = partial(serve_merged_session, make_server(catalog, rig.services.calls), catalog, selection)
    gc.disable()
    try:
        session = HttpSession(selection.caller, selection, idle_sec=10)
        transport = weakref.ref(session.transport)
        await session.run(serve)
        del session
        await asyncio.sleep(1)
        assert transport() is None
    finally:
        gc.enable()
