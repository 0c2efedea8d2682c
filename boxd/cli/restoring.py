"""The steps of `boxd restore`: checking a backup, asking, and having it put in place."""

import asyncio
import contextlib
import os
import pwd
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from typer import Exit

from boxd.backup import layout, swapping
from boxd.backup.database_copy import RestoredTokens, drop_revoked_tokens
from boxd.backup.unpacking import BackupContents, unpack
from boxd.backup.writing import write_backup
from boxd.cli import output
from boxd.client import Address, BoxError, request
from boxd.errors import ConflictError, InvalidRequestError
from boxd.model.home import Home
from boxd.store.database import DATABASE_NAME
from boxd.store.home_lock import HomeLock

_RESTART_WAIT_SEC = 120
_RESTART_POLL_SEC = 0.05
_UNAVAILABLE = "daemon_unavailable"


def _ask_the_daemon(home: Home, method: str, path: str) -> Any:
    """Make a request of that home's daemon. None is started for it."""
    return asyncio.run(request(Address(socket=home.socket, url=None, token=None), method, path))


def find_policy_file(home: Home) -> Path:
    """Give the home's boxd.toml, or the other file that its daemon was started with."""
    try:
        return Path(_ask_the_daemon(home, "GET", "/v1/daemon")["config"])
    except BoxError:
        return home.config


def have_deleted_database_rewritten(home: Home) -> None:
    """If a daemon runs whose database was deleted, have it write that again from its memory."""
    with contextlib.suppress(BoxError):
        _ask_the_daemon(home, "GET", "/readyz")


def restore_home(home: Home, file: Path, *, asks: bool, dry_run: bool) -> None:
    """Restore a backup, or the directory in which an earlier restore has kept what it replaced."""
    # The database is to be kept, and it says which tokens were revoked.
    have_deleted_database_rewritten(home)
    has_state = (home.state / DATABASE_NAME).exists() or any((home.state / layout.HOMES).glob("*"))
    replaced_before = swapping.replaced_directories(home.state)

    with _opened(file) as backup:
        _become_the_daemons_user(home)
        with swapping.draft_directory(home.state) as draft:
            contents = unpack(backup, str(file), draft)
            _describe(contents, drop_revoked_tokens(draft / DATABASE_NAME, home.state))
            _compare_policy(draft / layout.CONFIG, find_policy_file(home), file)
            if dry_run:
                output.note("The backup can be restored. Nothing was changed.")
                return
            question = "Stop every server, and replace all that is saved and the kept HOMEs?"
            if asks and has_state and not output.confirm_on_terminal(question):
                output.note("Nothing was changed.")
                raise Exit(1)

            swapping.decide(draft)
            _put_in_place(home)

    output.note("Restored.")
    for kept in swapping.replaced_directories(home.state) - replaced_before:
        output.note(f"What it replaced is in {kept}. `boxd restore` takes that too.")
        output.note("Delete it once all is well. That may take sudo, since a HOME can belong to a user of its own.")


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[IO[bytes]]:
    if str(file) == "-":
        yield sys.stdin.buffer
    elif file.is_dir():
        with tempfile.TemporaryFile(dir=file) as archive:
            with tempfile.TemporaryDirectory(dir=file) as scratch:
                left_out = write_backup(file, None, archive, Path(scratch)).omissions.left_out
            if left_out:
                raise InvalidRequestError(f"Cannot copy {left_out[0]}.", "Use sudo. Nothing was changed.")
            archive.seek(0)
            yield archive
    else:
        with file.open("rb") as backup:
            yield backup


def _become_the_daemons_user(home: Home) -> None:
    """Under sudo, go on as the owner of the home. The daemon could not use files of root's."""
    os.umask(0o022)
    owner = next(folder for folder in (home.state, *home.state.parents) if folder.exists()).stat()
    if os.geteuid() != 0 or owner.st_uid == 0:
        return
    try:
        os.initgroups(pwd.getpwuid(owner.st_uid).pw_name, owner.st_gid)
    except KeyError:
        os.setgroups([])
    os.setgid(owner.st_gid)
    os.setuid(owner.st_uid)


def _describe(contents: BackupContents, tokens: RestoredTokens) -> None:
    output.note(
        f"The backup is from {output.format_time(contents.created_at)}. It has servers: {contents.servers}, agents: "
        f"{contents.agents}, secrets: {contents.secrets}, tokens: {contents.tokens}, kept HOMEs: {contents.homes}."
    )
    if contents.left_out:
        output.warning(f"Files that were left out when it was made: {contents.left_out}.")
    for record in contents.damaged:
        output.warning(f"In the backup: {record.error().message}")
    if tokens.dropped:
        output.note(f"These tokens were revoked since, and stay so: {output.one_line(', '.join(tokens.dropped))}.")
    if tokens.unknown:
        output.warning(
            f"Tokens of the backup that this home has no record of: {len(tokens.unknown)}. Any that has not expired "
            "will be valid, even if it was revoked since. Look through `boxd token ls` afterwards."
        )


def _compare_policy(backed_up: Path, policy: Path, file: Path) -> None:
    """A restore never changes the policy, which is the operator's own file."""
    if not backed_up.exists():
        return
    with contextlib.suppress(OSError):
        if backed_up.read_bytes() == policy.read_bytes():
            return
    command = shlex.join(["tar", "-xzOf", str(file), layout.CONFIG])
    output.warning(f"The backup's policy differs from {policy}, which stays as it is. `{command}` prints it.")


def _put_in_place(home: Home) -> None:
    """Finish a restore that is decided. If a daemon runs, it does so, and this waits until it serves again."""
    deadline = time.monotonic() + _RESTART_WAIT_SEC
    has_asked = False
    while time.monotonic() < deadline:
        is_decided = swapping.is_decided(home.state)
        try:
            # The daemon is asked first, since one whose state was deleted has no lock to be seen.
            if is_decided and not has_asked:
                _ask_the_daemon(home, "POST", "/v1/daemon/restore")
                has_asked = True
            elif not is_decided:
                _ask_the_daemon(home, "GET", "/healthz")
                return
        except BoxError as error:
            if error.code != _UNAVAILABLE and swapping.is_decided(home.state):
                swapping.withdraw(home.state)
                raise

        # No daemon has the lock if none runs, or if it has failed to start again.
        with contextlib.suppress(ConflictError), HomeLock(home):
            swapping.finish_restore(home.state)
            if has_asked:
                output.warning("The daemon has stopped. Look at its output, and start it again.")
            return
        time.sleep(_RESTART_POLL_SEC)

    raise BoxError(
        _UNAVAILABLE, "run", "The daemon has not come back yet.", "Look at its output. Its next start has the backup."
    )
