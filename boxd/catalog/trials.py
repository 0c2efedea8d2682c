"""Starts a spec that is not saved, and lists what it offers."""

from typing import Any

from boxd.catalog.catalog import Catalog
from boxd.diagnostics import ProgressEvent, Step
from boxd.model.server import parse_spec
from boxd.provision.journal import Listener
from boxd.registry.agents import Caller


async def try_spec(catalog: Catalog, data: object, like: str | None, listener: Listener, found: dict[str, Any]) -> None:
    """Fills `found`, with the refused hosts even if this fails. Hidden values are those of the server `like`."""
    runtime = catalog.runtime
    spec = parse_spec(data, runtime.servers.saved_spec(like) if like else None)
    name, _ = await runtime.add_unsaved(spec.model_copy(update={"warm": 0, "enabled": True}).stored(), None)
    with runtime.using(name), catalog.hubs.seat(name, Caller(), lists_only=True) as seat:
        seat.listener = listener
        try:
            await seat.hub.ready(seat)
            listener(ProgressEvent("run", Step.ANSWERED, "The server has answered"))
            found |= await catalog.discover(name, Caller())
        finally:
            found["refused"] = runtime.refusals.shown(name)
