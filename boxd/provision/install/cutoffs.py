"""Cutoffs: the dates and ages after which a release is too new to install."""

import contextlib
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

from boxd.errors import InstallFailedError

# By the unit's first letter. uv and pip admit no months or years.
_SECONDS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}
_AGE_PART = r"(\d+(?:\.\d+)?)\s*(w|d|h|m(?![os])|s)[a-z]*"
_AGE = re.compile(rf"(?:{_AGE_PART}[\s,]*)+(?:ago)?")
_ISO_AGE = re.compile(r"p(\d+[wd])*(t(\d+[hms])+)?")


def earliest(cutoffs: Sequence[str]) -> str | None:
    """The strictest of them, as it was written."""
    if len(cutoffs) > 1:
        return min(cutoffs, key=_moment)
    return cutoffs[0] if cutoffs else None


def as_date(cutoff: str) -> str:
    """For an installer that takes no ages. A date stays as it was written."""
    if _age(cutoff) is None:
        return cutoff
    return _moment(cutoff).astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _age(cutoff: str) -> float | None:
    text = cutoff.strip().lower()
    if _ISO_AGE.fullmatch(text):
        text = text[1:].replace("t", "")
    if not _AGE.fullmatch(text):
        return None
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_AGE_PART, text))


def _moment(cutoff: str) -> datetime:
    age = _age(cutoff)
    with contextlib.suppress(OverflowError):
        if age is not None:
            return datetime.now(UTC) - timedelta(seconds=age)
    for parse in (datetime.fromisoformat, parsedate_to_datetime):
        with contextlib.suppress(ValueError):
            moment = parse(cutoff)
            return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    raise InstallFailedError(
        f"The cutoff {cutoff[:80]!r} is not a date or an age that boxd can compare.",
        "Write exclude-newer or before like 2026-07-01, or an age like '7 days'.",
    )
