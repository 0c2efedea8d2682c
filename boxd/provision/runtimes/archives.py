"""Unpacks a runtime's archive on the daemon's disk, and copies the result into an artifact."""

import lzma
import os
import posixpath
import shutil
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from boxd.backends import DirectoryWriter
from boxd.errors import ImageUnavailableError
from boxd.model.config import MEGABYTE

_MAX_UNPACKED_MB = 2048
_MAX_MEMBERS = 100_000
_MAX_DEPTH = 50


def unpack(archive: Path, destination: Path) -> None:
    """Unpack the one directory that a tar archive holds as `destination`. This blocks.

    The filters of `tarfile` would do this, but Debian 12's Python lacks them.
    """
    try:
        with tarfile.open(archive) as opened:
            _unpack_members(opened, destination)
    except (tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, KeyError, ValueError, RecursionError) as error:
        raise _bad_archive(archive, str(error)) from None
    except (FileExistsError, NotADirectoryError):
        raise _bad_archive(archive, "it has two things at one path") from None


def _unpack_members(archive: tarfile.TarFile, destination: Path) -> None:
    links: dict[Path, str] = {}
    unpacked_bytes = 0
    destination.mkdir()
    for count, member in enumerate(archive):
        written = PurePosixPath(member.name)
        if written.is_absolute() or ".." in written.parts or len(written.parts) > _MAX_DEPTH:
            raise ValueError(f"{member.name!r} would lie outside it")
        inside = PurePosixPath(*written.parts[1:])
        path = destination / inside
        path.parent.mkdir(parents=True, exist_ok=True)

        if member.isdir():
            path.mkdir(exist_ok=True)
        elif member.issym():
            if posixpath.normpath(inside.parent / member.linkname).split("/")[0] in ("", ".."):
                raise ValueError(f"the link {member.name!r} leads out of it")
            links[path] = member.linkname
        elif member.isfile() or member.islnk():
            unpacked_bytes += _unpack_file(archive, member, path, _MAX_UNPACKED_MB * MEGABYTE - unpacked_bytes)
        else:
            raise ValueError(f"{member.name!r} is neither a file, a directory nor a link")
        if count >= _MAX_MEMBERS:
            raise ValueError(f"it has more than {_MAX_MEMBERS} files")

    # The links are made last, so that nothing is written through one.
    for path, target in links.items():
        path.symlink_to(target)


def _unpack_file(archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path, max_bytes: int) -> int:
    """Write one file, and return its size. A hard link becomes a copy."""
    if member.size > max_bytes or max_bytes < 0:
        raise ValueError(f"it holds more than {_MAX_UNPACKED_MB} MB")
    content = archive.extractfile(member)
    if content is None:
        raise ValueError(f"{member.name!r} is a hard link to something that is no file")
    with path.open("xb") as file:
        shutil.copyfileobj(content, file)
        os.fchmod(file.fileno(), 0o755 if member.mode & 0o111 else 0o644)
        return file.tell()


def _bad_archive(archive: Path, reason: str) -> ImageUnavailableError:
    return ImageUnavailableError(f"{archive.name} was refused: {reason}.", "Check the mirror that it came from.")


@dataclass(frozen=True)
class UnpackedFiles:
    """A `FileSource` with a directory that only the daemon can write, which the artifact gets under `name`."""

    directory: Path
    name: str

    def write_to(self, directory: DirectoryWriter) -> None:
        with directory.add_directory(self.name) as inner:
            for path in self.directory.iterdir():
                if path.is_symlink():
                    inner.add_link(path.name, os.readlink(path), None)
                elif path.is_dir():
                    UnpackedFiles(path, path.name).write_to(inner)
                else:
                    with path.open("rb", 0) as file:
                        inner.copy_file(path.name, file, path.stat().st_size, None)
