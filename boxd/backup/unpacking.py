"""Checks a backup by unpacking all of it into a new directory, in the layout of a daemon's state.

The archive is not trusted. An entry is made only in a directory that this code has made, and never where something is
already. So no name and no link leads anywhere else. No owner is taken from it, and no setuid bit.
"""

import contextlib
import gzip
import hashlib
import json
import os
import re
import shutil
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from boxd.backends import HOMES
from boxd.backends.local import users, volume_files
from boxd.backup import layout
from boxd.backup.database_copy import drop_unsafe_bindings
from boxd.errors import DamagedError, InvalidRequestError, MessageTooLargeError
from boxd.model.bundle import ARCHIVE, BUNDLES, DIGEST, FILES
from boxd.policy import acl
from boxd.policy.bundle_archive import unpack_bundle
from boxd.store import DamagedRecord, Store
from boxd.store.database import DATABASE_NAME

_VOLUME_MEMBER = re.compile(
    rf"{layout.HOMES}/(?P<group>[a-z0-9-]{{1,100}})/(?P<name>[a-z0-9-]{{1,100}})/(?P<rest>.+)", re.DOTALL
)
_BUNDLE_MEMBER = re.compile(rf"{BUNDLES}/(?P<digest>{DIGEST.pattern})/{re.escape(ARCHIVE)}")
# The limit under which a bundle was stored is not known here. A start holds it to the one that is then in force.
_MAX_BUNDLE_MB = 16384
_MAX_JSON_BYTES = 2**20
_PIECE_BYTES = 2**20


@dataclass(frozen=True)
class BackupContents:
    """What a backup has in it."""

    created_at: float
    servers: int
    agents: int
    secrets: int
    tokens: int
    homes: int
    # How many files of the HOMEs could not be copied into it.
    left_out: int
    # The records that were damaged already when it was made.
    damaged: list[DamagedRecord]


def unpack(backup: IO[bytes], name: str, target: Path) -> BackupContents:
    """Unpack a backup into the empty directory `target`, and migrate its database. `name` is for errors."""
    unpacker = _Unpacker(target)
    try:
        with gzip.GzipFile(fileobj=backup, mode="rb") as plain:
            with tarfile.open(fileobj=plain, mode="r|") as archive:
                for member in archive:
                    unpacker.take(archive, member)
            # The checksum is at the very end.
            while plain.read(_PIECE_BYTES):
                pass
        unpacker.finish()
        with contextlib.closing(Store(target / DATABASE_NAME)) as store:
            snapshot = store.snapshot
            damaged = store.damaged()
        drop_unsafe_bindings(target / DATABASE_NAME)
    except DamagedError:
        raise _unusable_error(name, "its database cannot be read") from None
    except (gzip.BadGzipFile, zlib.error, tarfile.TarError, EOFError, ValueError, OverflowError) as error:
        raise _unusable_error(name, error) from None
    except (FileExistsError, IsADirectoryError):
        raise _unusable_error(name, "it has two entries of one name") from None

    return BackupContents(
        created_at=unpacker.created_at or 0,
        servers=len(snapshot.servers),
        agents=len(snapshot.agents),
        secrets=len(snapshot.secrets),
        tokens=len(snapshot.tokens),
        homes=len(unpacker.volumes),
        left_out=unpacker.left_out or 0,
        damaged=damaged,
    )


