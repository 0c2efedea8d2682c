"""Knows the names and the formats of the files of cgroups, in both versions. Nothing here does I/O."""

import re
from collections import Counter
from dataclasses import dataclass

from boxd.backends import LimitsHit
from boxd.model.config import MEGABYTE
from boxd.policy.plan import Limits

ROOT = "/sys/fs/cgroup"
CONTROLLERS = ("memory", "pids", "cpu")
# /proc/PID/cgroup names no controller on the line for version 2.
V2_HIERARCHY = ""
# The CPU limit is a quota of time in each period of this length.
_CPU_PERIOD_USEC = 100_000
_COUNTER = re.compile(r"^(\w+) (\d+)$", re.MULTILINE)


@dataclass(frozen=True)
class CgroupSetting:
    """A value for one of a cgroup's files."""

    file_name: str
    value: int | str
    # Whether a kernel may lack the file, as one does that does not count swap.
    is_optional: bool = False


def settings_for(limits: Limits, host_cpus: int, *, is_v2: bool) -> list[CgroupSetting]:
    """Return the settings that enforce these limits, in the order in which to write them. They allow no swap."""
    memory_bytes = limits.memory_mb * MEGABYTE
    quota_usec = int(min(limits.cpus, host_cpus) * _CPU_PERIOD_USEC)
    if is_v2:
        return [
            CgroupSetting("pids.max", limits.pids_limit),
            CgroupSetting("cpu.max", f"{quota_usec} {_CPU_PERIOD_USEC}"),
            CgroupSetting("memory.max", memory_bytes),
            CgroupSetting("memory.swap.max", 0, is_optional=True),
        ]
    return [
        CgroupSetting("pids.max", limits.pids_limit),
        CgroupSetting("cpu.cfs_period_us", _CPU_PERIOD_USEC),
        CgroupSetting("cpu.cfs_quota_us", quota_usec),
        CgroupSetting("memory.limit_in_bytes", memory_bytes),
        CgroupSetting("memory.memsw.limit_in_bytes", memory_bytes, is_optional=True),
    ]


def controller_of(file_name: str) -> str:
    """Return the controller that a file belongs to, with whose name its own begins."""
    return file_name.partition(".")[0]


def memory_events_file(*, is_v2: bool) -> str:
    """Return the name of the file that counts the kills for memory."""
    return "memory.events" if is_v2 else "memory.oom_control"


def parse_counters(text: str) -> Counter[str]:
    """Read a file that has a name and a number on each line, such as `memory.stat`."""
    return Counter({name: int(number) for name, number in _COUNTER.findall(text)})


def count_limits_hit(memory_events: str, pids_events: str) -> Counter[str]:
    """Return how often a cgroup has run into its "memory" and its "pids" limit, given the text of these two files."""
    return Counter(memory=parse_counters(memory_events)["oom_kill"], pids=parse_counters(pids_events)["max"])


def limits_hit_in(counts: Counter[str]) -> LimitsHit:
    """Tell which limits have been hit, given the result of `count_limits_hit` or the difference between two."""
    return LimitsHit(memory=counts["memory"] > 0, pids=counts["pids"] > 0)
