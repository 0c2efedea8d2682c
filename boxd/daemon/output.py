"""Sets up the daemon's own log, which has one line of text or one JSON object for each record."""

import json
import logging
import re
from collections.abc import Callable
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

from boxd.model.config import MEGABYTE, Config

# These libraries log addresses and messages, which may hold keys.
_SILENCED_LIBRARIES = ("mcp", "httpx2", "sse_starlette")
_FIELDS_LEFT_OUT_OF_TEXT = ("event", "kind")
_NEEDS_NO_QUOTES = re.compile(r"[\w.:/-]+")


def start_logging(config: Callable[[], Config], file: Path | None) -> None:
    """Send the log to a file of bounded size, or to stderr if `file` is None."""
    handler = RotatingFileHandler(file, maxBytes=MEGABYTE, backupCount=1) if file else logging.StreamHandler()
    handler.setFormatter(_LogFormatter(config))
    logging.basicConfig(level=logging.INFO, handlers=[handler])

    for library in _SILENCED_LIBRARIES:
        logging.getLogger(library).setLevel(logging.CRITICAL)
    # If a record cannot be written because the disk is full, a report of that failure could not be written either.
    logging.raiseExceptions = False


class _LogFormatter(logging.Formatter):
    """Formats each record in the `log_format` that is in force, with the `fields` that it was given through `extra`."""

    def __init__(self, config: Callable[[], Config]) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        self._config = config

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, object] = getattr(record, "fields", {})
        if self._config().log_format == "text":
            return self._format_as_text(record, fields)
        return self._format_as_json(record, fields)

    def _format_as_text(self, record: logging.LogRecord, fields: dict[str, object]) -> str:
        parts = [super().format(record)]
        for key, value in fields.items():
            if key not in _FIELDS_LEFT_OUT_OF_TEXT:
                parts.append(f"{key}={_quote_if_needed(str(value))}")
        return " ".join(parts)

    def _format_as_json(self, record: logging.LogRecord, fields: dict[str, object]) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **fields,
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def _quote_if_needed(text: str) -> str:
    if _NEEDS_NO_QUOTES.fullmatch(text):
        return text
    return json.dumps(text, ensure_ascii=False)
