"""Sets up the daemon's own log, which has one line of text or one JSON object for each record."""

import contextlib
import json
import logging
import queue
import re
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from logging.handlers import QueueHandler, RotatingFileHandler
from pathlib import Path

from boxd.model.config import MEGABYTE, Config

# These libraries log addresses and messages, which may hold keys.
_SILENCED_LIBRARIES = ("mcp", "httpx2", "sse_starlette")
_FIELDS_LEFT_OUT_OF_TEXT = ("event", "kind")
_NEEDS_NO_QUOTES = re.compile(r"[\w.:/-]+")
_MAX_WAITING_LINES = 10_000
_LAST_LINES_WAIT_SEC = 2


def start_logging(config: Callable[[], Config], file: Path | None) -> None:
    """Send the log to a file of bounded size, or to stderr if `file` is None."""
    target = RotatingFileHandler(file, maxBytes=MEGABYTE, backupCount=1) if file else logging.StreamHandler()
    handler = _BackgroundHandler(target)
    handler.setFormatter(_LogFormatter(config))
    logging.basicConfig(level=logging.INFO, handlers=[handler])

    for library in _SILENCED_LIBRARIES:
        logging.getLogger(library).setLevel(logging.CRITICAL)
    # If a record cannot be written because the disk is full, a report of that failure could not be written either.
    logging.raiseExceptions = False


class _BackgroundHandler(QueueHandler):
    """Has a thread write each line, so that a slow disk or a reader of stderr that stalls holds up no client.

    The library's `QueueListener` would wait for such a reader for ever when the daemon stops.
    """

    def __init__(self, target: logging.Handler) -> None:
        # A record that finds the queue full is dropped. An event is set once all before it has been written.
        self._waiting = queue.Queue[logging.LogRecord | threading.Event](_MAX_WAITING_LINES)
        super().__init__(self._waiting)
        self._target = target
        threading.Thread(target=self._write_all, name="boxd-output", daemon=True).start()

    def flush(self) -> None:
        """Wait briefly for the lines so far. The library calls this when the program ends."""
        written = threading.Event()
        with contextlib.suppress(queue.Full):
            self._waiting.put(written, timeout=_LAST_LINES_WAIT_SEC)
            written.wait(_LAST_LINES_WAIT_SEC)

    def _write_all(self) -> None:
        while True:
            waiting = self._waiting.get()
            if isinstance(waiting, threading.Event):
                waiting.set()
            else:
                # `handle` would take the target's lock, for which the library waits when the program ends.
                self._target.emit(waiting)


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
