"""The routes for specs that are not saved yet: trying one, previewing an editor's entries, and copying a saved one."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Response
from pydantic import Field

from boxd.api.bodies import JsonBody, parse_body
from boxd.api.openapi import describe_body
from boxd.api.parameters import (
    ADMINS_ONLY,
    NameParam,
    ServicesParam,
)
from boxd.api.replies import STREAMS_EVENTS, Events, JsonLines, as_json
from boxd.catalog.trials import Trial
from boxd.editors.document import Editor
from boxd.editors.exported import outline
from boxd.editors.pasted import read_pasted
from boxd.errors import BoxdError
from boxd.model.base import AbsolutePath, Model, Text
from boxd.model.server import ServerSpec, parse_spec
from boxd.registry.previews import Previewer, preview_pasted
from boxd.registry.proposals import ProposalRequest, propose
from boxd.tasks import in_thread

router = APIRouter(prefix="/v1/drafts", tags=["servers"], dependencies=ADMINS_ONLY)


# These are coroutines because FastAPI would run plain functions in a thread.
async def _previewer(daemon: ServicesParam) -> Previewer:
    return Previewer(daemon.config(), daemon.choice.own_files, daemon.choice.backend.abilities)


_Previewer = Annotated[Previewer, Depends(_previewer)]


class ClientConfig(Model):
    """The text of an editor's config.

    `values` are for the variables and inputs that the text names. The daemon's own variables are never used.
    """

    text: Text
    client: Annotated[Editor, Field(strict=False)] | None = None
    workspace: AbsolutePath | None = None
    values: dict[str, Text] = Field(default_factory=dict)


@router.post("/test", responses=STREAMS_EVENTS, response_class=Response, openapi_extra=describe_body(ServerSpec))
async def test_spec(daemon: ServicesParam, spec: JsonBody, like: str | None = None) -> Response:
    """Start a spec without saving it. The last event has what `discover` gives, and the hosts that were `refused`."""
    progress = Events()
    trial = Trial(daemon.servers, daemon.connector, daemon.refusals)

    async def run_the_trial() -> None:
        # The values that the spec hides are those of the server `like`.
        await trial.run(parse_spec(spec, daemon.servers.saved_spec(like) if like else None), progress.add)

    async def events_with_findings() -> AsyncGenerator[dict[str, Any]]:
        async with contextlib.aclosing(progress.during(run_the_trial())) as events:
            async for event in events:
                is_last = event["event"] in ("done", "error")
                yield event | trial.found if is_last else event

    return JsonLines(events_with_findings())


@router.get("/from/{name}")
async def outline_server(daemon: ServicesParam, name: NameParam) -> dict[str, Any]:
    """Return a server's spec, to be saved elsewhere. Its keys are hidden, and each `${secret:NAME}` is shown."""
    return outline(name, daemon.servers.get(name))


@router.post("/read", openapi_extra=describe_body(ClientConfig))
async def read_client_config(daemon: ServicesParam, previewer: _Previewer, body: JsonBody) -> Response:
    """Read the text of an editor's config, and preview each of its servers as a `spec` to save or as an `error`."""
    config = parse_body(ClientConfig, body)
    saved_names = set(daemon.servers.saved())

    def read_and_preview() -> list[dict[str, Any]]:
        entries = read_pasted(config.text, config.client, config.workspace, config.values)
        return [vars(preview_pasted(previewer, entry, exists=entry.name in saved_names)) for entry in entries]

    return as_json({"servers": await in_thread(read_and_preview)})


@router.post("/preview", openapi_extra=describe_body(ProposalRequest))
async def preview_entry(previewer: _Previewer, body: JsonBody) -> Response:
    """Preview an entry that the client has read itself. The reply has a `proposal` of grants, or an `error`."""
    request = parse_body(ProposalRequest, body)
    try:
        proposal = await in_thread(propose, previewer, request)
    except BoxdError as error:
        # The caller only asked what would happen, so this is an answer and not a refusal.
        return as_json({"proposal": None, "error": error.as_json()})
    return as_json({"proposal": asdict(proposal), "error": None})
