"""Compares and converts cutoffs.

A cutoff says which releases are too new to install. It is a date, like "2026-07-01", or an age, like "7 days" or "P7D".
"""

import contextlib
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

from boxd.errors import InstallFailedError

# The key is the unit's first letter. uv and pip accept no months or years.
_SECONDS_PER_UNIT = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}
# A number and a unit, like "7 days" or "168h". An "m" stands for minutes, so "months" and "ms" must not match.
_AGE_PART = r"(\d+(?:\.\d+)?)\s*(w|d|h|m(?![os])|s)[a-z]*"
_AGE = re.compile(rf"(?:{_AGE_PART}[\s,]*)+(?:ago)?")
# A duration of ISO 8601 in lower case, like "p6dt24h".
_ISO_AGE = re.compile(r"p(\d+[wd])*(t(\d+[hms])+)?")
_MAX_QUOTED_CHARS = 80


def earliest(cutoffs: Sequence[str]) -> str | None:
    """Return the strictest cutoff, as it was written, or None if there is none."""
    if not cutoffs:
        return None
    # A single cutoff is not parsed, since the installer may know a form that boxd does not.
    if len(cutoffs) == 1:
        return cutoffs[0]
    return min(cutoffs, key=_to_datetime)


def as_date(cutoff: str) -> str:
    """Turn an age into a date, for an installer that accepts no ages. A date stays as it was written."""
    if _age_in_seconds(cutoff) is None:
        return cutoff
    return _to_datetime(cutoff).astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _age_in_seconds(cutoff: str) -> float | None:
    """Return None if the cutoff is not an age."""
    text = cutoff.strip().lower()
    if _ISO_AGE.fullmatch(text):
        text = text.removeprefix("p").replace("t", "")
    if not _AGE.fullmatch(text):
        return None

    parts = re.findall(_AGE_PART, text)
    return sum(float(count) * _SECONDS_PER_UNIT[unit] for count, unit in parts)


def _to_datetime(cutoff: str) -> datetime:
    age_sec = _age_in_seconds(cutoff)
    if age_sec is not None:
        with contextlib.suppress(OverflowError):
            return datetime.now(UTC) - timedelta(seconds=age_sec)

    for parse in (datetime.fromisoformat, parsedate_to_datetime):
        try:
            date = parse(cutoff)
        except ValueError:
            continue
        return date if date.tzinfo else date.replace(tzinfo=UTC)

    raise InstallFailedError(
        f"The cutoff {cutoff[:_MAX_QUOTED_CHARS]!r} is not a date or an age that boxd can compare.",
        "Write exclude-newer or before like 2026-07-01, or an age like '7 days'.",
    )
