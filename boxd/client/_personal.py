"""Starts a personal daemon: one that runs as the user, and that the first client to need it starts."""

import asyncio
import contextlib
import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import IO, TypeVar

from ._errors import error_from_json, unavailable

T = TypeVar("T")

_START_TIMEOUT_SEC = 90
_RETRY_SEC = 0.02
# The daemon outlives this client and serves others, so it gets only what it needs, and none of the client's keys.
_DAEMON_VARIABLE = re.compile(
    r"HOME|PATH|USER|LOGNAME|LANG|LC_\w+|TMPDIR|PYTHONPATH|PYTHONUSERBASE|LD_LIBRARY_PATH|NETRC"
    r"|(XDG|DOCKER|NVM|ASDF|MISE|VOLTA|UV|PIP|OTEL)_\w+|(?i:npm_config_.+|\w+_proxy)"
    r"|NODEJS_ORG_MIRROR|FNM_(DIR|NODE_DIST_MIRROR)|N_(PREFIX|NODE_MIRROR)|(PYENV|NODENV)_ROOT"
    r"|SSL_CERT_FILE|(REQUESTS|CURL)_CA_BUNDLE|NODE_EXTRA_CA_CERTS|GIT_SSL_CAINFO"
)


def bundled_daemon_version() -> str | None:
    """Return the version of the daemon that is installed with this client. `boxd_client` comes without one."""
    if __package__ != "boxd.client":
        return None
    return getattr(sys.modules["boxd"], "__version__", None)


def daemon_environment() -> dict[str, str]:
    """Return the variables of this process's environment that a daemon which it starts should inherit."""
    used_by_npm = _variables_in_npmrc()
    return {
        name: value for name, value in os.environ.items() if _DAEMON_VARIABLE.fullmatch(name) or name in used_by_npm
    }


def _variables_in_npmrc() -> set[str]:
    """Return the variables that the user's npm settings refer to, as in `_authToken=${NPM_TOKEN}`.

    The daemon fills in their values when it installs a package.
    """
    # npm ignores the case of its variables' names.
    environment = {name.lower(): value for name, value in os.environ.items() if value}
    user_config = environment.get("npm_config_userconfig", "~/.npmrc")
    global_config = environment.get("npm_config_globalconfig", "")

    names: set[str] = set()
    for path in (user_config, global_config):
        try:
            text = Path(os.path.expanduser(path)).read_text(encoding="utf-8-sig", errors="replace")
        except OSError:
            continue
        for line in text.splitlines():
            is_comment = line.lstrip().startswith(("#", ";"))
            if not is_comment:
                names.update(re.findall(r"\$\{(\w+)\??\}", line))
    return names


def can_start_daemon(home: Path) -> bool:
    """Return whether a daemon is installed, and this user may run it in `home`."""
    if not bundled_daemon_version() and not shutil.which("boxd"):
        return False
    # A home that another user owns is a service's. Our daemon would leave files there that the service cannot open.
    return not home.exists() or home.stat().st_uid == os.geteuid()


async def start_daemon(home: Path, connect: Callable[[], Awaitable[T]]) -> T:
    """Start a daemon in `home`, and return the result of `connect` once it answers.

    When many clients arrive together, a lock ensures that only one of them starts it.
    """
    log = home / "daemon.log"
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (home / "start.lock").open("w") as lock:
            async with asyncio.timeout(_START_TIMEOUT_SEC):
                await _acquire_lock(lock)
                return await _start_and_connect(home, log, connect)
    except TimeoutError:
        raise unavailable(f"The daemon did not start in {_START_TIMEOUT_SEC} s.", f"Its output is in {log}.") from None
    except OSError as error:
        message = f"Cannot start a daemon in {home}: {error.strerror}."
        raise unavailable(message, "Set BOXD_HOME to a directory that you own.") from None


async def _acquire_lock(file: IO[str]) -> None:
    # A blocking `flock` could not be cancelled or time out, so this polls.
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            await asyncio.sleep(_RETRY_SEC)


async def _start_and_connect(home: Path, log: Path, connect: Callable[[], Awaitable[T]]) -> T:
    """Keep starting a daemon until `connect` succeeds. systemd is asked only the first time."""
    is_first_attempt = True
    while True:
        # BlockingIOError means that a daemon listens and its queue of connections is full, so none need be started.
        with contextlib.suppress(BlockingIOError):
            # The client that held the lock before this one may have started the daemon already.
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
                return await connect()

            started_by_systemd = is_first_attempt and await _start_user_service(home)
            if not started_by_systemd:
                await _spawn_daemon(log)
            is_first_attempt = False
        await asyncio.sleep(_RETRY_SEC)


async def _start_user_service(home: Path) -> bool:
    """If the daemon of this home is a systemd user service, start that service. Return whether it was started.

    A personal daemon would otherwise take the service's place, and keep it from starting.
    """
    if not (home / "systemd").exists():
        return False

    argv = ("systemctl", "--user", "start", "boxd")
    env = {"XDG_RUNTIME_DIR": f"/run/user/{os.geteuid()}", **os.environ}
    try:
        systemctl = await asyncio.to_thread(subprocess.run, argv, env=env, input=b"", capture_output=True)
    except FileNotFoundError:
        return False
    return systemctl.returncode == 0


async def _spawn_daemon(log: Path) -> None:
    """Run `boxd serve --personal`, and wait for its report of whether the daemon has started."""
    env = daemon_environment()
    configured_home = os.environ.get("BOXD_HOME")
    if configured_home:
        env["BOXD_HOME"] = os.path.abspath(configured_home)

    with log.open("ab") as log_file:
        # An MCP client that stops a server kills its session and its descendants, so the daemon must be in neither.
        starter = subprocess.Popen(
            [*_boxd_command(), "serve", "--personal"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log_file,
            env=env,
            cwd="/",
            start_new_session=True,
        )
    report, _ = await asyncio.to_thread(starter.communicate, timeout=_START_TIMEOUT_SEC + 1)

    try:
        error = json.loads(report)["error"]
    except ValueError:
        raise unavailable("The daemon failed as it started.", f"Its output is in {log}.") from None
    # A conflict means that another daemon is just starting or just exiting, so the caller tries again.
    if error and error["code"] != "conflict":
        raise error_from_json(error)


def _boxd_command() -> list[str]:
    if bundled_daemon_version():
        return [sys.executable, "-P", "-m", "boxd"]
    return [os.path.abspath(shutil.which("boxd") or "")]
