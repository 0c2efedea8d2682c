"""The commands `backup` and `restore`. They work on the files of a daemon on this machine.

`boxd.backup` is imported only when one of them runs, since it loads the store.
"""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from boxd.cli import output
from boxd.cli.connection import find_daemon
from boxd.errors import InvalidRequestError
from boxd.model.home import Home

System = Annotated[bool, Option("--system", help="Use the files of the system's service.")]

_MAX_FILES_NAMED = 20


def backup(
    file: Annotated[
        Path, Argument(metavar="FILE", help="Where to write it, or - for stdout.", allow_dash=True, readable=False)
    ],
    system: System = False,
) -> None:
    """Copy the database, with its secrets, and the kept HOMEs into one file. Exits with 1 if it lacks anything."""
    from boxd.backup.writing import save_backup, write_backup
    from boxd.cli.restoring import find_policy_file, have_deleted_database_rewritten

    home = _find_home(system=system)
    config = find_policy_file(home)
    have_deleted_database_rewritten(home)

    with _explaining_file_errors("No backup was made."):
        if str(file) != "-":
            report = save_backup(home.state, config, file)
        elif sys.stdout.isatty():
            raise InvalidRequestError("A backup is not for a terminal.", "Name a file, or redirect the output.")
        else:
            with tempfile.TemporaryDirectory() as scratch:
                report = write_backup(home.state, config, sys.stdout.buffer, Path(scratch))

    _warn_of(report.omissions.changing, "It kept changing, so its copy may be a mixture of two versions")
    _warn_of(report.omissions.changing_databases, "This database kept changing, so its copy may be corrupt")
    _warn_of(report.omissions.left_out, "Left out")
    for record in report.damaged:
        output.warning(f"{record.error().message} So is its copy. Keep your earlier backups.")
    output.note(f"Backed up the database and the kept HOMEs ({report.homes}). The backup holds every key in the clear.")
    if report.omissions.left_out:
        advice = "" if os.geteuid() == 0 else " Root can read the files that a server has closed to others."
        output.note(f"It lacks what was left out above.{advice}")
    if report.omissions.left_out or report.omissions.changing_databases or report.damaged:
        raise Exit(1)


def restore(
    file: Annotated[Path, Argument(metavar="FILE", help="A backup, or - for stdin.", allow_dash=True, readable=False)],
    yes: Annotated[bool, Option("--yes", "-y", help="Replace what is there without asking.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the backup, and change nothing.")] = False,
    system: System = False,
) -> None:
    """Replace the database and the kept HOMEs with a backup's. A running daemon stops its servers and starts afresh."""
    from boxd.cli.restoring import restore_home

    home = _find_home(system=system)
    with _explaining_file_errors("Nothing was lost."):
        restore_home(home, file, asks=not yes and output.has_a_terminal(), dry_run=dry_run)


def _find_home(*, system: bool) -> Home:
    """The home of the daemon that other commands would use."""
    socket = find_daemon().socket
    if system or socket == Home.system().socket:
        return Home.system()
    if socket != Home.find().socket:
        raise InvalidRequestError(
            "This command works on the daemon's own files, and BOXD_URL does not say where those are.",
            "Run it on the daemon's machine without BOXD_URL, and with its BOXD_HOME or --system.",
        )
    return Home.find()


@contextlib.contextmanager
def _explaining_file_errors(outcome: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        advice = "Check the path, and that its disk has room."
        if isinstance(error, PermissionError):
            advice = "Check the path. For another user's daemon, or the system's service, use sudo."
        raise InvalidRequestError(f"{place}{error.strerror}.", f"{advice} {outcome}") from None


def _warn_of(files: list[str], what: str) -> None:
    for file in files[:_MAX_FILES_NAMED]:
        output.warning(f"{what}: {output.one_line(file)}")
    if len(files) > _MAX_FILES_NAMED:
        output.warning(f"The same holds for {len(files) - _MAX_FILES_NAMED} more.")
