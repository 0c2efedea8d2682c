"""Presents the results as a Markdown table and as an SVG chart."""

import html
import os
import platform
import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import psutil

from benchmarks.results import Result
from tests.support.harness import engine

TABLE_HEADER = "| Measure | boxd | Compared with | Ratio | Target | Holds |\n|---|---|---|---|---|---|"
# This matches the part of docs/performance.md that is generated.
_RESULTS_SECTION = re.compile(r"(?s)(?<=<!-- results -->\n).*(?=\n<!-- end -->)")

# The chart's layout is in pixels. Labels are left of the bars, and a bar that is exactly on target ends at _TARGET_X.
_ROW_HEIGHT = 26
_BAR_X = 450
_TARGET_WIDTH = 260
_TARGET_X = _BAR_X + _TARGET_WIDTH
_CHART_WIDTH = _TARGET_X + 220
_TEXT_GAP = 10
# A bar is never too short to see, nor too long for the chart.
_MIN_SHARE = 0.005
_MAX_SHARE = 1.3
_GREEN = "#2b7a4b"
_RED = "#b3261e"


def table_row(result: Result) -> str:
    baseline = ""
    ratio = ""
    if result.baseline_name:
        baseline = f"{result.baseline_name}: {_format_quantity(result.baseline_value, result.unit)}"
        ratio = f"{result.score:.2f}"

    target = ""
    verdict = ""
    if result.target:
        target = _describe_target(result)
        verdict = "yes" if result.meets_target else "**no**"

    cells = [result.measure, _format_quantity(result.value, result.unit), baseline, ratio, target, verdict]
    return "| " + " | ".join(cells) + " |"


def describe_machine() -> str:
    """Return a sentence that names the hardware and the software that the benchmark runs on."""
    model_line = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = model_line[1] if model_line else platform.machine()
    memory_gb = psutil.virtual_memory().total / 2**30
    distribution = platform.freedesktop_os_release()["PRETTY_NAME"]
    kernel = ".".join(platform.release().split(".")[:2])
    with closing(engine()) as client:
        docker = client.info()

    return (
        f"Measured on {os.cpu_count()} cores of {cpu} with {memory_gb:.0f} GB, {distribution},\n"
        f"Linux {kernel}, Docker {docker['ServerVersion']} on cgroups v{docker['CgroupVersion']}, "
        f"and Python {platform.python_version()}."
    )


def chart(results: Sequence[Result]) -> str:
    """Return an SVG with a bar for each result. A bar's length is the share of its target that the result uses."""
    bottom = _ROW_HEIGHT * (len(results) + 1) + 14
    attributes = f'viewBox="0 0 {_CHART_WIDTH} {bottom + 8}" font-family="sans-serif" font-size="13" fill="#222"'

    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}>',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="{_BAR_X - _TEXT_GAP}" y="22" text-anchor="end">Share of the target: shorter is better</text>',
    ]
    for row, result in enumerate(results, start=1):
        lines += _chart_bar(result, top=_ROW_HEIGHT * row + 12)
    lines += [
        f'<path d="M{_TARGET_X} 32V{bottom}" stroke="#222" stroke-dasharray="4 3"/>',
        f'<text x="{_TARGET_X}" y="22" text-anchor="middle" font-weight="bold">target</text>',
        "</svg>",
    ]
    return "\n".join(lines) + "\n"


def write_docs(results: Sequence[Result], docs: Path) -> None:
    """Replace the table in performance.md, and the chart beside it."""
    rows = [table_row(result) for result in results]
    section = "\n".join([TABLE_HEADER, *rows, "", describe_machine()])
    page = docs / "performance.md"
    page.write_text(_RESULTS_SECTION.sub(lambda _: section, page.read_text()))

    with_targets = [result for result in results if result.target]
    (docs / "performance.svg").write_text(chart(with_targets))


def _format_quantity(value: float, unit: str) -> str:
    number = f"{value:,.0f}" if abs(value) >= 10 else f"{value:.2g}"
    return f"{number} {unit}"


def _describe_target(result: Result) -> str:
    direction = "at least" if result.higher_is_better else "at most"
    # With a baseline the target is a ratio, which has no unit.
    if result.baseline_name:
        return f"{direction} {result.target:g}"
    return f"{direction} {result.target:g} {result.unit}"


def _chart_bar(result: Result, top: int) -> list[str]:
    """Return the SVG elements of one row: its label, its bar and its caption."""
    label = html.escape(result.measure.replace("`", ""))
    share = min(max(result.share_of_target, _MIN_SHARE), _MAX_SHARE)
    width = _TARGET_WIDTH * share
    colour = _GREEN if result.meets_target else _RED

    if result.baseline_name:
        caption = f"{result.score:.2f}x {result.baseline_name}"
    else:
        caption = _format_quantity(result.value, result.unit)
    caption_x = max(_TARGET_X, _BAR_X + width) + _TEXT_GAP
    text_y = top + 14

    return [
        f'<text x="{_BAR_X - _TEXT_GAP}" y="{text_y}" text-anchor="end">{label}</text>',
        f'<rect x="{_BAR_X}" y="{top}" width="{width:.0f}" height="18" fill="{colour}"/>',
        f'<text x="{caption_x:.0f}" y="{text_y}">{caption}</text>',
    ]
