"""The routes about the daemon itself: health, sessions, tokens, the image and upkeep."""

import os
from dataclasses import asdict
from typing import Any, TypeVar

from fastapi import APIRouter, Response
from pydantic import ValidationError

from boxd import __version__
from boxd.api.context import ADMINS_ONLY, Body, Daemon, Name, TheRuntime, takes
from boxd.api.replies import STREAMS_EVENTS, progress_of
from boxd.errors import BoxdError, InvalidRequestError
from boxd.runtime.usage import list_sessions
from boxd.spec.model import Model, describe
from boxd.spec.raw import check_name
from boxd.spec.server import Image

M = TypeVar("M", bound=Model)

health = APIRouter(tags=["health"])
router = APIRouter(prefix="/v1", tags=["daemon"], dependencies=ADMINS_ONLY)


class NewToken(Model):
    name: str
    admin: bool = False


class ImageBuild(Model):
    base: Image | None = None
    no_cache: bool = False


def _parse(model: type[M], body: object) -> M:
    try:
        return model.model_validate(body)
    except ValidationError as error:
        raise InvalidRequestError(describe(error), "Correct that field and send it again.") from None


@health.get("/healthz")
async def is_alive() -> dict[str, str]:
    return {"status": "ok"}


@health.get("/readyz")
async def is_ready(runtime: TheRuntime) -> dict[str, str]:
    """200 if the backend can open sessions, and otherwise 503."""
    await runtime.backend.check()
    return {"status": "ok", "backend": runtime.backend.name}


@router.get("/daemon")
async def describe_daemon(daemon: Daemon) -> dict[str, Any]:
    """`backend` has the facts of the one in use or else its `error`, and why that is not Docker."""
    runtime = daemon.runtime
    backend: dict[str, object] = {"name": runtime.backend.name, "abilities": asdict(runtime.backend.abilities)}
    try:
        backend |= await runtime.backend.check()
    except BoxdError as error:
        backend["error"] = error.as_json()
    if runtime.passed_over:
        backend["why_not_docker"] = runtime.passed_over.as_json()
    return {
        "version": __version__,
        "pid": os.getpid(),
        "config": str(daemon.config_file),
        "allowed_mount_roots": runtime.config().allowed_mount_roots,
        "backend": backend,
    }


@router.post("/daemon/reload", status_code=204)
async def reload_config(daemon: Daemon) -> None:
    """Read boxd.toml again. If it is not valid, the policy stays as it was."""
    daemon.reload()


@router.post("/daemon/shutdown", status_code=204)
async def shut_down(daemon: Daemon) -> None:
    daemon.shut_down()


@router.post("/daemon/gc")
async def collect_garbage(runtime: TheRuntime) -> dict[str, int]:
    """Remove idle sessions, staged copies, unused environments and the HOMEs of removed servers."""
    return await runtime.preparer.collect()


@router.post("/image/build", responses=STREAMS_EVENTS, response_class=Response, openapi_extra=takes("ImageBuild"))
async def build_image(runtime: TheRuntime, body: Body) -> Response:
    build = _parse(ImageBuild, body)
    return progress_of(lambda listener: runtime.build_image(build.base, listener, fresh=build.no_cache))


@router.get("/sessions")
async def sessions(runtime: TheRuntime) -> dict[str, Any]:
    """The sessions and their processes, with CPU and memory."""
    return {"sessions": await list_sessions(runtime)}


@router.get("/tokens")
async def list_tokens(daemon: Daemon) -> dict[str, Any]:
    return {"tokens": [asdict(token) for token in daemon.store.tokens()]}


@router.post("/tokens", status_code=201, openapi_extra=takes("NewToken"))
async def create_token(daemon: Daemon, body: Body) -> dict[str, Any]:
    """The reply is the only time that the token is shown: the daemon keeps its hash."""
    new = _parse(NewToken, body)
    name = check_name(new.name)
    return {"name": name, "admin": new.admin, "token": daemon.store.create_token(name, admin=new.admin)}


@router.delete("/tokens/{name}", status_code=204)
async def remove_token(daemon: Daemon, name: Name) -> None:
    daemon.store.remove_token(name)
