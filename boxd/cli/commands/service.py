"""The `boxd service install` command, which sets the daemon up under systemd."""

import asyncio
import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import Annotated

import platformdirs
from typer import Option, Typer

from boxd.backends.registry import BACKEND_VARIABLES, BackendName, ServiceChoice, choose_for_service
from boxd.cli import output, systemd, units
from boxd.cli.commands import daemon
from boxd.cli.commands.run import DAEMON_VARIABLES
from boxd.cli.connection import ask
from boxd.cli.files import edit_config, replace_text
from boxd.client import BoxError, daemon_environment, error_from_json
from boxd.errors import ConflictError, ForbiddenError, InvalidRequestError
from boxd.model.config import read_config
from boxd.model.home import Home

app = Typer(help="Run the daemon under systemd.", no_args_is_help=True)

# systemd or the unit sets these for the service, so they are not copied from the user's shell.
_SET_BY_SYSTEMD = re.compile("|".join((r"HOME|USER|LOGNAME|TMPDIR|XDG_\w+", *BACKEND_VARIABLES)))


@app.command()
def install(
    user: Annotated[bool, Option("--user", help="A service of your own, instead of the system's.")] = False,
    backend: Annotated[BackendName | None, Option(help="By default boxd.toml's, or Docker if it answers.")] = None,
    start: Annotated[bool, Option("--start/--no-start", help="Also start it, or restart it.")] = True,
) -> None:
    """Set up the service, enable it and start it. Run this again after an upgrade."""
    if user:
        home = Home.find()
        unit = platformdirs.user_config_path("systemd") / "user/boxd.service"
        scope = ["--user"]
    elif os.geteuid() == 0:
        home = Home.system()
        unit = systemd.SYSTEM_UNIT
        scope = []
    else:
        raise ForbiddenError("The system's service is installed by root.", "Use sudo, or pass --user for your own.")

    if unit.exists() and not units.is_ours(unit):
        raise ConflictError(f"{unit} was not written by boxd, so it is left as it is.", "Move it away first.")
    if start:
        hint = "systemd must be running. --no-start only writes the files."
        systemd.run("systemctl", *scope, "show-environment", hint=hint)
    wanted = backend or read_config(home.config, required=False).backend
    chosen = asyncio.run(choose_for_service(wanted, home, is_system=not user, note=output.note))

    # From here on, every request of this command must go to the service.
    os.environ["BOXD_URL"] = f"unix://{home.socket}"
    _write_files(home, unit, chosen, user=user)
    enable_options = [] if start else ["--no-reload"]
    systemd.run("systemctl", *scope, "enable", *enable_options, "boxd")
    output.note(f"Installed {unit}, with the {chosen.name} backend. Its policy is {home.config}.")

    if start:
        _start(scope, home)
        if user:
            output.note("It is running. To keep it running after you log out, run `loginctl enable-linger`.")
        else:
            output.note("It is running. To make a user its admin, run `sudo usermod -aG boxd USER`.")


def _write_files(home: Home, unit: Path, backend: ServiceChoice, *, user: bool) -> None:
    """Write the unit, its drop-ins and the backend's name in boxd.toml."""
    os.umask(0o022)
    env = {name: os.environ[name] for name in BACKEND_VARIABLES if os.environ.get(name)}

    if user:
        for name in DAEMON_VARIABLES.values():
            if os.environ.get(name):
                env[name] = os.path.abspath(os.environ[name])
        # The unit reloads the daemon with a `boxd` command, which must reach this daemon and no other.
        env["BOXD_URL"] = os.environ["BOXD_URL"]
        drop_in = units.user_drop_in(env, home.variables)
        _set_up_for_user(home)
    else:
        drop_in = units.system_drop_in(backend, env)
        _set_up_for_system(home)

    edit_config(home.config, lambda document: document.update(backend=backend.name.value))
    replace_text(unit, units.unit(user=user))
    replace_text(Path(f"{unit}.d/10-installation.conf"), drop_in)
    if not user:
        systemd.write_roots()


def _set_up_for_user(home: Home) -> None:
    # The service gets the variables that a personal daemon would. Without them, installs would go past the user's index
    # and proxy.
    if not home.variables.exists():
        home.variables.parent.mkdir(parents=True, exist_ok=True)
        home.variables.touch(mode=0o600)
        kept = {name: value for name, value in daemon_environment().items() if not _SET_BY_SYSTEMD.fullmatch(name)}
        replace_text(home.variables, units.variables_file(kept))
    output.note(f"Its PATH, proxy and index settings are in {home.variables}.")

    home.socket.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    replace_text(home.socket.with_name("systemd"), "While this file is here, clients have systemd start the daemon.\n")


def _set_up_for_system(home: Home) -> None:
    systemd.run("systemd-sysusers", "--inline", f'u boxd - "boxd" {home.state.parent}')
    if not home.config.exists():
        replace_text(home.config, "")
        shutil.chown(home.config, group="boxd")
        home.config.chmod(0o640)  # It may come to hold an index's password.
    edit_config(home.config, lambda document: document.setdefault("socket_group", "boxd"))


def _start(scope: list[str], home: Home) -> None:
    """Start or restart the service, and raise unless its backend works. `scope` has `--user` for a user's service."""
    # A socket without an active service is a personal daemon's, which must make way.
    if home.socket.exists() and systemd.run("systemctl", *scope, "is-active", "boxd", check=False) is None:
        with contextlib.suppress(BoxError):  # If it does not answer, it has died.
            daemon.shutdown()

    systemd.run("systemctl", *scope, "daemon-reload")
    if systemd.run("systemctl", *scope, "restart", "boxd", check=False) is None:
        journal = ["journalctl", *scope, "--unit=boxd"]
        log = systemd.run(*journal, "--lines=15", "--output=cat", check=False) or ""
        raise InvalidRequestError("The service did not start.", f"`{' '.join(journal)}` has the reason.", log=log)

    failure = ask("GET", "/v1/daemon")["backend"].get("error")
    if failure:
        raise error_from_json(failure)
