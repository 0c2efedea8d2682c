"""Turns what a user has typed into the `source` of a request: a name in the registry, a server.json or a bundle."""

import asyncio
import os
from pathlib import Path
from typing import Any

from boxd.client import Box
from boxd.editors.document import read_text
from boxd.errors import InvalidRequestError
from boxd.model.config import MEGABYTE
from boxd.model.raw import read_json

_BUNDLE_ENDINGS = (".mcpb", ".dxt")


def read_reference(reference: str, version: str | None) -> dict[str, Any]:
    """Return a request's `source` and `version`. A bundle is given to the daemon now."""
    if "://" in reference:
        raise InvalidRequestError(
            "That is an address, and not a name in the registry or a file.",
            "Download a server.json or a bundle first. For a remote server, run `boxd login URL`.",
        )
    if _is_a_file(reference):
        return {"source": _read_file(Path(reference)), "version": version}

    name, _, attached = reference.partition("@")
    if not name:
        raise InvalidRequestError(
            f"{reference[:80]!r} is not a name in the registry.",
            "`boxd search WORDS` finds one. For a package, run `boxd add NAME -- npx -y PACKAGE`.",
        )
    if attached and version and attached != version:
        raise InvalidRequestError("There are two versions.", "Give NAME@VERSION or --version, and not both.")
    return {"source": {"registry": name}, "version": attached or version}


def _is_a_file(reference: str) -> bool:
    """Only its form tells, so that no file in the working directory can stand in for a name in the registry."""
    is_a_path = reference == "-" or reference.startswith(("/", ".", "~"))
    return is_a_path or reference.lower().endswith((".json", *_BUNDLE_ENDINGS))


def _read_file(path: Path) -> dict[str, str]:
    path = Path(os.path.expanduser(path))
    if os.path.isdir(path):
        path /= "server.json"
    if path.suffix.lower() in _BUNDLE_ENDINGS:
        return {"bundle": asyncio.run(Box().add_bundle(path))}
    text = read_text(path).removeprefix("\ufeff")
    if len(text) > MEGABYTE:
        raise InvalidRequestError(f"{path} is larger than 1 MB, which no server.json may be.", "Check the path.")
    # The daemon does not know the file's name.
    read_json(text.encode(), file=path)
    return {"server_json": text}
