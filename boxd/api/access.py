"""The routes for tokens, secrets and the audit log."""

from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import Field

from boxd.api.bodies import JsonBody, parse_body
from boxd.api.openapi import describe_body
from boxd.api.parameters import (
    ADMINS_ONLY,
    NameParam,
    ServicesParam,
)
from boxd.errors import InvalidRequestError
from boxd.model.base import Model, Text
from boxd.model.raw import check_name
from boxd.store import TokenScope
from boxd.telemetry.audit import AuditKind

router = APIRouter(prefix="/v1", tags=["access"], dependencies=ADMINS_ONLY)


class NewToken(Model):
    """`"admin": true` is short for `"scope": "admin"`. With neither, the scope is `use`."""

    name: str
    scope: TokenScope | None = None
    admin: bool | None = None
    agent: str | None = None


class NewSecret(Model):
    name: str
    value: Annotated[Text, Field(min_length=1)]


@router.get("/tokens")
async def list_tokens(daemon: ServicesParam) -> dict[str, Any]:
    return {"tokens": [vars(token) | {"admin": token.scope == "admin"} for token in daemon.tokens.all()]}


@router.post("/tokens", status_code=201, openapi_extra=describe_body(NewToken))
async def create_token(daemon: ServicesParam, body: JsonBody) -> dict[str, Any]:
    """The reply is the only time that the token is shown: the daemon keeps its hash."""
    new = parse_body(NewToken, body)
    name, scope = check_name(new.name), new.scope or ("admin" if new.admin else "use")
    if new.admin not in (None, scope == "admin"):
        raise InvalidRequestError(f"admin: it contradicts the scope {scope!r}.", "Give one of the two.")
    if (agent := None if new.agent is None else check_name(new.agent)) and scope != "use":
        raise InvalidRequestError(
            f"agent: a token with the scope {scope!r} cannot be tied to one.", "Give one of the two."
        )
    token = await daemon.tokens.create(name, scope, agent)
    return {"name": name, "scope": scope, "admin": scope == "admin", "agent": agent, "token": token}


@router.delete("/tokens/{name}", status_code=204)
async def remove_token(daemon: ServicesParam, name: NameParam) -> None:
    """Revoke a token, and close its connections."""
    await daemon.tokens.revoke(name)


@router.get("/secrets")
async def list_secrets(daemon: ServicesParam) -> dict[str, Any]:
    """Their names, and the saved servers that use each. No route gives a value."""
    return {"secrets": daemon.secrets.summaries()}


@router.post("/secrets", status_code=201, openapi_extra=describe_body(NewSecret))
async def set_secret(daemon: ServicesParam, body: JsonBody) -> dict[str, Any]:
    """Store a secret, or replace it. The processes that have the old value are stopped."""
    new = parse_body(NewSecret, body)
    return {"name": new.name, "stopped": await daemon.secrets.put(new.name, new.value)}


@router.delete("/secrets/{name}", status_code=204)
async def remove_secret(daemon: ServicesParam, name: NameParam) -> None:
    await daemon.secrets.remove(name)


@router.get("/audit")
async def read_audit_log(
    daemon: ServicesParam, tail: Annotated[int, Query(ge=0, le=100_000)] = 200, kind: AuditKind | None = None
) -> dict[str, Any]:
    """The last entries, the oldest first."""
    return {"audit": daemon.monitor.audit.tail(tail, kind)}
