"""The results as a Markdown table and as a chart."""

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

HEAD = "| Measure | boxd | Compared with | Ratio | Target | Holds |\n|---|---|---|---|---|---|"
_ROW, _LEFT, _SCALE = 26, 450, 260


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 else f"{value:.2g}"


def row(result: Result) -> str:
    ours, limit = f"{_number(result.ours)} {result.unit}", "at least" if result.is_a_floor else "at most"
    rival = target = "", ""
    if result.rival:
        rival = f"{result.rival}: {_number(result.theirs)} {result.unit}", f"{result.figure:.2f}"
    if result.bound:
        unit = "" if result.rival else f" {result.unit}"
        target = f"{limit} {result.bound:g}{unit}", "yes" if result.share <= 1 else "**no**"
    return "| " + " | ".join((result.measure, ours, *rival, *target)) + " |"


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    with closing(engine()) as client:
        info = client.info()
    return (
        f"Measured on {os.cpu_count()} cores of {model[1] if model else platform.machine()} with "
        f"{psutil.virtual_memory().total / 2**30:.0f} GB, {platform.freedesktop_os_release()['PRETTY_NAME']},\n"
        f"Linux {'.'.join(platform.release().split('.')[:2])}, Docker {info['ServerVersion']} on cgroups "
        f"v{info['CgroupVersion']}, and Python {platform.python_version()}."
    )


def chart(results: Sequence[Result]) -> str:
    """One bar for each measure, as long as the share of its target that it uses."""
    bottom, line = _ROW * (len(results) + 1) + 14, _LEFT + _SCALE
    parts = [
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="{_LEFT - 10}" y="22" text-anchor="end">Share of the target: shorter is better</text>',
    ]
    for index, result in enumerate(results, 1):
        top, width = _ROW * index + 12, _SCALE * min(max(result.share, 0.005), 1.3)
        label, colour = html.escape(result.measure.replace("`", "")), "#2b7a4b" if result.share <= 1 else "#b3261e"
        figure = f"{result.figure:.2f}x {result.rival}" if result.rival else f"{_number(result.ours)} {result.unit}"
        parts += [
            f'<text x="{_LEFT - 10}" y="{top + 14}" text-anchor="end">{label}</text>',
            f'<rect x="{_LEFT}" y="{top}" width="{width:.0f}" height="18" fill="{colour}"/>',
            f'<text x="{max(line, _LEFT + width) + 10:.0f}" y="{top + 14}">{figure}</text>',
        ]
    parts.append(f'<path d="M{line} 32V{bottom}" stroke="#222" stroke-dasharray="4 3"/>')
    parts.append(f'<text x="{line}" y="22" text-anchor="middle" font-weight="bold">target</text>')
    frame = f'viewBox="0 0 {line + 220} {bottom + 8}" font-family="sans-serif" font-size="13" fill="#222"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def write_docs(results: Sequence[Result], docs: Path) -> None:
    page, section = docs / "performance.md", "\n".join([HEAD, *map(row, results), "", machine()])
    text = re.sub(r"(?s)(?<=<!-- results -->\n).*(?=\n<!-- end -->)", lambda _: section, page.read_text())
    page.write_text(text)
    (docs / "performance.svg").write_text(chart([result for result in results if result.bound]))
