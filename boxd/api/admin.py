"""The routes about the daemon itself: its health, its metrics, its sessions, its image and its upkeep."""

import os
from dataclasses import asdict
from typing import Annotated, cast

from fastapi import Query, Response

from boxd import __version__
from boxd.api.bodies import JsonBody, parse_body
from boxd.api.openapi import Router, describe_body
from boxd.api.parameters import ADMINS_ONLY, METRICS_READERS_ONLY, ControlsParam, ServicesParam
from boxd.api.replies import JsonLines, JsonReply, stream_progress
from boxd.api.schemas.admin import (
    AliveReply,
    BackendJson,
    DaemonReply,
    GarbageReply,
    LoadJson,
    ProcessJson,
    ReadyReply,
    ReloadReply,
    SessionJson,
    SessionsReply,
)
from boxd.api.schemas.diagnostics import EventJson
from boxd.api.schemas.servers import BoxJson, NetworkJson
from boxd.api.services import Services
from boxd.errors import BoxdError
from boxd.model.base import Model
from boxd.model.server import Image
from boxd.supervisor.usage import Load, ProcessLoad, SessionLoad, measure_sessions

health_router = Router(tags=["health"])
router = Router(prefix="/v1", tags=["daemon"], dependencies=ADMINS_ONLY)

_METRICS_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_METRICS_REPLY = {
    "description": "The metrics, in Prometheus's text format.",
    "content": {"text/plain": {"schema": {"type": "string"}}},
}


class ImageBuild(Model):
    """A request to build boxd's own image, on another `base` image if one is given. `no_cache` repeats every step."""

    base: Image | None = None
    no_cache: bool = False


@health_router.get("/healthz")
async def is_alive() -> JsonReply[AliveReply]:
    """Check that the daemon answers. This needs no token."""
    return JsonReply({"status": "ok"})


@health_router.get("/readyz")
async def is_ready(daemon: ServicesParam) -> JsonReply[ReadyReply]:
    """Check that the daemon can save edits and start servers. If not, the status is 503. This needs no token."""
    daemon.supervisor.require_open()
    await daemon.readiness.require()
    return JsonReply({"status": "ok", "backend": daemon.choice.backend.name})


@health_router.get("/metrics", dependencies=METRICS_READERS_ONLY, responses={200: _METRICS_REPLY})
async def metrics(services: ServicesParam) -> Response:
    """Read the daemon's metrics."""
    return Response(await services.monitor.metrics_text(services.logs), media_type=_METRICS_MEDIA_TYPE)


async def _backend_json(daemon: Services) -> BackendJson:
    backend: dict[str, object] = {
        "name": daemon.choice.backend.name,
        "abilities": asdict(daemon.choice.backend.capabilities),
    }
    try:
        backend |= asdict(await daemon.choice.backend.health())
    except BoxdError as error:
        backend["error"] = error.as_json()
    if daemon.choice.passed_over:
        backend["why_not_docker"] = daemon.choice.passed_over.as_json()
    return cast(BackendJson, backend)


@router.get("/daemon")
async def describe_daemon(services: ServicesParam, controls: ControlsParam) -> JsonReply[DaemonReply]:
    """Show the daemon's version, the main points of its policy, and whether its backend works."""
    backend = await _backend_json(services)
    config = services.config()
    profiles = sorted(config.offered_profiles)
    defaults = {name: config.profiles[name].defaults.model_dump(exclude_none=True) for name in profiles}
    reply: DaemonReply = {
        "version": __version__,
        "pid": os.getpid(),
        "config": str(controls.config_file),
        "url": controls.url,
        "profiles": profiles,
        "default_profile": config.default_profile,
        "profile_defaults": cast(dict[str, BoxJson], defaults),
        "allowed_mount_roots": config.allowed_mount_roots,
        "backend": backend,
    }
    return JsonReply(reply)


@router.post("/daemon/reload")
async def reload_config(controls: ControlsParam) -> JsonReply[ReloadReply]:
    """Read boxd.toml again, and stop what it no longer allows. If it is not valid, the policy stays as it was."""
    return JsonReply({"needs_restart": await controls.reload()})


@router.post("/daemon/shutdown", status_code=204)
async def shut_down(services: ServicesParam, controls: ControlsParam) -> None:
    """Stop the daemon, without waiting for the calls that are running."""
    services.monitor.record_change("shutdown_asked")
    controls.shut_down()


@router.post("/daemon/gc")
async def collect_garbage(
    services: ServicesParam, unsaved_days: Annotated[int | None, Query(ge=0)] = None
) -> JsonReply[GarbageReply]:
    """Remove idle sessions, staged copies, unused environments and bundles, and the HOMEs of removed servers.

    With `unsaved_days`, also remove the HOMEs of servers that are not saved and have not run for that long.
    """
    removed = await services.upkeep.collect_garbage(unsaved_days)
    reply: GarbageReply = {
        "sessions": removed.sessions,
        "environments": removed.environments,
        "images": removed.images,
        "bundles": await services.bundles.collect(),
        "homes": removed.homes,
        "homes_of": removed.homes_of,
        "unsaved_homes_kept": removed.unsaved_homes_kept,
    }
    return JsonReply(reply)


@router.post("/image/build", openapi_extra=describe_body(ImageBuild))
async def build_image(services: ServicesParam, body: JsonBody) -> JsonLines[EventJson]:
    """Build boxd's own image, and stream the progress."""
    build = parse_body(ImageBuild, body)
    return stream_progress(lambda listener: services.upkeep.build_image(build.base, listener, fresh=build.no_cache))


@router.get("/sessions")
async def list_sessions(services: ServicesParam) -> JsonReply[SessionsReply]:
    """List the open sessions and their processes, with what each uses of the CPU and of memory."""
    sessions = await measure_sessions(services.sessions, services.processes)
    return JsonReply({"sessions": [_session_json(session) for session in sessions]})


def _session_json(session: SessionLoad) -> SessionJson:
    slot = session.slot
    plan = slot.plan
    shell = plan.kept_for.partition("/")[0] if plan.kept_for else None
    return {
        "id": slot.id,
        "image": slot.image.name,
        "network": cast(NetworkJson, plan.network_setting),
        "ports": list(plan.ports),
        "private": plan.private,
        "session_group": plan.group,
        "agent": plan.agent,
        "shell": shell,
        "limits": {"cpus": plan.limits.cpus, "memory_mb": plan.limits.memory_mb, "pids_limit": plan.limits.pids_limit},
        "created_at": slot.created_at,
        **_load_json(session.load),
        "processes": [_process_json(process) for process in session.processes],
    }


def _process_json(measured: ProcessLoad) -> ProcessJson:
    process = measured.process
    # A warm process has had no first message yet, so it stays in the state `starting` for as long as it waits.
    is_waiting = process.is_warm and process.state == "starting"
    return {
        "id": process.id,
        "server": process.server.label,
        "state": "warm" if is_waiting else process.state,
        "created_at": process.created_at,
        **_load_json(measured.load),
    }


def _load_json(load: Load | None) -> LoadJson:
    if load is None:
        return {"cpu_percent": None, "memory_bytes": None}
    return {"cpu_percent": round(load.cpu_percent, 1), "memory_bytes": load.memory_bytes}
