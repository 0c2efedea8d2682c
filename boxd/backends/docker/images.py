"""Finds and pulls images, and builds boxd's own."""

import asyncio
import hashlib
import os
import tarfile
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import docker
from docker.utils import parse_repository_tag
from uv import find_uv_bin

from boxd.backends import Image, Report
from boxd.backends.docker.engine import Engine, EngineRefusedError
from boxd.diagnostics import BoxKey, SetOption
from boxd.errors import ImageUnavailableError
from boxd.model.config import Config
from boxd.policy.plan import Plan
from boxd.shipped import shipped
from boxd.tasks import run_uncancelled

_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy")
_PROGRESS_INTERVAL_SEC = 1
# This is in the engine's `info` if containerd stores its images, as it does by default from Docker 29.
_CONTAINERD_STORE = ["driver-type", "io.containerd.snapshotter.v1"]
_PULL_HINT = "Check the image's name, and that `docker pull` can get it as the daemon's user."
_BUILD_HINT = (
    "The log has the builder's reason. Where no image registry can be reached, make a base with "
    f'`sudo sh {shipped("images") / "debian-base"}` and set base_image = "boxd-base" in boxd.toml. '
    'Or do without an image: set backend = "bubblewrap" there.'
)

# The events that the engine sends while it pulls or builds an image.
EngineEvents = Iterator[dict[str, Any]]
# A function that starts a pull or a build.
ImageRequest = Callable[[docker.APIClient], EngineEvents]


class DockerImages:
    """The `Images` of an engine. `check_engine` is awaited before a lookup, and raises if the engine cannot be used."""

    def __init__(
        self, engine: Engine, config: Callable[[], Config], check_engine: Callable[[], Awaitable[None]]
    ) -> None:
        self._engine = engine
        self._config = config
        self._check_engine = check_engine

    async def find(self, plan: Plan) -> Image | None:
        await self._check_engine()
        name = plan.session.image or own_image_name(self._config().base_image)
        if plan.platform is None:
            return await self._inspect(name)
        return await self._inspect(_platform_alias(name, plan.platform)) or await self._inspect(name, plan.platform)

    async def fetch(self, name: str | None, report: Report, *, platform: str | None = None) -> Image:
        if not name:
            return await self.build(None, report, fresh=False)
        report(f"Pulling {name}")
        earlier = await self._inspect(name)
        pulled = await self._get(
            name, lambda api: api.pull(name, stream=True, decode=True, platform=platform), report, _PULL_HINT
        )
        if platform is None:
            return pulled
        return await run_uncancelled(self._file_under_its_platform(pulled, platform, earlier))

    async def comes_from_its_registry(self, plan: Plan) -> bool:
        name = plan.session.image
        if name is None:
            return False
        if plan.platform and await self._inspect(_platform_alias(name, plan.platform)):
            return True

        repository, _ = parse_repository_tag(name)
        found = await self._engine.call_if_found(lambda api: api.inspect_image(name)) or {}
        for entry in found.get("RepoDigests") or ():
            # The entry may be of another repository, if the image was given a new name with `docker tag`.
            digest = entry.partition("@")[2]
            if await self._was_in_a_registry(f"{repository}@{digest}"):
                return True
        return False

    async def digest_in_registry(self, name: str) -> str:
        await self._check_engine()
        try:
            found = await self._engine.call(lambda api: api.inspect_distribution(name))
        except EngineRefusedError as error:
            message = f"Could not get the digest of the image {name}: {error.explanation}"
            raise ImageUnavailableError(message, _PULL_HINT) from None
        return str(found["Descriptor"]["digest"])

    async def restore(self, image: Image) -> None:
        # A name with a digest always leads to the same image.
        if "@" not in image.name:
            await self._tag(image.id, image.name)

    async def build(self, base: str | None, report: Report, *, fresh: bool) -> Image:
        config = self._config()
        variables = {**os.environ, **config.install.env}
        # The builder keeps these arguments out of the image and its history.
        arguments = {name.lower(): value for name, value in variables.items() if name.lower() in _PROXY_VARIABLES}
        base = base or config.base_image
        if base:
            arguments["BASE"] = base

        name = own_image_name(config.base_image)
        report(f"Building {name}. This is done once, and takes a few minutes")
        return await self._get(name, partial(_build, name, arguments, fresh=fresh), report, _BUILD_HINT)

    async def _file_under_its_platform(self, pulled: Image, platform: str, earlier: Image | None) -> Image:
        """Check the platform of an image that was pulled, and give it a name of its own if that is not the engine's.

        The engine has one image for each name. Servers that asked for no platform would otherwise get this one too.
        """
        name = pulled.name
        has_the_platform = await self._inspect(name, platform) is not None
        version = await self._engine.call(lambda api: api.version())
        is_native = await self._inspect(name, f"{version['Os']}/{version['Arch']}") is not None

        if has_the_platform and not is_native:
            pulled = replace(pulled, name=_platform_alias(name, platform))
            await self._tag(pulled.id, pulled.name)
        if not is_native and "@" not in name:
            if earlier:
                await self.restore(earlier)
            else:
                await self._engine.call(lambda api: api.remove_image(name))

        if not has_the_platform:
            raise ImageUnavailableError(
                f"The image {name} is not built for {platform}.", "Remove --platform, or name one that it has."
            )
        return pulled

    async def _was_in_a_registry(self, reference: str) -> bool:
        """Tell whether the engine has pulled or pushed an image as REPOSITORY@DIGEST."""
        info = await self._engine.check()
        try:
            await self._engine.call(lambda api: api.inspect_image(reference))
            # This store gives a local build a digest too, so only the registry can tell.
            if _CONTAINERD_STORE in (info.get("DriverStatus") or ()):
                await self._engine.call(lambda api: api.inspect_distribution(reference))
        except EngineRefusedError:
            return False
        return True

    async def _tag(self, image_id: str, name: str) -> None:
        repository, tag = parse_repository_tag(name)
        await self._engine.call(lambda api: api.tag(image_id, repository, tag))

    async def _get(self, name: str, request: ImageRequest, report: Report, hint: str) -> Image:
        """Pull or build an image, and return it. If that fails, the error gives `hint` as its advice."""
        failure = await _follow(self._engine, request, report)
        image = None if failure else await self._inspect(name)
        if image is None:
            reason = failure or "the engine gave no reason"
            raise ImageUnavailableError(f"Could not get the image {name}: {reason}", hint)
        return image

    async def _inspect(self, name: str, platform: str | None = None) -> Image | None:
        """Describe an image from what the engine knows. The result is None if it has none, or none for `platform`."""
        try:
            found = await self._engine.call_if_found(lambda api: api.inspect_image(name))
        except EngineRefusedError as error:
            raise ImageUnavailableError(f"box.image: {name}: {error.explanation}", _PULL_HINT) from None
        if found is None or (platform and not _is_for(platform, found)):
            return None

        config = found.get("Config") or {}
        path = _USUAL_PATH
        for entry in config.get("Env") or ():
            variable, _, value = entry.partition("=")
            if variable == "PATH":
                path = value
        return Image(
            id=found["Id"],
            name=name,
            path=path,
            remedies=(SetOption(BoxKey.IMAGE, purpose="To use an image that has it"),),
            entrypoint=tuple(config.get("Entrypoint") or ()),
            default_args=tuple(config.get("Cmd") or ()),
            workdir=config.get("WorkingDir") or None,
            volumes=tuple(config.get("Volumes") or ()),
        )


