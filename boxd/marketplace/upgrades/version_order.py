"""Tells which of two versions is the newer. No I/O."""

import re
from typing import Literal

from packaging.version import InvalidVersion, Version

VersionStep = Literal["newer", "same", "older", "unknown"]

_SEMANTIC = re.compile(r"v?(?P<release>\d{1,20}(?:\.\d{1,20}){2})(?:-(?P<pre>[\w.-]+))?(?:\+[\w.-]+)?", re.ASCII)
_MAX_CHARS = 255


def version_step(old: str, new: str) -> VersionStep:
    """Say what `new` is, seen from `old`. A version may be any text, so two may have no order."""
    if old == new:
        return "same"
    if max(len(old), len(new)) > _MAX_CHARS:
        return "unknown"

    # These come first, since to Python 1.0.0-1 is after 1.0.0, and to everyone else it is before.
    old_semantic = _SEMANTIC.fullmatch(old)
    new_semantic = _SEMANTIC.fullmatch(new)
    if old_semantic and new_semantic:
        old_key = _precedence(old_semantic)
        new_key = _precedence(new_semantic)
        return _step(is_above=new_key > old_key, is_below=new_key < old_key)
    try:
        return _step(is_above=Version(new) > Version(old), is_below=Version(new) < Version(old))
    except InvalidVersion:
        return "unknown"


def _step(*, is_above: bool, is_below: bool) -> VersionStep:
    if is_above:
        return "newer"
    return "older" if is_below else "unknown"


def _precedence(version: re.Match[str]) -> tuple[list[int], bool, list[tuple[bool, int, str]]]:
    """Return a key that sorts as Semantic Versioning says: a release after its pre-releases, and numbers first."""
    release = [int(number) for number in version["release"].split(".")]
    words = version["pre"].split(".") if version["pre"] else []
    pre_release = [(False, int(word), "") if word.isdecimal() else (True, 0, word) for word in words]
    return release, not words, pre_release
