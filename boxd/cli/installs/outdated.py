"""What `boxd ls --outdated` shows: the installed servers that the registry has news of."""

import asyncio
from typing import Any

from typer import Exit

from boxd.cli import output
from boxd.client import Box


def list_outdated(*, as_json: bool) -> None:
    """List those that have another latest version, or are deprecated or deleted. A failed check gives the status 1."""
    reports = asyncio.run(Box().check_versions())
    notable = [report for report in reports if _has_another_version(report) or report["status"] not in ("active", None)]
    unchecked = [report for report in reports if report["error"]]

    if as_json:
        output.as_json(reports)
    elif notable:
        output.table(("NAME", "INSTALLED", "LATEST", "ENTRY", "REMARK"), map(_row, notable))
        if any(map(_has_another_version, notable)):
            output.note("\n`boxd update NAME` takes the newer version.")
    elif not reports:
        output.note("No server was installed from the registry.")
    elif not unchecked:
        output.note("Each server that was installed from the registry has its latest version.")

    for error in dict.fromkeys(report["error"] for report in unchecked):
        names = ", ".join(report["name"] for report in unchecked if report["error"] == error)
        output.warning(f"{names} could not be checked. {error}")
    if unchecked:
        raise Exit(1)


def warn_of_its_standing(server: dict[str, Any]) -> None:
    """Warn if the last check found that a server's version is deprecated or deleted."""
    notice = server.get("status", {}).get("registry_notice")
    if notice:
        output.warning(output.visible_line(f"{server['name']}: {notice['message']}"))


def _has_another_version(report: dict[str, Any]) -> bool:
    return bool(report["latest"]) and report["step"] in ("newer", "unknown")


def _row(report: dict[str, Any]) -> list[str]:
    remarks = []
    if report["status"] not in ("active", None):
        standing = f"{report['installed']} is {report['status']}"
        remarks.append(f"{standing}: {report['status_message']}" if report["status_message"] else standing)
    if report["latest"] and report["step"] == "unknown":
        remarks.append("boxd cannot tell which is newer")
    cells = (report["name"], report["installed"], report["latest"] or "-", report["entry"], "; ".join(remarks))
    return [output.visible_line(cell) for cell in cells]
