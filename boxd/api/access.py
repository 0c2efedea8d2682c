"""The routes for tokens, secrets and the audit log."""

import time
from http import HTTPStatus
from typing import Annotated

from fastapi import Query
from pydantic import Field

from boxd.api.bodies import JsonBody, parse_body
from boxd.api.log_replies import EntriesReply
from boxd.api.openapi import Router, describe_body
from boxd.api.parameters import ADMINS_ONLY, NameParam, ServicesParam, TailQuery
from boxd.api.replies import JsonReply
from boxd.api.schemas.access import (
    AuditReply,
    NewTokenReply,
    SecretJson,
    SecretsReply,
    SecretStoredReply,
    TokenJson,
    TokensReply,
)
from boxd.errors import InvalidRequestError
from boxd.model.base import Model, Text
from boxd.model.raw import check_name
from boxd.registry.secrets import SecretSummary
from boxd.store import Token, TokenScope
from boxd.telemetry.audit import AuditKind

router = Router(prefix="/v1", tags=["access"], dependencies=ADMINS_ONLY)

_GIVE_ONE = "Give one of the two."
_MAX_LIFETIME_SEC = 100 * 365 * 24 * 3600


class NewToken(Model):
    """A request for a token.

    `"admin": true` is short for `"scope": "admin"`. With neither, the scope is `use`. Only a token of that scope can be
    tied to an `agent`. After `expires_in_sec` it is refused, and its connections are closed.
    """

    name: str
    scope: TokenScope | None = None
    admin: bool | None = None
    agent: str | None = None
    expires_in_sec: Annotated[float, Field(gt=0, le=_MAX_LIFETIME_SEC, strict=True)] | None = None

    def checked_scope(self) -> TokenScope:
        """Return the scope that is asked for. Raises if `admin` contradicts it."""
        if self.scope is None:
            return "admin" if self.admin else "use"
        is_admin = self.scope == "admin"
        if self.admin is not None and self.admin != is_admin:
            raise InvalidRequestError(f"admin: it contradicts the scope {self.scope!r}.", _GIVE_ONE)
        return self.scope

    def checked_agent(self) -> str | None:
        """Return the agent to tie the token to, if any. Raises if a token of its scope cannot have one."""
        if self.agent is None:
            return None
        agent = check_name(self.agent)
        scope = self.checked_scope()
        if scope != "use":
            raise InvalidRequestError(f"agent: a token with the scope {scope!r} cannot be tied to one.", _GIVE_ONE)
        return agent


class NewSecret(Model):
    """A secret to store. A spec refers to it as `${secret:NAME}`."""

    name: str
    value: Annotated[Text, Field(min_length=1)]


@router.get("/tokens")
async def list_tokens(services: ServicesParam) -> JsonReply[TokensReply]:
    """List the stored tokens, without their secrets."""
    return JsonReply({"tokens": [_token_json(token) for token in services.tokens.all()]})


@router.post("/tokens", status_code=201, openapi_extra=describe_body(NewToken))
async def create_token(services: ServicesParam, body: JsonBody) -> JsonReply[NewTokenReply]:
    """Make a token. Only this reply shows its secret, since the daemon keeps just a hash of that."""
    new_token = parse_body(NewToken, body)
    name = check_name(new_token.name)
    scope = new_token.checked_scope()
    agent = new_token.checked_agent()
    expires_at = time.time() + new_token.expires_in_sec if new_token.expires_in_sec else None

    secret = await services.tokens.create(name, scope, agent, expires_at)
    reply: NewTokenReply = {
        "name": name,
        "scope": scope,
        "admin": scope == "admin",
        "agent": agent,
        "expires_at": expires_at,
        "token": secret,
    }
    return JsonReply(reply, HTTPStatus.CREATED)


@router.delete("/tokens/{name}", status_code=204)
async def remove_token(services: ServicesParam, name: NameParam) -> None:
    """Revoke a token, and close its connections."""
    await services.tokens.revoke(name)


@router.get("/secrets")
async def list_secrets(services: ServicesParam) -> JsonReply[SecretsReply]:
    """List the secrets, and the saved servers that use each. No route gives a secret's value."""
    return JsonReply({"secrets": [_secret_json(secret) for secret in services.secrets.summaries()]})


@router.post("/secrets", status_code=201, openapi_extra=describe_body(NewSecret))
async def set_secret(services: ServicesParam, body: JsonBody) -> JsonReply[SecretStoredReply]:
    """Store a secret, or replace it. The processes that have the old value are stopped."""
    secret = parse_body(NewSecret, body)
    stopped = await services.secrets.put(secret.name, secret.value)
    return JsonReply({"name": secret.name, "stopped": stopped}, HTTPStatus.CREATED)


@router.delete("/secrets/{name}", status_code=204)
async def remove_secret(services: ServicesParam, name: NameParam) -> None:
    """Remove a stored secret, and stop the processes that have its value."""
    await services.secrets.remove(name)


@router.get("/audit")
async def read_audit_log(
    services: ServicesParam,
    tail: TailQuery = 200,
    kind: Annotated[AuditKind | None, Query(description="Only entries of this kind.")] = None,
    agent: Annotated[str | None, Query(description="Only entries that concern this agent.")] = None,
) -> EntriesReply[AuditReply]:
    """Read the last entries of the audit log."""
    return EntriesReply("audit", await services.monitor.audit.read(tail, kind, agent))


def _token_json(token: Token) -> TokenJson:
    return {
        "name": token.name,
        "scope": token.scope,
        "created_at": token.created_at,
        "expires_at": token.expires_at,
        "agent": token.agent,
        "admin": token.scope == "admin",
    }


def _secret_json(secret: SecretSummary) -> SecretJson:
    return {"name": secret.name, "source": secret.source, "updated_at": secret.updated_at, "servers": secret.servers}
