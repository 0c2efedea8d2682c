"""Prints the results of `boxd call`, and saves their images, sounds and embedded files."""

import base64
import contextlib
import itertools
import mimetypes
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from boxd.cli import output
from boxd.cli.destination import Destination
from boxd.errors import InvalidRequestError

_MAX_STEM_CHARS = 64
# Python's table lacks these, or does in some versions.
_EXTENSIONS = {"image/webp": ".webp", "image/jpg": ".jpg", "audio/wav": ".wav", "audio/ogg": ".ogg"}


@dataclass(frozen=True)
class ResultPrinter:
    """Shows each result in the form that the command's options ask for."""

    as_json: bool
    # With several calls, each result's JSON takes one line.
    has_many: bool
    # Where to save what is not text. None saves nothing.
    destination: Destination | None

    def show(self, tool: str, result: dict[str, Any]) -> None:
        if self.as_json:
            output.as_json(result, indent=None if self.has_many else 2)
        elif not result["content"] and "structuredContent" in result:
            output.as_json(result["structuredContent"])

        show = output.note if result.get("isError") or self.as_json else output.result
        for block in result["content"]:
            kind = block["type"]
            has_content = kind in ("image", "audio", "resource")
            if has_content and self.destination:
                show(f"[{kind}: saved as {_save(self.destination, tool, block)}]")
            elif self.as_json:
                continue
            elif kind == "text":
                show(block["text"])
            elif has_content:
                show(f"[{kind}: --json shows it, and --save DIR saves it]")
            else:
                show(f"[{kind}: --json shows it]")


def _save(destination: Destination, tool: str, block: dict[str, Any]) -> Path:
    """Write a block's content to a new file. boxd chooses its name, from the tool's and the media type."""
    holder = block.get("resource", block)
    media_type = str(holder.get("mimeType", "")).partition(";")[0].lower()
    usual_extension = ".txt" if "text" in holder else ".bin"
    extension = _EXTENSIONS.get(media_type) or mimetypes.guess_extension(media_type) or usual_extension
    stem = re.sub(r"[^A-Za-z0-9_]+", "_", tool)[:_MAX_STEM_CHARS]
    content = _content_of(holder)

    numbers = itertools.count(1)
    try:
        while True:
            name = f"{stem}-{next(numbers)}{extension}"
            with contextlib.suppress(FileExistsError), destination.new_file(name) as file:
                file.write(content)
                return destination.directory / name
    except OSError as error:
        message = f"Cannot write in {destination.directory}: {error.strerror}."
        raise InvalidRequestError(message, "The tool has run. Name another directory for --save.") from None


def _content_of(holder: dict[str, Any]) -> bytes:
    if "text" in holder:
        return str(holder["text"]).encode(errors="replace")
    encoded = "".join(str(holder.get("data", holder.get("blob"))).split())
    # Some servers send a data: URL, or leave the padding out.
    encoded = encoded.rpartition(",")[2].rstrip("=")
    try:
        return base64.b64decode(encoded + "=" * (-len(encoded) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise InvalidRequestError("A part of the result is not valid base64.", "--json shows it.") from None
