"""The routes for specs that are not saved yet: trying one, previewing an editor's entries, and copying a saved one."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import asdict
from typing import Annotated, Any, cast

from fastapi import Depends
from pydantic import Field

from boxd.api.bodies import JsonBody, parse_body
from boxd.api.openapi import Router, describe_body
from boxd.api.parameters import (
    ADMINS_ONLY,
    NameParam,
    ServicesParam,
)
from boxd.api.replies import EventQueue, JsonLines, JsonReply, MendedJsonReply
from boxd.api.schemas.diagnostics import error_json
from boxd.api.schemas.drafts import (
    DependenciesReply,
    OutlineReply,
    PastedConfigReply,
    PastedEntryJson,
    ProposalJson,
    ProposalReply,
    TrialEventJson,
)
from boxd.catalog.trials import Trial
from boxd.editors.document import Editor
from boxd.editors.exported import outline
from boxd.editors.pasted import read_pasted
from boxd.errors import BoxdError
from boxd.model.base import AbsolutePath, Model, Text
from boxd.model.server import ServerSpec, parse_spec
from boxd.policy.plan import Plan
from boxd.registry.previews import Previewer, preview_pasted
from boxd.registry.proposals import ProposalRequest, propose
from boxd.tasks import in_thread

router = Router(prefix="/v1/drafts", tags=["servers"], dependencies=ADMINS_ONLY)


# This is a coroutine because FastAPI would run a plain function in a thread.
async def _get_previewer(services: ServicesParam) -> Previewer:
    return services.servers.previewer()


_PreviewerParam = Annotated[Previewer, Depends(_get_previewer)]


class ClientConfig(Model):
    """The text of an editor's config.

    `values` are for the variables and inputs that the text names. The services's own variables are never used.
    """

    text: Text
    client: Annotated[Editor, Field(strict=False)] | None = None
    workspace: AbsolutePath | None = None
    values: dict[str, Text] = Field(default_factory=dict)


class LookupRequest(Model):
    """The spec of a published server. Without `timeout_sec`, the lookup may take as long as a start."""

    spec: dict[str, Any]
    timeout_sec: Annotated[float, Field(gt=0, le=3600)] | None = None


@router.post("/test", openapi_extra=describe_body(ServerSpec))
async def test_spec(services: ServicesParam, spec: JsonBody, like: str | None = None) -> JsonLines[TrialEventJson]:
    """Start a spec without saving it. The last event has what `discover` gives, and the hosts that were `refused`."""
    progress = EventQueue()
    trial = Trial(services.servers, services.connector, services.refusals)

    async def run_the_trial() -> None:
        # The values that the spec hides, and its login, are those of the server `like`.
        saved = services.servers.saved_spec(like) if like else None
        await trial.run(parse_spec(spec, saved), progress.add, draft_of=like if saved else None)

    async def events_with_findings() -> AsyncGenerator[TrialEventJson]:
        async with contextlib.aclosing(progress.during(run_the_trial())) as events:
            async for event in events:
                is_last = event["event"] in ("done", "error")
                findings = trial.found if is_last else {}
                yield cast(TrialEventJson, {**event, **findings})

    return JsonLines(events_with_findings())


@router.get("/from/{name}")
async def outline_server(services: ServicesParam, name: NameParam) -> JsonReply[OutlineReply]:
    """Return a server's spec, to be saved elsewhere. Its keys are hidden, and each `${secret:NAME}` is shown."""
    spec = services.servers.get(name)
    return JsonReply(cast(OutlineReply, outline(name, spec)))


@router.post("/read", openapi_extra=describe_body(ClientConfig))
async def read_client_config(
    services: ServicesParam, previewer: _PreviewerParam, body: JsonBody
) -> MendedJsonReply[PastedConfigReply]:
    """Read the text of an editor's config, and preview each of its servers as a `spec` to save or as an `error`."""
    config = parse_body(ClientConfig, body)
    saved_names = set(services.servers.saved())

    def read_and_preview() -> list[PastedEntryJson]:
        entries = read_pasted(config.text, config.client, config.workspace, config.values)
        previews = [preview_pasted(previewer, entry, exists=entry.name in saved_names) for entry in entries]
        return [cast(PastedEntryJson, vars(preview)) for preview in previews]

    return MendedJsonReply({"servers": await in_thread(read_and_preview)})


@router.post("/preview", openapi_extra=describe_body(ProposalRequest))
async def preview_entry(previewer: _PreviewerParam, body: JsonBody) -> MendedJsonReply[ProposalReply]:
    """Preview an entry that the client has read itself. The reply has a `proposal` of grants, or an `error`."""
    request = parse_body(ProposalRequest, body)
    try:
        proposal = await in_thread(propose, previewer, request)
    except BoxdError as error:
        # The caller only asked what would happen, so this is an answer and not a refusal.
        return MendedJsonReply({"proposal": None, "error": error_json(error)})
    return MendedJsonReply({"proposal": cast(ProposalJson, asdict(proposal)), "error": None})


@router.post("/dependencies", openapi_extra=describe_body(LookupRequest))
async def look_up_dependencies(services: ServicesParam, body: JsonBody) -> JsonReply[DependenciesReply]:
    """Ask the package index what a published server depends on, in an install's sandbox and with its settings."""
    request = parse_body(LookupRequest, body)
    services.supervisor.require_open()
    spec = parse_spec(request.spec)
    # None of these has a say in the dependencies, and the mounts may not have been granted yet.
    unneeded = dict.fromkeys(("mounts", "packages", "browser", "build", "setup"))
    spec = spec.model_copy(update={"box": spec.box.model_copy(update=unneeded)})

    plan = await services.servers.plan("lookup", spec, advise=False)
    names = await services.lookup.find(plan, request.timeout_sec) if isinstance(plan, Plan) else set()
    return JsonReply({"dependencies": sorted(names)})
