"""Unpacks a bundle, which is a zip archive that nobody has vouched for.

Every name is checked before anything is written. Links are made last, and lead only inside. No owner and no mode is
taken from the archive, except that a file can be executable.
"""

import io
import posixpath
import re
import stat
import struct
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from boxd.errors import InvalidRequestError, MessageTooLargeError
from boxd.model.config import MEGABYTE

# Directories and links count as files.
MAX_FILES = 100_000
MAX_DEPTH = 64
MAX_PATH_BYTES = 1024
MAX_NAME_BYTES = 255
# The list of an archive's entries is read in one piece, before they can be counted.
_MAX_LIST_MB = 20
_PIECE_BYTES = 256 * 1024
_START_OF_AN_ENTRY = b"PK\x01\x02"
_QUOTED_CHARS = 100
_ENCRYPTED_FLAG = 0x1
_UTF_8_FLAG = 0x800
# zipfile unpacks the other methods without a bound on memory.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
# An archive that was made on Windows has no modes, so a program is also known by how it begins.
_STARTS_OF_PROGRAMS = (b"\x7fELF", b"#!")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:")
_ERRORS_OF_A_BROKEN_ARCHIVE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, ValueError, OverflowError)


def unpack_bundle(archive_path: Path, target: Path, max_mb: int) -> None:
    """Unpack an archive into the new directory `target`. This blocks. After an error, the caller removes `target`."""
    try:
        with _ArchiveFile(archive_path) as file, zipfile.ZipFile(file) as archive:
            _Unpacking(archive, target, max_mb).run(_list_contents(archive, max_mb))
    except (*_ERRORS_OF_A_BROKEN_ARCHIVE, NotImplementedError):
        raise unusable_bundle_error("it is damaged, or is not a zip archive") from None


def unusable_bundle_error(problem: str) -> InvalidRequestError:
    """Return the error for a bundle that is refused."""
    return InvalidRequestError(
        f"That bundle cannot be used: {problem}.", "Get another copy of it, or tell its author. Nothing was stored."
    )


def too_large_error(max_mb: int) -> MessageTooLargeError:
    """Return the error for a bundle that is too large, as an archive or unpacked."""
    return MessageTooLargeError(
        f"The bundle, packed or unpacked, is larger than limits.max_project_mb ({max_mb} MB).",
        "If you trust it, raise that limit in boxd.toml. Nothing was stored.",
        phase="policy",
    )


class _ArchiveFile(io.FileIO):
    """A file that refuses a list of too many entries, before zipfile makes an object of each."""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > _MAX_LIST_MB * MEGABYTE:
            raise unusable_bundle_error(f"its list of files is longer than {_MAX_LIST_MB} MB")
        content = super().read(size)
        # Only the list is read in a piece that is long enough to have so many.
        _check_count(content.count(_START_OF_AN_ENTRY))
        return content


@dataclass(frozen=True)
class _Contents:
    """What an archive holds, by paths that have been checked."""

    directories: set[str]
    # The plain files and the links.
    files: dict[str, zipfile.ZipInfo]


def _list_contents(archive: zipfile.ZipFile, max_mb: int) -> _Contents:
    members = archive.infolist()
    if sum(member.file_size for member in members) > max_mb * MEGABYTE:
        raise too_large_error(max_mb)

    directories: set[str] = set()
    files: dict[str, zipfile.ZipInfo] = {}
    for member in members:
        name = _name_of(member)
        path = _checked_path(name)
        if name.endswith("/") or stat.S_ISDIR(_mode_of(member)):
            directory = path
        else:
            _check_file(member, path)
            if path in files:
                raise _entry_error(path, "appears twice")
            files[path] = member
            directory = posixpath.dirname(path)

        while directory and directory not in directories:
            directories.add(directory)
            directory = posixpath.dirname(directory)
        _check_count(len(directories) + len(files))

    # This also keeps anything from being written through a link.
    clashes = directories & files.keys()
    if clashes:
        raise _entry_error(min(clashes), "is both a directory and a file")
    return _Contents(directories, files)


