"""The list of backends, and the choice among them.

This is the only module that imports a backend. It does so only when one is used, because the CLI imports it too.
"""

import logging
import shutil
from collections.abc import Callable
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


async def choose_backend(home: Home, config: Callable[[], Config]) -> Choice:
    """Make the backend that boxd.toml names. With `auto`, that is Docker if it works and otherwise bubblewrap.

    The backend may not work yet. Until it does, /readyz and every start say so.
    """
    from boxd.backends.bubblewrap import BubblewrapBackend
    from boxd.backends.docker import DockerBackend, engine_socket

    wanted: str = config().backend
    must_use_docker = _must_use_docker(wanted, home)
    own_files = home.own_files
    docker_problem: BoxdError | None = None

    try:
        socket = engine_socket()
    except BackendUnavailableError as error:
        if must_use_docker:
            raise
        docker_problem = error
    else:
        # Whoever can open the socket controls the machine, even while the daemon uses another backend.
        own_files.append(socket)
        if wanted != BackendName.BUBBLEWRAP:
            docker = DockerBackend(socket, home, config, own_files, on_use=_docker_mark(home).touch)
            docker_problem = await _log_health(docker)
            if must_use_docker or docker_problem is None:
                docker.storage.artifacts.discard_leftovers()
                return Choice(docker, own_files)
            await docker.aclose()

    bubblewrap = BubblewrapBackend(home, own_files)
    await _log_health(bubblewrap)
    bubblewrap.storage.artifacts.discard_leftovers()
    if wanted == "auto" and docker_problem:
        fixes = [fix for fix in docker_problem.fixes if not isinstance(fix, UseBubblewrap)]
        passed_over = BackendUnavailableError(docker_problem.message, docker_problem.advice, fixes=fixes)
    else:
        passed_over = BackendUnavailableError(
            f'{home.config} says backend = "bubblewrap".',
            "To use Docker, remove that line and run `boxd shutdown`; for a service, `boxd service install` instead.",
        )
    return Choice(bubblewrap, own_files, passed_over)


async def choose_for_service(wanted: str, home: Home, *, is_system: bool, note: Callable[[str], None]) -> ServiceChoice:
    """Choose the backend of a service, or raise BackendUnavailableError. `note` is told if one is passed over.

    `wanted` may be `auto`, but a service never has that setting, because at boot an engine may start later than it.
    """
    from boxd.backends.docker import check_engine, group_of_socket

    if wanted != BackendName.BUBBLEWRAP:
        try:
            socket = await check_engine()
        except BackendUnavailableError as error:
            if _must_use_docker(wanted, home):
                raise BackendUnavailableError(error.message, "Start Docker, or pass --backend bubblewrap.") from None
            note(f"Docker is not used. {error.message}")
        else:
            if not is_system:
                return ServiceChoice(BackendName.DOCKER)
            return ServiceChoice(BackendName.DOCKER, (group_of_socket(socket),), ("docker.service",))

    if not shutil.which("bwrap"):
        raise BackendUnavailableError(
            "bubblewrap is not installed.", "Install it, like `sudo apt-get install bubblewrap`."
        )
    return ServiceChoice(BackendName.BUBBLEWRAP)


def _must_use_docker(wanted: str, home: Home) -> bool:
    """Once `auto` has used Docker, an engine that is down is an error, and never a quiet change to a weaker sandbox."""
    if wanted == "auto":
        return _docker_mark(home).exists()
    return wanted == BackendName.DOCKER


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