def own_image_name(base: str | None) -> str:
    """Return the name of boxd's own image. A new Dockerfile or another base gives a new name, and so a new build."""
    recipe = (shipped("images") / "Dockerfile").read_bytes() + (base or "").encode()
    return f"boxd-default:{hashlib.sha256(recipe).hexdigest()[:12]}"


def _platform_alias(name: str, platform: str) -> str:
    """Return the name under which the engine keeps an image for another platform than its own."""
    return f"boxd-{platform.replace('/', '-')}:{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def _is_for(platform: str, image: Mapping[str, Any]) -> bool:
    """Tell whether an image is for a platform like "linux/arm/v7". A variant counts only if both of them have one."""
    wanted = platform.split("/")
    actual = filter(None, (image.get("Os"), image.get("Architecture"), image.get("Variant")))
    return all(part == other for part, other in zip(wanted, actual, strict=False))


def _build(name: str, arguments: Mapping[str, str], api: docker.APIClient, *, fresh: bool) -> EngineEvents:
    """Build boxd's own image from the shipped Dockerfile and the daemon's uv, and yield the events. This blocks."""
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


async def _follow(engine: Engine, request: ImageRequest, report: Report) -> str | None:
    """Make a request for a pull or a build, report its events, and return the engine's reason if it fails.

    If this is cancelled, it hangs up at the next event, which makes the engine stop.
    """
    loop = asyncio.get_running_loop()
    outcome: Future[str | None] = Future()
    abandoned = threading.Event()

    def report_from_the_thread(line: str) -> None:
        loop.call_soon_threadsafe(report, line)

    def read_events(api: docker.APIClient) -> str | None:
        return _report_events(request(api), report_from_the_thread, abandoned)

    def work() -> None:
        try:
            outcome.set_result(engine.call_blocking(read_events))
        except EngineRefusedError as error:
            outcome.set_result(error.explanation)
        except Exception as error:
            outcome.set_exception(error)

    # The daemon cannot exit while a thread of the pool is busy, and the engine may be silent for any length of time. So
    # the request gets a thread of its own, which nothing waits for.
    outcome.set_running_or_notify_cancel()
    threading.Thread(target=work, daemon=True).start()
    try:
        return await asyncio.wrap_future(outcome)
    finally:
        abandoned.set()


def _report_events(events: EngineEvents, report: Report, abandoned: threading.Event) -> str | None:
    """Report the events as lines, and return the first error among them. This blocks."""
    next_progress_at = 0.0
    for event in events:
        if abandoned.is_set():
            return None
        if "error" in event or "errorDetail" in event:
            return str(event.get("error") or event["errorDetail"].get("message"))

        text = event.get("stream") or " ".join(filter(None, (event.get("id"), event.get("status"))))
        progress = event.get("progressDetail") or {}
        if progress.get("total"):
            if time.monotonic() < next_progress_at:
                continue
            next_progress_at = time.monotonic() + _PROGRESS_INTERVAL_SEC
            text += f" {progress.get('current', 0) / 1e6:.1f} of {progress['total'] / 1e6:.1f} MB"
        for line in text.splitlines():
            report(line)
    return None
