"""Chooses the backend when the daemon starts."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from boxd.backends import Backend
from boxd.backends.bubblewrap import BubblewrapBackend
from boxd.backends.docker import DockerBackend, engine_socket
from boxd.diagnostics import UseBubblewrap
from boxd.errors import BackendUnavailableError, BoxdError
from boxd.model.config import Config
from boxd.model.home import Home

logger = logging.getLogger("boxd")


@dataclass(frozen=True)
class Choice:
    backend: Backend
    # What no server may be given.
    own_files: list[Path]
    # Why Docker is not in use.
    passed_over: BoxdError | None = None


async def choose_backend(home: Home, config: Callable[[], Config]) -> Choice:
    wanted, directory = config().backend, home.state / "sessions"
    # Once `auto` has used Docker, an engine that is down is an error, and never a quiet change to a weaker sandbox.
    mark = home.state / "used-docker"
    own_files, refusal = home.own_files, None
    try:
        own_files.append(engine_socket())
    except BackendUnavailableError as error:
        if wanted == "docker" or (wanted == "auto" and mark.exists()):
            raise
        refusal = error
    if wanted != "bubblewrap" and not refusal:
        docker = DockerBackend(own_files[-1], directory, home.id, config, mark.touch, own_files)
        refusal = await _refusal(docker)
        if not refusal or wanted == "docker" or mark.exists():
            return Choice(docker, own_files)
        await docker.close()
    bubblewrap = BubblewrapBackend(directory, home.id, own_files)
    await _refusal(bubblewrap)
    if wanted == "auto" and refusal:
        fixes = [fix for fix in refusal.fixes if not isinstance(fix, UseBubblewrap)]
        passed_over = BackendUnavailableError(refusal.message, refusal.advice, fixes=fixes)
    else:
        passed_over = BackendUnavailableError(
            f'{home.config} says backend = "bubblewrap".',
            "To use Docker, remove that line and run `boxd shutdown`; for a service, `boxd service install` instead.",
        )
    return Choice(bubblewrap, own_files, passed_over)


async def _refusal(backend: Backend) -> BackendUnavailableError | None:
    try:
        facts = await backend.check()
    except BoxdError as error:  # It may work later. Until then /readyz and every start say so.
        logger.warning("Cannot use %s. %s %s", backend.name, error.message, error.hint)
        return BackendUnavailableError(error.message, error.advice, fixes=error.fixes)
    logger.info("Using %s %s, with limits enforced by %s", backend.name, facts["version"], facts["limits"])
    return None
