"""Takes keys and control characters out of text that is about to be kept or shown."""

import base64
import json
import re
from collections.abc import Iterable
from urllib.parse import quote, quote_plus

from boxd.telemetry.lines import GAP

MAX_LINE_CHARS = 2000
# Shorter values, such as "1" or "true", would mask half of every log.
MIN_MASKED_CHARS = 6

# A longer line keeps this much of its start. The rest of the room is for its end, where the cause of a crash is.
_START_CHARS = 500
_CUT = " [cut] "
_MASK = "***"
# Room for what is left of a character or a colour code that was cut in two.
_DEBRIS_CHARS = 32
_UNPRINTABLE = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Redactor:
    """Masks some values in a program's output, and makes each line safe to print on a terminal.

    `values` are masked if they are long enough, and `secrets` whatever their length.
    """

    def __init__(self, values: Iterable[str] = (), secrets: Iterable[str] = ()) -> None:
        masked = set(secrets)
        for value in {*values, *masked}:
            masked.update(form for form in _printed_forms(value) if len(form) >= MIN_MASKED_CHARS)
        # The longest goes first, since masking a shorter one inside it would leave the rest of it readable.
        self._masked = sorted(masked, key=len, reverse=True)

    def redact(self, line: str) -> str:
        """The line with its keys masked, its control characters dropped, and its middle cut out if it is long."""
        line = self.redact_without_cutting(line).replace(GAP, _CUT)
        if len(line) <= MAX_LINE_CHARS:
            return line
        end_chars = MAX_LINE_CHARS - _START_CHARS - len(_CUT)
        return line[:_START_CHARS] + _CUT + line[-end_chars:]

    def redact_without_cutting(self, line: str) -> str:
        """Like `redact`, but the line keeps its length, so that another redactor can still find its own keys."""
        if GAP not in line:
            return self._mask_and_make_printable(line)
        # A piece of a secret cannot be recognised, so all that is near enough to the gap to be one is dropped.
        start = self._mask_and_make_printable(line.partition(GAP)[0])
        end = self._mask_and_make_printable(line.rpartition(GAP)[2])
        reach = self._longest_piece()
        return start[: max(0, len(start) - reach)] + GAP + end[reach:]

    def mask(self, text: str) -> str:
        """The text with its keys masked, and nothing else changed."""
        for form in self._masked:
            text = text.replace(form, _MASK)
        return text

    def _mask_and_make_printable(self, line: str) -> str:
        # A secret may hold a control character, or be printed with colours inside it. So mask both before and after.
        line = self.mask(line)
        printable, dropped = _UNPRINTABLE.subn("", line)
        return self.mask(printable) if dropped else printable

    def _longest_piece(self) -> int:
        """How many characters of a masked line a piece of a secret can take up."""
        if not self._masked:
            return 0
        longest = len(self._masked[0])
        # A secret that is shorter than its mask makes any piece that holds it grow.
        if len(self._masked[-1]) < len(_MASK):
            longest *= len(_MASK)
        return longest + _DEBRIS_CHARS


def _printed_forms(value: str) -> list[str]:
    """How programs print a value: as it is, in JSON, in a traceback, in a URL, as a host name, and in base64."""
    forms = [value.lower()]
    for line in value.splitlines():
        forms += [line, line.strip()]

    for quoted in (json.dumps(value), json.dumps(value, ensure_ascii=False), repr(value)):
        forms.append(quoted[1:-1])

    data = value.encode(errors="replace")
    forms += [quote(data), quote(data, safe=""), quote_plus(data)]

    if len(value) >= MIN_MASKED_CHARS:
        forms.append(base64.b64encode(data).decode().rstrip("="))
        # Inside a longer text, as after a user's name, it starts at any of three places in a group of base64.
        forms += [_inside_base64(data, offset) for offset in range(3)]
    return forms


def _inside_base64(data: bytes, offset: int) -> str:
    """The characters that depend on `data` alone, when `offset` other bytes come before it."""
    encoded = base64.b64encode(bytes(offset) + data).decode()
    first = (offset * 4 + 2) // 3
    end = (offset + len(data)) * 4 // 3
    return encoded[first:end]