def _name_of(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & _UTF_8_FLAG:
        # Some programs write UTF-8 without saying so.
        try:
            name = name.encode("cp437").decode()
        except UnicodeError:
            name = member.filename
    return name.replace("\\", "/")


def _mode_of(member: zipfile.ZipInfo) -> int:
    return member.external_attr >> 16


def _checked_path(name: str) -> str:
    """Return an entry's path without `.` or doubled slashes. It is empty for the top directory."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if _ABSOLUTE.match(name) or ".." in parts:
        raise _entry_error(name, "leads out of the bundle")
    if len(parts) > MAX_DEPTH:
        raise _entry_error(name, f"is more than {MAX_DEPTH} directories deep")
    if len(name.encode()) > MAX_PATH_BYTES or any(len(part.encode()) > MAX_NAME_BYTES for part in parts):
        raise _entry_error(name, f"is too long: a path may have {MAX_PATH_BYTES} bytes, and a name {MAX_NAME_BYTES}")
    return "/".join(parts)


def _check_file(member: zipfile.ZipInfo, path: str) -> None:
    if not path:
        raise _entry_error(path, "has no name")
    if member.header_offset < 0:
        raise _entry_error(path, "is damaged")
    if stat.S_IFMT(_mode_of(member)) not in (0, stat.S_IFREG, stat.S_IFLNK):
        raise _entry_error(path, "is a device, a pipe or a socket")
    if member.flag_bits & _ENCRYPTED_FLAG:
        raise _entry_error(path, "is encrypted")
    if member.compress_type not in _METHODS:
        raise _entry_error(path, "is compressed with another method than deflate")


def _check_count(count: int) -> None:
    if count > MAX_FILES:
        raise unusable_bundle_error(f"it has more than {MAX_FILES} files and directories")


def _entry_error(name: str, problem: str) -> InvalidRequestError:
    return unusable_bundle_error(f"its entry {name[:_QUOTED_CHARS]!r} {problem}")


class _Unpacking:
    """The writing of one archive's files."""

    def __init__(self, archive: zipfile.ZipFile, target: Path, max_mb: int) -> None:
        self._archive = archive
        self._target = target
        self._max_mb = max_mb
        self._written_bytes = 0

    def run(self, contents: _Contents) -> None:
        self._target.mkdir()
        for directory in sorted(contents.directories):
            (self._target / directory).mkdir()

        links = {path for path, member in contents.files.items() if stat.S_ISLNK(_mode_of(member))}
        for path, member in contents.files.items():
            if path not in links:
                self._write_file(path, member)
        for path in links:
            self._make_link(path, contents.files[path])

    def _write_file(self, path: str, member: zipfile.ZipInfo) -> None:
        destination = self._target / path
        with self._archive.open(member) as source, destination.open("xb") as file:
            piece = source.read(_PIECE_BYTES)
            is_program = _mode_of(member) & stat.S_IXUSR or piece.startswith(_STARTS_OF_PROGRAMS)
            while piece:
                self._written_bytes += len(piece)
                if self._written_bytes > self._max_mb * MEGABYTE:
                    raise too_large_error(self._max_mb)
                file.write(piece)
                piece = source.read(_PIECE_BYTES)
        destination.chmod(0o755 if is_program else 0o644)

    def _make_link(self, path: str, member: zipfile.ZipInfo) -> None:
        with self._archive.open(member) as source:
            written = source.read(MAX_PATH_BYTES + 1)

        # In normal form a link has `..` only at its start. It so climbs through real directories alone, and no other
        # link on its way can take it higher than it seems to go.
        target = posixpath.normpath(written.decode())
        climbs = target.split("/").count("..")
        if target.startswith("/") or climbs > path.count("/") or len(written) > MAX_PATH_BYTES:
            raise _entry_error(path, "is a link that leads out of the bundle")
        (self._target / path).symlink_to(target)
