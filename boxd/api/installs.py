"""The routes that install published servers, find their newer versions, and upgrade them."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import asdict
from http import HTTPStatus
from typing import cast

from boxd.api.bodies import JsonBody, parse_body
from boxd.api.mcp_registry import input_json, option_json
from boxd.api.openapi import Router, describe_body
from boxd.api.parameters import ADMINS_ONLY, NameParam, ServicesParam
from boxd.api.replies import EventQueue, JsonLines, JsonReply, MendedJsonReply
from boxd.api.schemas.diagnostics import notice_json
from boxd.api.schemas.drafts import ProposalJson
from boxd.api.schemas.installs import (
    EntryPreviewJson,
    InstallPreviewReply,
    RemoteHostJson,
    UnusedIndexJson,
    UpgradeDoneEventJson,
    UpgradeEventJson,
    UpgradePreviewReply,
    VersionReportJson,
    VersionReportsReply,
)
from boxd.api.schemas.servers import ServerJson, SpecJson
from boxd.api.server_status import server_json
from boxd.marketplace.installs.previews import EntryPreview
from boxd.marketplace.installs.requests import InstallRequest, UpgradeRequest
from boxd.marketplace.upgrades.newer_versions import VersionReport
from boxd.marketplace.upgrades.upgrading import UpgradeOutcome
from boxd.registry.agents import Caller
from boxd.tasks import in_thread

router = Router(prefix="/v1", tags=["registry"], dependencies=ADMINS_ONLY)


@router.post("/installs/preview", openapi_extra=describe_body(InstallRequest))
async def preview_install(services: ServicesParam, body: JsonBody) -> MendedJsonReply[InstallPreviewReply]:
    """Say what a published server asks for, and once that is answered, what would be saved and what it needs."""
    preview = await services.installs.preview(parse_body(InstallRequest, body))
    shown = await in_thread(_preview_json, preview)
    return MendedJsonReply(
        {
            **shown,
            "is_name_taken": preview.is_name_taken,
            "kept_secrets": preview.kept_secrets,
            "grants": preview.grants,
        }
    )


@router.post("/installs", status_code=201, openapi_extra=describe_body(InstallRequest))
async def install(services: ServicesParam, body: JsonBody) -> JsonReply[ServerJson]:
    """Save a published server together with its secrets. It replaces neither, and starts nothing."""
    plan = await services.installs.install(parse_body(InstallRequest, body))
    return JsonReply(server_json(services, plan.name, Caller(), plan), HTTPStatus.CREATED)


@router.get("/installs/versions")
async def check_versions(services: ServicesParam) -> MendedJsonReply[VersionReportsReply]:
    """Ask the registry for the latest version of each server that was installed from it."""
    return MendedJsonReply({"servers": [_report_json(report) for report in await services.newer_versions.check()]})


@router.post("/servers/{name}/upgrade/preview", openapi_extra=describe_body(UpgradeRequest))
async def preview_upgrade(
    services: ServicesParam, name: NameParam, body: JsonBody
) -> MendedJsonReply[UpgradePreviewReply]:
    """Say which version an installed server would get, what that newly asks for, and what would be saved."""
    preview = await services.upgrades.preview(name, parse_body(UpgradeRequest, body))
    shown = await in_thread(_preview_json, preview)
    return MendedJsonReply(
        {**shown, "installed_version": preview.installed_version, "step": preview.step, "is_due": preview.is_due}
    )


@router.post("/servers/{name}/upgrade", openapi_extra=describe_body(UpgradeRequest))
async def upgrade(services: ServicesParam, name: NameParam, body: JsonBody) -> JsonLines[UpgradeEventJson]:
    """Try another version of an installed server, and switch to it if its tools are as before or are accepted."""
    request = parse_body(UpgradeRequest, body)
    # Once the stream has begun, an unknown name could no longer have its own status.
    services.servers.get(name)
    progress = EventQueue()
    outcomes: list[UpgradeOutcome] = []

    async def run_the_upgrade() -> None:
        outcomes.append(await services.upgrades.upgrade(name, request, progress.add))

    async def events_with_outcome() -> AsyncGenerator[UpgradeEventJson]:
        async with contextlib.aclosing(progress.during(run_the_upgrade())) as events:
            async for event in events:
                yield _done_event(outcomes[0]) if event["event"] == "done" else event

    return JsonLines(events_with_outcome())


def _preview_json(preview: EntryPreview) -> EntryPreviewJson:
    entry = preview.found.entry
    return {
        "name": preview.name,
        "entry": {
            "name": entry.name,
            "version": entry.version,
            "title": entry.title,
            "description": entry.description,
            "repository_url": entry.repository_url,
            "website_url": entry.website_url,
            "is_deprecated": preview.found.is_deprecated,
            "options": [option_json(option) for option in entry.options],
            "unusable": [{"what": each.what, "reason": each.reason} for each in entry.unusable],
        },
        "option": entry.options.index(preview.option) + 1,
        "digest": preview.found.digest(preview.option),
        "inputs": [input_json(wanted) for wanted in preview.inputs],
        "missing": [wanted.key for wanted in preview.missing],
        "spec": cast(SpecJson, preview.spec.shown()) if preview.spec else None,
        "secrets": list(preview.new_secrets),
        "proposal": cast(ProposalJson, asdict(preview.proposal)) if preview.proposal else None,
        "remote": cast(RemoteHostJson, asdict(preview.remote)) if preview.remote else None,
        "must_accept": preview.must_accept,
        "unused_index": cast(UnusedIndexJson, asdict(preview.unused_index)) if preview.unused_index else None,
        "notices": [notice_json(notice) for notice in preview.found.notices],
        "notes": preview.notes,
    }


def _done_event(outcome: UpgradeOutcome) -> UpgradeDoneEventJson:
    return {
        "event": "done",
        "is_switched": outcome.is_switched,
        "version": outcome.version,
        "needs_login": outcome.needs_login,
        "changes": [{"tool": each.tool, "before": each.before, "after": each.after} for each in outcome.changes],
        "tools_digest": outcome.tools_digest,
    }


def _report_json(report: VersionReport) -> VersionReportJson:
    return {
        "name": report.server,
        "entry": report.origin.name,
        "installed": report.origin.version,
        "latest": report.latest,
        "step": report.step,
        "status": report.status,
        "status_message": report.status_message,
        "error": report.error,
    }
