"""Presents the results as Markdown tables."""

import re
from pathlib import Path

from benchmarks.tenants.routes import Cost, RouteResult
from benchmarks.tenants.trials import Trial

TRIALS_HEADER = (
    "| Meanwhile | Errors | Slowest call | Slowest start | Loop held | Loop busy | Peak memory | Holds |\n"
    "|---|---|---|---|---|---|---|---|"
)
ROUTES_HEADER = "| Route | A tenth of the size | The whole | Growth | Holds |\n|---|---|---|---|---|"


def trial_row(trial: Trial) -> str:
    return _row(
        trial.burden.__doc__,
        str(len(trial.errors)),
        f"{trial.slowest_call_sec * 1000:,.0f} ms",
        f"{trial.slowest_start_sec:.1f} s",
        f"≤ {trial.hold_sec * 1000:,.0f} ms",
        f"≤ {trial.cpu_hold_sec * 1000:,.0f} ms",
        f"{trial.peak_memory_mb:,.0f} MB",
        _verdict(trial.holds),
    )


def route_row(result: RouteResult) -> str:
    name = f"`{result.route.method} {result.route.path}`"
    if result.route.is_mcp:
        name += ", `tools/list`"
    return _row(name, _cost(result.small), _cost(result.large), f"{result.growth:.2f}", _verdict(result.holds))


def write_section(page: Path, name: str, lines: list[str]) -> None:
    """Replace one of the page's generated sections."""
    generated_part = re.compile(rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)")
    page.write_text(generated_part.sub(lambda _: "\n".join([*lines, ""]), page.read_text(), count=1))


def _row(*cells: str) -> str:
    return "| " + " | ".join(cells) + " |"


def _cost(cost: Cost) -> str:
    return f"{cost.milliseconds:,.1f} ms, {cost.reply_bytes / 1000:,.1f} kB"


def _verdict(holds: bool) -> str:
    return "yes" if holds else "**no**"
