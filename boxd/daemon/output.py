"""The daemon's own log, as text or as one JSON object a line."""

import json
import logging
import re
from collections.abc import Callable
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

from boxd.model.config import MEGABYTE, Config


class _Formatter(logging.Formatter):
    def __init__(self, config: Callable[[], Config]) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        self._config = config

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, object] = getattr(record, "fields", {})
        if self._config().log_format == "text":
            pairs = (f"{key}={_word(str(value))}" for key, value in fields.items() if key not in ("event", "kind"))
            return " ".join([super().format(record), *pairs])
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        trace = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(entry | fields | trace)


def start_logging(config: Callable[[], Config], file: Path | None) -> None:
    """To stderr, or to a file of bounded size."""
    handler = RotatingFileHandler(file, maxBytes=MEGABYTE, backupCount=1) if file else logging.StreamHandler()
    handler.setFormatter(_Formatter(config))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    for library in ("mcp", "httpx2", "sse_starlette"):  # They log addresses and messages, which may hold keys.
        logging.getLogger(library).setLevel(logging.CRITICAL)
    logging.raiseExceptions = False  # On a full disk there is nowhere to tell of that either.


def _word(text: str) -> str:
    return text if re.fullmatch(r"[\w.:/-]+", text) else json.dumps(text, ensure_ascii=False)
