"""Prints results to stdout, and all else to stderr.

Much of what is printed comes from servers that nobody has audited. Every function here therefore escapes the
characters that could drive the terminal.
"""

import contextlib
import json
import os
import re
import sys
import threading
import time
import unicodedata
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TextIO

from boxd.cli import fixes
from boxd.diagnostics import Step

# Control characters but for tab and newline, the characters that reorder text, and lone surrogates.
_UNSAFE_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# The last lines that `Progress` printed, which an error's log need not repeat.
_recent_lines: deque[str] = deque(maxlen=100)
# The last warnings that were printed, which an error's hint need not repeat.
_recent_warnings: deque[str] = deque(maxlen=10)
# A process that the child left behind may hold the pipe open for ever.
_LAST_LINES_WAIT_SEC = 2


def plain(text: object) -> str:
    """Return the text with each character that a terminal would act on written as its escape."""
    return _UNSAFE_CHARACTER.sub(lambda found: ascii(found[0])[1:-1], str(text).replace("\r\n", "\n"))


def one_line(text: object) -> str:
    """Like `plain`, but escape tabs and line breaks too, so that a name cannot pass for two."""
    return plain(str(text).replace("\n", "\\n").replace("\t", "\\t"))


def visible_line(text: str) -> str:
    """Return text as one line with nothing invisible, so that a publisher can neither add lines nor hide words."""
    line = plain(" ".join(text.split()))
    return "".join(character for character in line if unicodedata.category(character) != "Cf")


def result(text: object) -> None:
    """Print a line to stdout."""
    print(plain(text), flush=True)


def note(text: object) -> None:
    """Print a line to stderr, if that is possible."""
    # If stderr is closed, `print` would write to stdout instead.
    if sys.stderr:
        with contextlib.suppress(OSError):
            print(plain(text), file=sys.stderr, flush=True)


def warning(text: str) -> None:
    _recent_warnings.append(text)
    note(f"warning: {text}")


def failure(message: str, hint: str, log: str = "") -> None:
    """Print an error: the lines of its log that have not been shown yet, its cause and its fix."""
    for line in log.splitlines():
        if line not in _recent_lines:
            note(f"  | {line}")
    note(f"error: {message}")
    if hint and hint not in _recent_warnings:
        note(f"hint: {hint}")


@contextlib.contextmanager
def child_stderr(recent_lines: deque[str]) -> Iterator[TextIO]:
    """Yield a file for a child's stderr. Each of its lines is printed as it comes, and added to `recent_lines`."""
    read_end, write_end = os.pipe()

    def copy_lines() -> None:
        with open(read_end, errors="replace") as lines:
            for line in lines:
                recent_lines.append(line)
                note(line.removesuffix("\n"))

    copier = threading.Thread(target=copy_lines, daemon=True)
    copier.start()
    try:
        with open(write_end, "w") as file:
            yield file
    finally:
        copier.join(_LAST_LINES_WAIT_SEC)


def as_json(value: object, *, indent: int | None = 2) -> None:
    """Print a value to stdout as JSON. Without an `indent` it takes one line."""
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    print(_UNSAFE_CHARACTER.sub(lambda found: f"\\u{ord(found[0]):04x}", text), flush=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print rows to stdout in aligned columns, each row on one line."""
    from rich.cells import cell_len

    lines = [list(headings)]
    for row in rows:
        lines.append([" ".join(plain(cell).split()) for cell in row])

    # Some characters are two columns wide, so `len` would not do.
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        padded = [cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        print("  ".join(padded).rstrip())


def format_date(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(timestamp))


def format_time(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp))


def confirm(question: str) -> bool:
    """Ask a question on stderr, and return whether the answer on stdin is yes."""
    print(plain(f"  {question} [y/N] "), end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline().strip()
    if not sys.stdin.isatty():  # Only a terminal echoes the answer.
        note(answer or "(no answer)")
    return answer.lower() in ("y", "yes")


def has_a_terminal() -> bool:
    """Tell whether a user can be asked. A file that is piped in takes stdin, though its user is still there."""
    return any(stream and stream.isatty() for stream in (sys.stdin, sys.stderr))


def confirm_on_terminal(question: str) -> bool:
    """Like `confirm`, but never take what is piped in for the answer."""
    if sys.stdin and sys.stdin.isatty():
        return confirm(question)
    print(plain(f"  {question} [y/N] "), end="", file=sys.stderr, flush=True)
    try:
        with open("/dev/tty") as terminal:
            return terminal.readline().strip().lower() in ("y", "yes")
    except OSError:
        note("(no answer)")
        return False


class Progress:
    """A callback that prints the events of a server's start: its steps, its warnings and what it writes to stderr.

    With `always=False`, the steps are shown only once something has to be fetched or installed. `env` is the `env` that
    the user gave the server, whose paths a fix may then spell out.
    """

    def __init__(self, *, always: bool = True, env: Mapping[str, str] | None = None) -> None:
        self._env = env
        self._started_at = time.monotonic()
        self._shows_steps = always
        self._shown_warnings: set[str] = set()

    def __call__(self, event: dict[str, Any]) -> None:
        if event["event"] == "output":
            _recent_lines.extend(event["lines"])
            note("\n".join(event["lines"]))
        elif event["event"] == "warning":
            self._show_warning(event)
        else:
            self._show_step(event)

    def _show_warning(self, event: dict[str, Any]) -> None:
        if event["message"] not in self._shown_warnings:
            self._shown_warnings.add(event["message"])
            warning(fixes.text_of(event, self._env))

    def _show_step(self, event: dict[str, Any]) -> None:
        if event.get("step") in (Step.INSTALLING, Step.LOG_LINE):
            self._shows_steps = True
        if self._shows_steps:
            _recent_lines.append(event["message"])
            elapsed = time.monotonic() - self._started_at
            note(f"{elapsed:5.1f}s  {event['phase']:<8} {event['message']}")
