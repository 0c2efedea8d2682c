"""Printing. Results go to stdout and all else to stderr. Nothing that a server says can drive the terminal."""

import contextlib
import json
import re
import sys
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from boxd.cli import fixes
from boxd.diagnostics import Step

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# The last lines of progress, which an error's log need not repeat.
_shown: deque[str] = deque(maxlen=100)


def plain(text: object) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], str(text).replace("\r\n", "\n"))


def result(text: object) -> None:
    print(plain(text), flush=True)


def note(text: object) -> None:
    if sys.stderr:  # It may be closed, and print would then use stdout.
        with contextlib.suppress(OSError):
            print(plain(text), file=sys.stderr, flush=True)


def warning(text: str) -> None:
    note(f"warning: {text}")


def as_json(value: object) -> None:
    text = json.dumps(value, indent=2, ensure_ascii=False)
    print(_CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.cells import cell_len

    lines = [list(headings), *([" ".join(plain(cell).split()) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print(
            "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)).rstrip()
        )


def failure(message: str, hint: str, log: str) -> None:
    for line in log.splitlines():
        if line not in _shown:
            note(f"  | {line}")
    note(f"error: {message}")
    if hint:
        note(f"hint: {hint}")


class Progress:
    """Shows a start's steps. Unless `always`, it keeps quiet about one that has nothing to fetch or install."""

    def __init__(self, *, always: bool = True, env: Mapping[str, str] | None = None) -> None:
        self._env = env
        self._began = time.monotonic()
        self._showing = always
        self._warned: set[str] = set()

    def __call__(self, event: dict[str, Any]) -> None:
        if event["event"] == "output":
            _shown.extend(event["lines"])
            note("\n".join(event["lines"]))
            return
        self._showing |= event.get("step") in (Step.INSTALLING, Step.LOG_LINE)
        if event["event"] == "warning":
            if event["message"] not in self._warned:
                warning(fixes.text_of(event, self._env))
            self._warned.add(event["message"])
        elif self._showing:
            _shown.append(event["message"])
            note(f"{time.monotonic() - self._began:5.1f}s  {event['phase']:<8} {event['message']}")
