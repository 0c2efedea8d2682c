"""Reads from an installer's output that the index lacks a package, or a version of one."""

import re

# It has no colon, so it is never an address with a login.
_PACKAGE = r"([@\w][\w@/.\[\],=<>!~^*+-]{0,200}?)"
_NO_VERSION = (
    re.compile(rf"No matching version found for {_PACKAGE}\.?(?: |$)"),
    re.compile(rf"there is no version of {_PACKAGE},? "),
)
_NO_PACKAGE = (
    re.compile(rf"'{_PACKAGE}' is not in this registry"),
    re.compile(rf"Because {_PACKAGE} was not found in the package registry"),
)


def what_the_index_lacks(output: str) -> str | None:
    """Return a phrase like "no such version as notes==2.0", if npm or uv has said so."""
    # uv wraps its lines.
    text = " ".join(output.split())
    for noun, patterns in (("version", _NO_VERSION), ("package", _NO_PACKAGE)):
        for pattern in patterns:
            found = pattern.search(text)
            if found:
                return f"no such {noun} as {found[1]}"
    return None
