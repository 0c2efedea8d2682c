"""Finds and pulls images, and builds boxd's own."""

import asyncio
import hashlib
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import docker
from uv import find_uv_bin

from boxd.backends import Image, Report
from boxd.backends.docker.engine import Engine, EngineRefusedError
from boxd.diagnostics import BoxKey, SetOption
from boxd.errors import ImageUnavailableError
from boxd.shipped import shipped

_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PULL_HINT = "Check the image's name, and that `docker pull` can get it as the daemon's user."
_BUILD_HINT = (
    "The log has the builder's reason. Where no image registry can be reached, make a base with "
    f'`sudo sh {shipped("images") / "debian-base"}` and set base_image = "boxd-base" in boxd.toml. '
    'Or do without an image: set backend = "bubblewrap" there.'
)

Events = Iterator[dict[str, Any]]


def own_image_name(base: str | None) -> str:
    """A new Dockerfile or another configured base gives a new name, and so a new build."""
    recipe = (shipped("images") / "Dockerfile").read_bytes() + (base or "").encode()
    return f"boxd-default:{hashlib.sha256(recipe).hexdigest()[:12]}"


async def find(engine: Engine, name: str) -> Image | None:
    try:
        found = await engine.find(lambda api: api.inspect_image(name))
    except EngineRefusedError as error:
        raise ImageUnavailableError(f"box.image: {name}: {error.explanation}", _PULL_HINT) from None
    if found is None:
        return None
    config = found.get("Config") or {}
    env = dict(entry.partition("=")[::2] for entry in config.get("Env") or ())
    return Image(
        id=found["Id"],
        name=name,
        path=env.get("PATH", _USUAL_PATH),
        remedies=(SetOption(BoxKey.IMAGE, purpose="To use an image that has it"),),
        entrypoint=tuple(config.get("Entrypoint") or ()),
        default_args=tuple(config.get("Cmd") or ()),
        workdir=config.get("WorkingDir") or None,
        volumes=tuple(config.get("Volumes") or ()),
    )


async def pull(engine: Engine, name: str, report: Report) -> Image:
    report(f"Pulling {name}")
    return await _follow(engine, name, lambda api: api.pull(name, stream=True, decode=True), report, _PULL_HINT)


async def build(engine: Engine, name: str, arguments: Mapping[str, str], report: Report, *, fresh: bool) -> Image:
    def request(api: docker.APIClient) -> Events:
        with tempfile.TemporaryFile() as context:
            with tarfile.open(fileobj=context, mode="w", dereference=True) as archive:
                archive.add(shipped("images") / "Dockerfile", "Dockerfile")
                for program in ("uv", "uvx"):
                    archive.add(Path(find_uv_bin()).with_name(program), program)
            context.seek(0)
            yield from api.build(
                fileobj=context,
                custom_context=True,
                tag=name,
                buildargs=dict(arguments),
                nocache=fresh,
                forcerm=True,
                rm=True,
                decode=True,
            )

    report(f"Building {name}. This is done once, and takes a few minutes")
    return await _follow(engine, name, request, report, _BUILD_HINT)


async def _follow(
    engine: Engine, name: str, request: Callable[[docker.APIClient], Events], report: Report, hint: str
) -> Image:
    """Report a pull's or a build's events. Cancelled, it hangs up at the next event, which makes the engine stop."""
    loop = asyncio.get_running_loop()
    outcome: Future[str | None] = Future()
    abandoned = threading.Event()

    def read(api: docker.APIClient) -> str | None:
        next_figure = 0.0
        for event in request(api):
            if abandoned.is_set():
                return None
            if "error" in event or "errorDetail" in event:
                return str(event.get("error") or event["errorDetail"].get("message"))
            text = event.get("stream") or " ".join(filter(None, (event.get("id"), event.get("status"))))
            if (detail := event.get("progressDetail") or {}).get("total"):
                if time.monotonic() < next_figure:
                    continue
                next_figure = time.monotonic() + 1
                text += f" {detail.get('current', 0) / 1e6:.1f} of {detail['total'] / 1e6:.1f} MB"
            for line in text.splitlines():
                loop.call_soon_threadsafe(report, line)
        return None

    def work() -> None:
        try:
            outcome.set_result(engine.call_blocking(read))
        except EngineRefusedError as error:
            outcome.set_result(error.explanation)
        except Exception as error:
            outcome.set_exception(error)

    # A silent engine would hold a pool's thread, and with it the daemon's exit, for as long as it liked.
    outcome.set_running_or_notify_cancel()
    threading.Thread(target=work, daemon=True).start()
    try:
        failure = await asyncio.wrap_future(outcome)
    finally:
        abandoned.set()
    image = None if failure else await find(engine, name)
    if image is None:
        raise ImageUnavailableError(f"Could not get the image {name}: {failure or 'the engine gave no reason'}", hint)
    return image
