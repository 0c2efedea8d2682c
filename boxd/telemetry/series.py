"""Series whose labels are names of servers, agents or tenants, of which there can be too many to give each its own.

prometheus_client cannot bound these. It also formats every label anew at each scrape, while all clients wait.
"""

import bisect
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

Labels = tuple[str, ...]

# Stands for every name that has no series of its own.
OTHER = "(other)"

# These labels have few values, all of them boxd's own, so they are never replaced.
_FIXED_LABELS = ("outcome", "code")
# In a full table, a newcomer takes the place of the series that was used longest ago. It must either be counted this
# often in one minute, or find that series unused for this long. Otherwise series would come and go at every scrape.
_BUSY_COUNT = 20
_MINUTE_SEC = 60
_STALE_SEC = 600
_MAX_NEWCOMERS = 10_000


@dataclass(slots=True)
class _Series:
    """The figures for one set of labels."""

    # Its labels, as Prometheus's format has them between braces.
    text: str
    # How many durations fell in each bucket. The last is for those beyond every bound.
    buckets: list[int]
    count: int = 0
    seconds: float = 0
    used_at: float = 0


class SeriesTable:
    """Counts and durations by labels, in at most `most` series and a few for the rest. Busy ones keep their own."""

    def __init__(self, label_names: Labels, most: int, bounds: Sequence[float] = ()) -> None:
        self._label_names = label_names
        self._most = most
        self._bounds = bounds
        # The one that was used longest ago comes first.
        self._own: OrderedDict[Labels, _Series] = OrderedDict()
        self._others: dict[Labels, _Series] = {}
        self._newcomers: dict[Labels, int] = {}
        self._minute_began = 0.0

    def count(self, *labels: str) -> None:
        self._find(labels, 1).count += 1

    def observe(self, labels: Labels, durations: Sequence[float]) -> None:
        """Count one event for each duration, which is in seconds."""
        series = self._find(labels, len(durations))
        series.count += len(durations)
        series.seconds += sum(durations)
        if self._bounds:
            for seconds in durations:
                series.buckets[bisect.bisect_left(self._bounds, seconds)] += 1

    def keep_only(self, label_name: str, exists: Callable[[str], bool]) -> None:
        """Drop the series in which that label names something that is gone."""
        place = self._label_names.index(label_name)
        for labels in [labels for labels in self._own if not exists(labels[place])]:
            del self._own[labels]

    def counts_text(self, name: str, meaning: str) -> str:
        lines = [f"{name}{{{series.text}}} {series.count}\n" for series in self._all()]
        return family_text(name, "counter", meaning, lines)

    def seconds_text(self, name: str, meaning: str) -> str:
        lines = [f"{name}{{{series.text}}} {series.seconds:.6f}\n" for series in self._all()]
        return family_text(name, "counter", meaning, lines)

    def histogram_text(self, name: str, meaning: str) -> str:
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        lines = []
        for series in self._all():
            so_far = 0
            for bound, count in zip(bounds, series.buckets, strict=True):
                so_far += count
                lines.append(f'{name}_bucket{{{series.text},le="{bound}"}} {so_far}\n')
            lines.append(f"{name}_count{{{series.text}}} {series.count}\n")
            lines.append(f"{name}_sum{{{series.text}}} {series.seconds:.6f}\n")
        return family_text(name, "histogram", meaning, lines)

    def _all(self) -> list[_Series]:
        return [*self._own.values(), *self._others.values()]

    def _find(self, labels: Labels, count: int) -> _Series:
        now = time.monotonic()
        if labels not in self._own:
            if len(self._own) >= self._most and not self._make_room_for(labels, count, now):
                return self._find_other(labels)
            self._own[labels] = self._new_series(labels)

        self._own.move_to_end(labels)
        series = self._own[labels]
        series.used_at = now
        return series

    def _make_room_for(self, labels: Labels, count: int, now: float) -> bool:
        if now - self._minute_began > _MINUTE_SEC or len(self._newcomers) >= _MAX_NEWCOMERS:
            self._newcomers.clear()
            self._minute_began = now
        count += self._newcomers.pop(labels, 0)

        least_used = next(iter(self._own.values()))
        if count < _BUSY_COUNT and now - least_used.used_at < _STALE_SEC:
            self._newcomers[labels] = count
            return False
        self._own.popitem(last=False)
        return True

    def _find_other(self, labels: Labels) -> _Series:
        named = zip(self._label_names, labels, strict=True)
        labels = tuple(value if name in _FIXED_LABELS else OTHER for name, value in named)
        if labels not in self._others:
            self._others[labels] = self._new_series(labels)
        return self._others[labels]

    def _new_series(self, labels: Labels) -> _Series:
        text = ",".join(map(label_text, self._label_names, labels))
        return _Series(text, [0] * (len(self._bounds) + 1))


def label_text(name: str, value: str) -> str:
    escaped = value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
    return f'{name}="{escaped}"'


def family_text(name: str, kind: str, meaning: str, lines: Iterable[str]) -> str:
    """Write one metric in Prometheus's text format."""
    return f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n" + "".join(lines)
