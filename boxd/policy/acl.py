"""Reads and writes POSIX access control lists, in the form that Linux keeps in an extended attribute."""

import os
import struct
from collections.abc import Iterable
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

READ = 4
WRITE = 2
SEARCH = 1

_ACCESS_ATTRIBUTE = "system.posix_acl_access"
_DEFAULT_ATTRIBUTE = "system.posix_acl_default"
# The attribute starts with the version of its format, and the entries follow.
_HEADER = struct.pack("<I", 2)
_ENTRY_FORMAT = struct.Struct("<HHI")
_NO_ID = 0xFFFFFFFF


class _Tag(IntEnum):
    """Whom an entry is for. The kernel wants the entries in this order."""

    OWNER = 0x01
    NAMED_USER = 0x02
    GROUP = 0x04
    NAMED_GROUP = 0x08
    # The most that any named user or any group gets.
    MASK = 0x10
    OTHERS = 0x20


class _AclEntry(NamedTuple):
    """One entry of a list. Only that of a named user or a named group has an id."""

    tag: int
    permissions: int
    id: int = _NO_ID


def admit_only(directory: Path, uids: Iterable[int] = (), gids: Iterable[int] = ()) -> None:
    """Let these users and groups read the directory, and shut out everyone else but its owner."""
    entries = [
        _AclEntry(_Tag.OWNER, READ | WRITE | SEARCH),
        *(_AclEntry(_Tag.NAMED_USER, READ | SEARCH, uid) for uid in sorted(uids)),
        _AclEntry(_Tag.GROUP, 0),
        *(_AclEntry(_Tag.NAMED_GROUP, READ | SEARCH, gid) for gid in sorted(gids)),
        _AclEntry(_Tag.MASK, READ | SEARCH),
        _AclEntry(_Tag.OTHERS, 0),
    ]
    os.setxattr(directory, _ACCESS_ATTRIBUTE, _pack(entries))


def make_new_files_readable(directory: Path) -> None:
    """Give whatever is made below the directory the modes of umask 022, whichever umask its maker has."""
    entries = [
        _AclEntry(_Tag.OWNER, READ | WRITE | SEARCH),
        _AclEntry(_Tag.GROUP, READ | SEARCH),
        _AclEntry(_Tag.OTHERS, READ | SEARCH),
    ]
    os.setxattr(directory, _DEFAULT_ATTRIBUTE, _pack(entries))


def grants(path: str, uid: int, wanted: int) -> bool:
    """Return whether an entry that names `uid` gives it all the permissions in `wanted`."""
    try:
        entries = _unpack(os.getxattr(path, _ACCESS_ATTRIBUTE))
    except OSError:
        return False

    named = 0
    mask = 0
    for entry in entries:
        if entry.tag == _Tag.NAMED_USER and entry.id == uid:
            named = entry.permissions
        elif entry.tag == _Tag.MASK:
            mask = entry.permissions
    return (named & mask & wanted) == wanted


def _pack(entries: Iterable[_AclEntry]) -> bytes:
    return _HEADER + b"".join(_ENTRY_FORMAT.pack(*entry) for entry in entries)


def _unpack(attribute: bytes) -> list[_AclEntry]:
    return [_AclEntry(*fields) for fields in _ENTRY_FORMAT.iter_unpack(attribute[len(_HEADER) :])]
