"""The routes about all that is saved at once: applying a list, exporting it, its damage, and a restore."""

import json
from typing import Annotated

from fastapi import Query, Request
from pydantic_core import to_json

from boxd.api.bodies import MessageBody
from boxd.api.openapi import Router, describe_body
from boxd.api.parameters import ADMINS_ONLY, ControlsParam, ServicesParam
from boxd.api.replies import JsonReply, RenderedJsonReply
from boxd.api.schemas.apply import ApplyReply, DamagedRecordJson, DamageReply, ExportReply
from boxd.errors import InvalidRequestError
from boxd.model.agent import AgentSpec
from boxd.model.base import Model
from boxd.model.server import ServerSpec
from boxd.registry.apply import ApplyResult
from boxd.tasks import in_thread

router = Router(prefix="/v1", tags=["apply"], dependencies=ADMINS_ONLY)

_APPLY_PARAMETERS = {"dry_run", "prune", "digest", "token"}


class ServersAndAgents(Model):
    """A list of servers and agents by their names. A section that is left out stays as it is, even with `prune`."""

    servers: dict[str, ServerSpec] | None = None
    agents: dict[str, AgentSpec] | None = None


@router.post("/apply", openapi_extra=describe_body(ServersAndAgents))
async def apply_list(
    services: ServicesParam,
    request: Request,
    body: MessageBody,
    dry_run: bool = False,
    prune: bool = False,
    digest: str | None = None,
) -> RenderedJsonReply[ApplyReply]:
    """Make the saved servers and agents match a list, all or nothing. The error names each that has a mistake.

    `prune` removes those that the list lacks. With the `digest` of a dry run, it fails unless the changes are the same.
    """
    # If a misspelt `dry_run` were ignored, the list would be applied.
    unknown = request.query_params.keys() - _APPLY_PARAMETERS
    if unknown:
        raise InvalidRequestError(f"{min(unknown)[:80]!r} is not a parameter.", "They are dry_run, prune and digest.")

    result = await services.applier.apply(body, prune=prune, dry_run=dry_run, digest=digest)
    return RenderedJsonReply(await in_thread(_render, result))


@router.get("/export")
async def export_list(
    services: ServicesParam,
    plain: Annotated[
        list[str] | None, Query(description="Show the values of variables of this name or pattern.")
    ] = None,
) -> RenderedJsonReply[ExportReply]:
    """Give the saved servers and agents as a list that can be applied. It has references to secrets, and no keys."""
    return RenderedJsonReply(await services.applier.export(plain or ()))


@router.get("/damage")
async def list_damage(services: ServicesParam) -> JsonReply[DamageReply]:
    """List the records of the database that cannot be read. All others are served as usual."""
    damaged: list[DamagedRecordJson] = []
    for record in services.applier.damaged():
        error = record.error()
        damaged.append({"kind": record.kind, "name": record.name, "message": error.message, "hint": error.hint})
    return JsonReply({"damaged": damaged})


@router.post("/daemon/restore", status_code=204)
async def take_up_restore(controls: ControlsParam) -> None:
    """Stop every server, and start afresh from the backup that `boxd restore` has unpacked in the daemon's state."""
    controls.take_up_restore()


def _render(result: ApplyResult) -> bytes:
    # Each change is encoded by itself, since the encoder lets no other thread run meanwhile.
    changes = b",".join(to_json(change) for change in result.changes)
    warnings = json.dumps(result.warnings).encode()
    return b'{"changes":[%b],"warnings":%b,"digest":"%b"}' % (changes, warnings, result.digest.encode())
