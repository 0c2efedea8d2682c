"""Finds the Node that nvm gives a new shell. An editor starts boxd without the shell's PATH, and so without it."""

import contextlib
import os
import re
from pathlib import Path

# An alias may lead to another: default -> lts/* -> lts/iron -> v20.1.0.
_MAX_ALIASES = 5
_NAMES_OF_THE_NEWEST = ("node", "stable")


def nvm_default() -> str | None:
    """Return the path of nvm's default `node`, or None if there is none."""
    nvm = Path(os.environ.get("NVM_DIR") or os.path.expanduser("~/.nvm"))
    wanted = "default"
    for _ in range(_MAX_ALIASES):
        with contextlib.suppress(OSError, ValueError):
            wanted = (nvm / "alias" / wanted).read_text().strip()

    prefix = _numbers_in(wanted)
    if not prefix and wanted not in _NAMES_OF_THE_NEWEST:
        return None

    installed = {_numbers_in(path.parts[-3]): path for path in nvm.glob("versions/node/v*/bin/node")}
    matching = [version for version in installed if version[: len(prefix)] == prefix]
    return str(installed[max(matching)]) if matching else None


def _numbers_in(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version))
