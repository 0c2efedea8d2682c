"""The routes about the daemon itself: health, metrics, sessions, the image and upkeep."""

import os
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse

from boxd import __version__
from boxd.api.bodies import JsonBody, parse_body
from boxd.api.openapi import describe_body
from boxd.api.parameters import (
    ADMINS_ONLY,
    METRICS_READERS_ONLY,
    ControlsParam,
    ServicesParam,
)
from boxd.api.replies import STREAMS_EVENTS, progress_of
from boxd.errors import BoxdError
from boxd.model.base import Model
from boxd.model.server import Image
from boxd.supervisor.preparer import Collected
from boxd.supervisor.usage import list_sessions

health = APIRouter(tags=["health"])
router = APIRouter(prefix="/v1", tags=["daemon"], dependencies=ADMINS_ONLY)


class ImageBuild(Model):
    base: Image | None = None
    no_cache: bool = False


@health.get("/healthz")
async def is_alive() -> dict[str, str]:
    return {"status": "ok"}


@health.get("/readyz")
async def is_ready(daemon: ServicesParam) -> dict[str, str]:
    """200 if the backend can open sessions, and otherwise 503."""
    daemon.supervisor.require_open()
    await daemon.choice.backend.check()
    return {"status": "ok", "backend": daemon.choice.backend.name}


@health.get("/metrics", dependencies=METRICS_READERS_ONLY, response_class=PlainTextResponse)
async def metrics(daemon: ServicesParam) -> Response:
    """In Prometheus's text format."""
    return Response(daemon.monitor.metrics.render(), media_type="text/plain; version=0.0.4; charset=utf-8")


@router.get("/daemon")
async def describe_daemon(daemon: ServicesParam, controls: ControlsParam) -> dict[str, Any]:
    """`backend` has the facts of the one in use or else its `error`, and why that is not Docker."""
    backend: dict[str, object] = {
        "name": daemon.choice.backend.name,
        "abilities": asdict(daemon.choice.backend.abilities),
    }
    try:
        backend |= await daemon.choice.backend.check()
    except BoxdError as error:
        backend["error"] = error.as_json()
    if daemon.choice.passed_over:
        backend["why_not_docker"] = daemon.choice.passed_over.as_json()
    config = daemon.config()
    profiles = sorted(config.offered_profiles)
    return {
        "version": __version__,
        "pid": os.getpid(),
        "config": str(controls.config_file),
        "url": controls.url,
        "profiles": profiles,
        "default_profile": config.default_profile,
        "profile_defaults": {name: config.profiles[name].defaults.model_dump(exclude_none=True) for name in profiles},
        "allowed_mount_roots": config.allowed_mount_roots,
        "backend": backend,
    }


@router.post("/daemon/reload")
async def reload_config(controls: ControlsParam) -> dict[str, Any]:
    """Read boxd.toml again, and stop what it no longer allows. If it is not valid, the policy stays as it was."""
    return {"needs_restart": await controls.reload()}


@router.post("/daemon/shutdown", status_code=204)
async def shut_down(daemon: ServicesParam, controls: ControlsParam) -> None:
    daemon.monitor.changed("shutdown_asked")
    controls.shut_down()


@router.post("/daemon/gc")
async def collect_garbage(daemon: ServicesParam, unsaved_days: Annotated[int | None, Query(ge=0)] = None) -> Collected:
    """Remove idle sessions, staged copies, unused environments and the HOMEs of removed servers.

    With `unsaved_days`, also the HOMEs of servers that are not saved and have not run for that long.
    """
    return await daemon.upkeep.collect_garbage(unsaved_days)


@router.post("/image/build", responses=STREAMS_EVENTS, response_class=Response, openapi_extra=describe_body(ImageBuild))
async def build_image(daemon: ServicesParam, body: JsonBody) -> Response:
    build = parse_body(ImageBuild, body)
    return progress_of(lambda listener: daemon.upkeep.build_image(build.base, listener, fresh=build.no_cache))


@router.get("/sessions")
async def sessions(daemon: ServicesParam) -> dict[str, Any]:
    """The sessions and their processes, with CPU and memory."""
    return {"sessions": await list_sessions(daemon.sessions, daemon.processes)}
