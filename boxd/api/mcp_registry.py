"""The routes that look for servers in the MCP registry.

A name has a slash, which many proxies decode in a path. So these routes take it as a parameter.
"""

from typing import Annotated

from fastapi import Query

from boxd.api.openapi import Router
from boxd.api.parameters import ADMINS_ONLY, ServicesParam
from boxd.api.replies import MendedJsonReply
from boxd.api.schemas.mcp_registry import (
    RegistryEntryReply,
    RegistryInputJson,
    RegistryListReply,
    RegistryOptionJson,
    RegistryRecordJson,
    StaleJson,
)
from boxd.marketplace.entries.records import EntryInput, InstallOption
from boxd.marketplace.mcp_registry.client import FoundRecord
from boxd.marketplace.mcp_registry.details import entry_to_show
from boxd.marketplace.mcp_registry.records import RegistryAnswer, RegistryRecord, StaleAnswer
from boxd.tasks import in_thread

router = Router(prefix="/v1/registry", tags=["registry"], dependencies=ADMINS_ONLY)

_EntryNameQuery = Annotated[str, Query(description="The server's name in the registry.")]
_LimitQuery = Annotated[int, Query(ge=1, le=500, description="The most entries to give.")]
_OffsetQuery = Annotated[int, Query(ge=0, description="How many entries to pass over.")]
_RefreshQuery = Annotated[bool, Query(description="Ask the registry even if a recent answer is cached.")]


@router.get("/search")
async def search_registry(
    services: ServicesParam,
    words: Annotated[str, Query(description="What to look for, with spaces between the words.")],
    limit: _LimitQuery = 20,
    offset: _OffsetQuery = 0,
    refresh: _RefreshQuery = False,
) -> MendedJsonReply[RegistryListReply]:
    """Find the latest version of the servers that have all the words. One of the words must be in the name."""
    url = services.mcp_registry.url
    answer = await services.mcp_registry.search(words, refresh=refresh)
    return MendedJsonReply(_list_reply(url, answer, limit, offset))


@router.get("/versions")
async def list_registry_versions(
    services: ServicesParam,
    name: _EntryNameQuery,
    limit: _LimitQuery = 20,
    offset: _OffsetQuery = 0,
    refresh: _RefreshQuery = False,
) -> MendedJsonReply[RegistryListReply]:
    """List a server's versions, with those that are deprecated or deleted."""
    url = services.mcp_registry.url
    answer = await services.mcp_registry.versions(name, refresh=refresh)
    return MendedJsonReply(_list_reply(url, answer, limit, offset))


@router.get("/entry")
async def get_registry_entry(
    services: ServicesParam,
    name: _EntryNameQuery,
    version: Annotated[str | None, Query(description="By default, the latest.")] = None,
    refresh: _RefreshQuery = False,
) -> MendedJsonReply[RegistryEntryReply]:
    """Describe one version of a server: its status, the ways to install it, and what each of them asks for."""
    url = services.mcp_registry.url
    found = await services.mcp_registry.get(name, version, refresh=refresh)
    return MendedJsonReply(await in_thread(_entry_reply, url, found))


def _list_reply(url: str, answer: RegistryAnswer, limit: int, offset: int) -> RegistryListReply:
    end = offset + limit
    return {
        "registry": url,
        "entries": [_record_json(record) for record in answer.records[offset:end]],
        "total": len(answer.records),
        "next_offset": end if end < len(answer.records) else None,
        "is_complete": answer.is_complete,
        "unreadable": answer.unreadable,
        "stale": _stale_json(answer.stale),
    }


def _entry_reply(url: str, found: FoundRecord) -> RegistryEntryReply:
    record = found.record
    entry = entry_to_show(record)
    return {
        **_record_json(record),
        "registry": url,
        "repository_url": entry.repository_url,
        "website_url": entry.website_url,
        "options": [option_json(option) for option in entry.options],
        "unusable": [{"what": each.what, "reason": each.reason} for each in entry.unusable],
        "server_json": record.document,
        "stale": _stale_json(found.stale),
    }


def _record_json(record: RegistryRecord) -> RegistryRecordJson:
    return {
        "name": record.name,
        "version": record.version,
        "title": record.title,
        "description": record.description,
        "status": record.status,
        "status_message": record.status_message,
        "published_at": record.published_at,
        "is_latest": record.is_latest,
    }


def option_json(option: InstallOption) -> RegistryOptionJson:
    return {
        "kind": option.kind,
        "identifier": option.identifier,
        "version": option.version,
        "inputs": [input_json(each) for each in option.inputs],
    }


def input_json(value: EntryInput) -> RegistryInputJson:
    return {
        "key": value.key,
        "description": value.description,
        "is_required": value.is_required,
        "is_secret": value.is_secret,
        "is_repeated": value.is_repeated,
        "format": value.format,
        "default": list(value.default) if isinstance(value.default, tuple) else value.default,
        "choices": list(value.choices),
        "minimum": value.minimum,
        "maximum": value.maximum,
    }


def _stale_json(stale: StaleAnswer | None) -> StaleJson | None:
    return {"age_sec": stale.age_sec, "reason": stale.reason} if stale else None
