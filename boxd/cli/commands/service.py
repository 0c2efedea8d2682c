"""`boxd service install`."""

import asyncio
import contextlib
import os
import re
import shutil
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import platformdirs
import typer

from boxd.cli import output, systemd, units
from boxd.cli.commands import daemon
from boxd.cli.commands.run import DAEMON_VARIABLES
from boxd.cli.connection import ask
from boxd.cli.files import edit_config, replace_text
from boxd.client import BoxError
from boxd.client._errors import from_json
from boxd.client._personal import daemons_variables
from boxd.errors import BackendUnavailableError, ConflictError, ForbiddenError, InvalidRequestError
from boxd.model.config import read_config
from boxd.model.home import Home

app = typer.Typer(help="Run the daemon under systemd.", no_args_is_help=True)


class Backend(StrEnum):
    DOCKER = "docker"
    BUBBLEWRAP = "bubblewrap"


@app.command()
def install(
    user: Annotated[bool, typer.Option("--user", help="A service of your own, instead of the system's.")] = False,
    backend: Annotated[Backend | None, typer.Option(help="By default boxd.toml's, or Docker if it answers.")] = None,
    start: Annotated[bool, typer.Option("--start/--no-start", help="Also start it, or restart it.")] = True,
) -> None:
    """Set up the service, enable it and start it. Run this again after an upgrade."""
    if not user and os.geteuid():
        raise ForbiddenError("The system's service is installed by root.", "Use sudo, or pass --user for your own.")
    home, systemctl = Home.find() if user else Home.system(), ("systemctl", *["--user"] * user)
    unit = platformdirs.user_config_path("systemd") / "user/boxd.service" if user else systemd.SYSTEM_UNIT
    if unit.exists() and not units.is_ours(unit):
        raise ConflictError(f"{unit} was not written by boxd, so it is left as it is.", "Move it away first.")
    if start:
        systemd.run(*systemctl, "show-environment", hint="systemd must be running. --no-start only writes the files.")
    chosen, engine = _choose(backend, home)
    os.umask(0o022)
    env = {
        name: value
        for name in ("DOCKER_HOST", *(DAEMON_VARIABLES.values() if user else ()))
        if (value := os.environ.get(name))
    }
    env |= {name: os.path.abspath(env[name]) for name in DAEMON_VARIABLES.values() if name in env}
    # From here on, and in the unit's own reloads, it is this daemon that is meant.
    url = os.environ["BOXD_URL"] = f"unix://{home.socket}"
    if user:
        drop_in = units.user_drop_in(env | {"BOXD_URL": url}, home.variables)
        _keep_variables(home.variables)
        home.socket.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        replace_text(
            home.socket.with_name("systemd"), "While this file is here, clients have systemd start the daemon.\n"
        )
    else:
        drop_in = units.system_drop_in(engine, env)
        _set_up_the_system(home)
    edit_config(home.config, lambda document: document.update(backend=chosen.value))
    replace_text(unit, units.unit(user=user))
    replace_text(Path(f"{unit}.d/10-installation.conf"), drop_in)
    if not user:
        systemd.write_roots()
    systemd.run(*systemctl, "enable", *["--no-reload"] * (not start), "boxd")
    output.note(f"Installed {unit}, with the {chosen} backend. Its policy is {home.config}.")
    if start:
        _start(systemctl, home)
        output.note(
            "It is running. To keep it running after you log out, run `loginctl enable-linger`."
            if user
            else "It is running. To make a user its admin, run `sudo usermod -aG boxd USER`."
        )


def _choose(asked: Backend | None, home: Home) -> tuple[Backend, Path | None]:
    """The backend, and the engine's socket. A service never has `auto`: at boot the engine may be slower than it."""
    from boxd.backends.docker.engine import Engine, engine_socket

    wanted = asked or read_config(home.config, required=False).backend
    if wanted != "bubblewrap":
        try:
            with contextlib.closing(Engine(socket := engine_socket())) as engine:
                asyncio.run(engine.describe())
            return Backend.DOCKER, socket
        except BackendUnavailableError as error:
            if wanted == "docker" or (home.state / "used-docker").exists():
                raise BackendUnavailableError(error.message, "Start Docker, or pass --backend bubblewrap.") from None
            output.note(f"Docker is not used. {error.message}")
    if not shutil.which("bwrap"):
        raise BackendUnavailableError(
            "bubblewrap is not installed.", "Install it, like `sudo apt-get install bubblewrap`."
        )
    return Backend.BUBBLEWRAP, None


def _keep_variables(file: Path) -> None:
    """Those that a personal daemon would get. Without them, installs would go past the user's index and proxy."""
    if not file.exists():
        own = re.compile(r"HOME|USER|LOGNAME|TMPDIR|XDG_\w+|DOCKER_HOST")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(mode=0o600)
        kept = {name: value for name, value in daemons_variables().items() if not own.fullmatch(name)}
        replace_text(file, units.variables_file(kept))
    output.note(f"Its PATH, proxy and index settings are in {file}.")


def _set_up_the_system(home: Home) -> None:
    systemd.run("systemd-sysusers", "--inline", f'u boxd - "boxd" {home.state.parent}')
    if not home.config.exists():
        replace_text(home.config, "")
        shutil.chown(home.config, group="boxd")
        home.config.chmod(0o640)  # It may come to hold an index's password.
    edit_config(home.config, lambda document: document.setdefault("socket_group", "boxd"))


def _start(systemctl: tuple[str, ...], home: Home) -> None:
    if home.socket.exists() and systemd.run(*systemctl, "is-active", "boxd", check=False) is None:
        with contextlib.suppress(BoxError):  # A personal daemon has this home. If none answers, it has died.
            daemon.shutdown()
    systemd.run(*systemctl, "daemon-reload")
    if systemd.run(*systemctl, "restart", "boxd", check=False) is None:
        journal = ("journalctl", *systemctl[1:], "--unit=boxd")
        log = systemd.run(*journal, "--lines=15", "--output=cat", check=False) or ""
        raise InvalidRequestError("The service did not start.", f"`{' '.join(journal)}` has the reason.", log=log)
    if failure := ask("GET", "/v1/daemon")["backend"].get("error"):
        raise from_json(failure)