class _Unpacker:
    """Makes the files of one archive, entry by entry. It raises ValueError for one that no backup has."""

    def __init__(self, target: Path) -> None:
        self.created_at: float | None = None
        # None until the archive's last entry.
        self.left_out: int | None = None
        # The directory of each HOME's record.
        self.volumes: set[Path] = set()
        self._target = target
        self._uids: set[int] = set()
        # What has been made of the HOME that is being unpacked, by its name in the archive.
        self._directories: set[str] = set()
        self._files: set[str] = set()
        (target / layout.HOMES).mkdir()
        (target / BUNDLES).mkdir()

    def take(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        in_a_volume = _VOLUME_MEMBER.fullmatch(member.name)
        bundle = _BUNDLE_MEMBER.fullmatch(member.name)
        if self.created_at is None:
            self._take_manifest(archive, member)
        elif member.name in (DATABASE_NAME, layout.CONFIG):
            _write_file(archive, member, self._target / member.name, 0o600)
        elif member.name == layout.END:
            left_out = _read_object(archive, member).get("left_out")
            self.left_out = left_out if isinstance(left_out, int) else None
        elif bundle:
            self._take_bundle(archive, member, bundle["digest"])
        elif in_a_volume and in_a_volume["rest"] == layout.RECORD:
            self._begin_volume(member.name.removesuffix(f"/{layout.RECORD}"), _read_object(archive, member))
        elif in_a_volume and in_a_volume["rest"].partition("/")[0] == layout.FILES:
            self._take_entry(archive, member)
        else:
            raise _unexpected(member)

    def finish(self) -> None:
        database = self._target / DATABASE_NAME
        if self.left_out is None or not database.exists() or database.stat().st_size == 0:
            raise ValueError("it is not complete")

    def _take_manifest(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        if member.name != layout.MANIFEST:
            raise ValueError(f"it does not begin with {layout.MANIFEST}")
        manifest = _read_object(archive, member)
        if manifest.get("format") != layout.FORMAT:
            raise InvalidRequestError("That backup is in a newer format.", "Upgrade boxd. Nothing was changed.")
        created_at = manifest.get("created_at")
        if not isinstance(created_at, int | float) or not 0 <= created_at <= layout.LATEST_TIME:
            raise ValueError(f"its {layout.MANIFEST} has no time")
        self.created_at = created_at

    def _take_bundle(self, archive: tarfile.TarFile, member: tarfile.TarInfo, digest: str) -> None:
        path = self._target / member.name
        path.parent.mkdir()
        _write_file(archive, member, path, 0o644)
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                raise ValueError(f"its bundle {digest} has another SHA-256")
        try:
            unpack_bundle(path, path.with_name(FILES), _MAX_BUNDLE_MB)
        except (InvalidRequestError, MessageTooLargeError):
            raise _unexpected(member) from None

    def _begin_volume(self, name: str, record: dict[str, Any]) -> None:
        directory = self._target / name
        usual_path = f"{HOMES}/{directory.name}/{layout.FILES}"
        path = record.get("path") or usual_path
        # Any other path could cover a sandbox's own files.
        if path not in (usual_path, volume_files.PATH_OF_THE_FIRST_LAYOUT) or not _are_labels(record.get("labels")):
            raise ValueError(f"the record of {name} is not valid")

        volume_files.make_group_folder(directory.parent)
        directory.mkdir(mode=0o700)
        # The daemon gives the files to this user when their server next starts.
        uid = users.new_home_uid(taken=self._uids)
        self._uids.add(uid)
        volume_files.write_record(directory, volume_files.VolumeRecord(uid, path, record["labels"]))
        self.volumes.add(directory)
        self._directories = {name}
        self._files = set()

    def _take_entry(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        parent, _, own_name = member.name.rpartition("/")
        path = self._target / member.name
        is_the_top = path.parent in self.volumes
        if parent not in self._directories or own_name in ("", ".", "..") or (is_the_top and not member.isdir()):
            raise _unexpected(member)

        if member.isdir():
            path.mkdir(mode=0o700)
            # The daemon must be able to fill it now, and to delete it one day.
            path.chmod(member.mode & 0o777 | 0o700)
            self._directories.add(member.name)
            if is_the_top:
                _keep_readable(path)
        elif member.isreg():
            _write_file(archive, member, path, member.mode & 0o777)
            os.utime(path, (member.mtime, member.mtime))
            self._files.add(member.name)
        elif member.issym() and member.linkname:
            path.symlink_to(member.linkname)
        elif member.islnk() and member.linkname in self._files:
            os.link(self._target / member.linkname, path)
        else:
            raise _unexpected(member)


def _are_labels(value: object) -> bool:
    # Labels are stored beside these two keys, and must not take their place.
    if not isinstance(value, dict) or "uid" in value or "path" in value:
        return False
    return all(isinstance(label, str | None) for label in value.values())


def _keep_readable(top: Path) -> None:
    """Let a daemon that is not root go on reading these files once it has given them to their server's user."""
    if os.geteuid() != 0:
        with contextlib.suppress(OSError):
            acl.make_new_files_readable(top)


def _write_file(archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path, mode: int) -> None:
    with _content_of(archive, member) as content, path.open("xb") as file:
        shutil.copyfileobj(content, file, _PIECE_BYTES)
        os.fchmod(file.fileno(), mode)


def _read_object(archive: tarfile.TarFile, member: tarfile.TarInfo) -> dict[str, Any]:
    with _content_of(archive, member) as content, contextlib.suppress(RecursionError):
        value = json.loads(content.read(_MAX_JSON_BYTES))
        if isinstance(value, dict):
            return value
    raise _unexpected(member)


def _content_of(archive: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    content = archive.extractfile(member) if member.isreg() and not member.issparse() else None
    if content is None:
        raise _unexpected(member)
    return content


def _unexpected(member: tarfile.TarInfo) -> ValueError:
    return ValueError(f"its entry {member.name[:200]!r} is not one that `boxd backup` writes")


def _unusable_error(name: str, cause: object) -> DamagedError:
    return DamagedError(f"{name} is damaged, or is not a backup: {cause}.", "Use another. Nothing was changed.")
