"""The routes for specs that are not saved yet: trying one, reading a client's config, and copying a saved one."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import Field

from boxd.api.context import ADMINS_ONLY, Body, Daemon, Name, parse_body, takes
from boxd.api.replies import STREAMS_EVENTS, Events, JsonLines, as_json
from boxd.catalog.trials import Trial
from boxd.editors.document import Editor
from boxd.editors.exported import outline
from boxd.editors.pasted import read_pasted
from boxd.model.base import AbsolutePath, Model, Text
from boxd.model.server import ServerSpec, parse_spec
from boxd.registry.previews import preview
from boxd.tasks import in_thread

router = APIRouter(prefix="/v1/drafts", tags=["servers"], dependencies=ADMINS_ONLY)


class ClientConfig(Model):
    """`values` are for the variables and inputs that the text names. The daemon's own are never used."""

    text: Text
    client: Annotated[Editor, Field(strict=False)] | None = None
    workspace: AbsolutePath | None = None
    values: dict[str, Text] = Field(default_factory=dict)


@router.post("/test", responses=STREAMS_EVENTS, response_class=Response, openapi_extra=takes(ServerSpec))
async def test_spec(daemon: Daemon, spec: Body, like: str | None = None) -> Response:
    """Start a spec without saving it. The last event has what `discover` gives, and the hosts that were `refused`."""
    progress = Events()
    trial = Trial(daemon.servers, daemon.connector, daemon.refusals)

    async def run_the_trial() -> None:
        # The values that the spec hides are those of the server `like`.
        await trial.run(parse_spec(spec, daemon.servers.saved_spec(like) if like else None), progress.add)

    async def events() -> AsyncGenerator[dict[str, Any]]:
        async with contextlib.aclosing(progress.during(run_the_trial())) as told:
            async for event in told:
                yield event | trial.found if event["event"] in ("done", "error") else event

    return JsonLines(events())


@router.get("/from/{name}")
async def outline_server(daemon: Daemon, name: Name) -> dict[str, Any]:
    """A server's spec, to be saved elsewhere. Its keys are hidden, and each `${secret:NAME}` is shown."""
    return outline(name, daemon.servers.get(name))


@router.post("/read", openapi_extra=takes(ClientConfig))
async def read_client_config(daemon: Daemon, body: Body) -> Response:
    """The servers of another client's config, each as a `spec` to save or as an `error`."""
    config = parse_body(ClientConfig, body)
    entries = await in_thread(lambda: list(read_pasted(config.text, config.client, config.workspace, config.values)))
    return as_json({"servers": [await preview(daemon.servers, each) for each in entries]})
