"""Makes a backup of a home, whose daemon may be running."""

import contextlib
import hashlib
import io
import json
import os
import tarfile
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from boxd import __version__
from boxd.backends.local import volume_files
from boxd.backup import layout
from boxd.backup.database_copy import copy_database
from boxd.backup.home_packing import HomePacker, Omissions
from boxd.errors import InvalidRequestError, NotFoundError
from boxd.model.bundle import ARCHIVE, BUNDLES
from boxd.store import DamagedRecord, Store
from boxd.store.database import DATABASE_NAME, sync_directory

# HOMEs are mostly caches that are compressed already, so more effort would gain little.
_COMPRESSION_LEVEL = 1


@dataclass(frozen=True)
class BackupReport:
    """What went into a backup."""

    homes: int
    omissions: Omissions
    damaged: list[DamagedRecord]


@dataclass(frozen=True)
class _KeptHome:
    """A HOME that is to go into a backup."""

    # The directory of its record, in today's layout.
    directory: Path
    # Where its files are now.
    files: Path
    # None if its record is damaged.
    path_in_a_sandbox: str | None
    labels: dict[str, str | None]


def save_backup(state: Path, config: Path, file: Path) -> BackupReport:
    """Write a backup that only its owner can read. `file` is replaced once the new one is whole and on the disk."""
    target = file.resolve()
    if target.is_relative_to(state):
        raise InvalidRequestError(f"{file} is inside boxd's own state.", "Choose a place outside it.")
    if target.exists() and not target.is_file():
        raise InvalidRequestError(f"{file} is not a plain file.", "Name the file to write, or - for stdout.")

    with tempfile.TemporaryDirectory(prefix=".boxd-backup-", dir=target.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.touch(mode=0o600)
        with draft.open("wb") as output:
            report = write_backup(state, config, output, Path(scratch))
            output.flush()
            os.fsync(output.fileno())
        draft.replace(target)
    sync_directory(target.parent)
    return report


def write_backup(state: Path, config: Path | None, output: IO[bytes], scratch: Path) -> BackupReport:
    """Write the archive of a state directory. `scratch` is a private directory for temporary copies."""
    if not (state / DATABASE_NAME).exists():
        raise NotFoundError(
            f"There is no database in {state}.", "For the system's service add --system, or set BOXD_HOME."
        )
    database = scratch / DATABASE_NAME
    damaged = copy_database(state, database)

    omissions = Omissions()
    homes = _find_homes(state / layout.HOMES)
    with tarfile.open(name="", fileobj=output, mode="w:gz", compresslevel=_COMPRESSION_LEVEL) as archive:
        manifest = {"format": layout.FORMAT, "version": __version__, "created_at": time.time()}
        _add_bytes(archive, layout.MANIFEST, json.dumps(manifest).encode())
        archive.add(database, DATABASE_NAME)
        if config and config.exists():
            _add_bytes(archive, layout.CONFIG, config.read_bytes())

        _add_bundles(archive, state, database, omissions)
        for home in homes:
            _add_home(archive, home, scratch, omissions)
        _add_bytes(archive, layout.END, json.dumps({"left_out": len(omissions.left_out)}).encode())
    return BackupReport(len(homes), omissions, damaged)


def _find_homes(homes: Path) -> list[_KeptHome]:
    directories: list[Path] = []
    for folder in volume_files.group_folders(homes):
        # A running daemon removes a folder that has become empty.
        with contextlib.suppress(FileNotFoundError):
            directories += folder.iterdir()

    found = {}
    # People make a backup before they upgrade, when no daemon of this release has moved the HOMEs yet.
    for files, directory in volume_files.volumes_of_the_first_layout(homes).items():
        found[directory] = _KeptHome(directory, files, volume_files.PATH_OF_THE_FIRST_LAYOUT, {})
    for directory in directories:
        files = volume_files.files_of(directory)
        if files.is_dir():
            record = volume_files.read_record(directory)
            labels = dict(record.labels) if record else {}
            found[directory] = _KeptHome(directory, files, record.path if record else None, labels)
    return [found[directory] for directory in sorted(found)]


def _add_bundles(archive: tarfile.TarFile, state: Path, database: Path, omissions: Omissions) -> None:
    """Add the archive of each bundle that a server in the copy of the database has."""
    with contextlib.closing(Store(database)) as store:
        digests = {spec.box.bundle for spec in store.snapshot.servers.values() if spec.box.bundle}
    for digest in sorted(digests):
        name = f"{BUNDLES}/{digest}/{ARCHIVE}"
        # A server whose bundle is missing says so when it starts, and must not stand in the way of a backup.
        with contextlib.suppress(FileNotFoundError), (state / name).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() == digest:
                archive.add(state / name, name)
            else:
                # A restore would refuse the whole backup for it.
                omissions.left_out.append(f"the bundle {digest}, which is damaged (`boxd bundle FILE` mends it)")


def _add_home(archive: tarfile.TarFile, home: _KeptHome, scratch: Path, omissions: Omissions) -> None:
    top = f"{layout.HOMES}/{home.directory.parent.name}/{home.directory.name}"
    record = {"path": home.path_in_a_sandbox, "labels": home.labels}
    _add_bytes(archive, f"{top}/{layout.RECORD}", json.dumps(record).encode())

    owner = home.labels.get("server") or home.directory.name
    if home.labels.get("agent"):
        owner += f", for the agent {home.labels['agent']}"
    HomePacker(archive, f"{top}/{layout.FILES}", owner, scratch, omissions).pack(home.files)


def _add_bytes(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(content)
    member.mode = 0o600
    member.mtime = int(time.time())
    archive.addfile(member, io.BytesIO(content))
