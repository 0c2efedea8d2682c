"""The list of backends, and the choice among them.

This is the only module that imports a backend. It does so only when one is used, because the CLI imports it too.
"""

import logging
import shutil
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from boxd.backends.protocol import Backend
from boxd.diagnostics import UseBubblewrap
from boxd.errors import BackendUnavailableError, BoxdError
from boxd.model.config import Config
from boxd.model.home import Home

logger = logging.getLogger("boxd")

# The variables that backends read from the daemon's environment. A service is given their values.
BACKEND_VARIABLES = ("DOCKER_HOST",)


class BackendName(StrEnum):
    """The names of the backends, as `backend` in boxd.toml has them."""

    DOCKER = "docker"
    BUBBLEWRAP = "bubblewrap"


@dataclass(frozen=True)
class Choice:
    """The backend that a daemon uses."""

    backend: Backend
    # The files that no server may be given: the daemon's own, and any that control a backend.
    own_files: list[Path]
    # Why the preferred backend is not in use, if it is not.
    passed_over: BoxdError | None = None


@dataclass(frozen=True)
class ServiceChoice:
    """The backend for a systemd service, and what that service needs in order to use it."""

    name: BackendName
    # The groups that the user of the system's service must be in, and the units that the service wants.
    groups: tuple[str, ...] = ()
    wanted_units: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Registration:
    """How to make one backend, and how to choose it for a service.

    Both raise BackendUnavailableError if it cannot be used at all.
    """

    # It is given the daemon's home, the config in force, and the files that no server may be given.
    make: Callable[[Home, Callable[[], Config], list[Path]], Backend]
    # It is told whether the service is the system's.
    choose_for_service: Callable[[bool], Awaitable[ServiceChoice]]


def _make_docker(home: Home, config: Callable[[], Config], own_files: list[Path]) -> Backend:
    from boxd.backends.docker import DockerBackend, engine_socket

    return DockerBackend(engine_socket(), home, config, own_files, on_use=_docker_mark(home).touch)


async def _choose_docker_for_service(is_system: bool) -> ServiceChoice:
    from boxd.backends.docker import check_engine, group_of_socket

    try:
        socket = await check_engine()
    except BackendUnavailableError as error:
        raise BackendUnavailableError(error.message, "Start Docker, or pass --backend bubblewrap.") from None
    if not is_system:
        return ServiceChoice(BackendName.DOCKER)
    return ServiceChoice(BackendName.DOCKER, (group_of_socket(socket),), ("docker.service",))


def _make_bubblewrap(home: Home, config: Callable[[], Config], own_files: list[Path]) -> Backend:
    from boxd.backends.bubblewrap import BubblewrapBackend

    return BubblewrapBackend(home, own_files)


async def _choose_bubblewrap_for_service(is_system: bool) -> ServiceChoice:
    if not shutil.which("bwrap"):
        raise BackendUnavailableError(
            "bubblewrap is not installed.", "Install it, like `sudo apt-get install bubblewrap`."
        )
    return ServiceChoice(BackendName.BUBBLEWRAP)


_REGISTRY = {
    BackendName.DOCKER: _Registration(_make_docker, _choose_docker_for_service),
    BackendName.BUBBLEWRAP: _Registration(_make_bubblewrap, _choose_bubblewrap_for_service),
}


async def choose_backend(home: Home, config: Callable[[], Config]) -> Choice:
    """Make the backend that boxd.toml names. With `auto`, that is Docker if it works and otherwise bubblewrap.

    The backend may not work yet. Until it does, /readyz and every start say so.
    """
    own_files = _protected_files(home)
    name = _required_backend(config().backend, home)
    if name is None:
        choice = await _choose_automatically(home, config, own_files)
    else:
        backend = _REGISTRY[name].make(home, config, own_files)
        await _log_health(backend)
        choice = Choice(backend, own_files, None if name == BackendName.DOCKER else _chosen_instead(name, home))
    await choice.backend.storage.discard_leftovers()
    return choice


async def choose_for_service(wanted: str, home: Home, *, is_system: bool, note: Callable[[str], None]) -> ServiceChoice:
    """Choose the backend of a service, or raise BackendUnavailableError. `note` is told if one is passed over.

    `wanted` may be `auto`, but a service never has that setting, because at boot an engine may start later than it.
    """
    name = _required_backend(wanted, home)
    if name:
        return await _REGISTRY[name].choose_for_service(is_system)
    try:
        return await _choose_docker_for_service(is_system)
    except BackendUnavailableError as error:
        note(f"Docker is not used. {error.message}")
    return await _choose_bubblewrap_for_service(is_system)


def _required_backend(wanted: str, home: Home) -> BackendName | None:
    """The one backend that may be used, or None if `auto` is free to choose.

    Once `auto` has used Docker, an engine that is down is an error, and never a quiet change to a weaker sandbox.
    """
    if wanted != "auto":
        return BackendName(wanted)
    return BackendName.DOCKER if _docker_mark(home).exists() else None


async def _choose_automatically(home: Home, config: Callable[[], Config], own_files: list[Path]) -> Choice:
    problem: BoxdError | None
    try:
        docker = _make_docker(home, config, own_files)
    except BackendUnavailableError as error:
        problem = error
    else:
        problem = await _log_health(docker)
        if problem is None:
            return Choice(docker, own_files)
        await docker.aclose()

    bubblewrap = _make_bubblewrap(home, config, own_files)
    await _log_health(bubblewrap)
    fixes = [fix for fix in problem.fixes if not isinstance(fix, UseBubblewrap)]
    return Choice(bubblewrap, own_files, BackendUnavailableError(problem.message, problem.advice, fixes=fixes))


def _chosen_instead(name: BackendName, home: Home) -> BoxdError:
    """Why Docker is not in use, when boxd.toml names another backend."""
    return BackendUnavailableError(
        f'{home.config} says backend = "{name}".',
        "To use Docker, remove that line and run `boxd shutdown`; for a service, `boxd service install` instead.",
    )


def _protected_files(home: Home) -> list[Path]:
    """The daemon's own files and Docker's socket. That socket controls the machine, whichever backend is in use."""
    from boxd.backends.docker import engine_socket

    try:
        return [*home.own_files, engine_socket()]
    except BackendUnavailableError:
        return home.own_files


def _docker_mark(home: Home) -> Path:
    """Return the path of the file that exists once a session has been opened on Docker."""
    return home.state / "used-docker"


async def _log_health(backend: Backend) -> BoxdError | None:
    """Log whether the backend works, and return its error if it does not."""
    try:
        health = await backend.health()
    except BoxdError as error:
        logger.warning("Cannot use %s. %s %s", backend.name, error.message, error.hint)
        return error
    logger.info("Using %s %s, with limits enforced by %s", backend.name, health.version, health.limits)
    return None
