"""Asks the registry whether the installed servers have newer versions."""

import asyncio
import contextlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from boxd.diagnostics import Notice, NoticeCode
from boxd.errors import BoxdError, NotFoundError
from boxd.marketplace.mcp_registry.client import RegistryClient
from boxd.marketplace.mcp_registry.records import EntryStatus, RegistryRecord
from boxd.marketplace.upgrades.version_order import VersionStep, version_step
from boxd.model.origin import ServerOrigin
from boxd.registry.servers import Servers
from boxd.tasks import in_thread


@dataclass(frozen=True)
class VersionReport:
    """How one installed server stands in the registry. With an `error`, the rest may be unknown or out of date."""

    server: str
    origin: ServerOrigin
    # The latest version that is not deleted, and what it is beside the installed one.
    latest: str | None = None
    step: VersionStep = "unknown"
    # Those of the installed version.
    status: EntryStatus | None = None
    status_message: str = ""
    error: str | None = None


@dataclass(frozen=True)
class VersionFinding:
    """What a check has found out about one installed version of an entry. The rest is as in a VersionReport."""

    entry: str
    version: str
    latest: str | None
    status: EntryStatus | None
    status_message: str

    def warning(self) -> Notice | None:
        """Return the warning for a version that is deprecated or deleted."""
        reason = f" The registry says: {self.status_message!r}" if self.status_message else ""
        if self.status == "deleted":
            return Notice(NoticeCode.DELETED, f"{self.entry} {self.version} was deleted from the registry.{reason}")
        if self.status == "deprecated":
            return Notice(NoticeCode.DEPRECATED, f"{self.entry} {self.version} is deprecated.{reason}")
        return None


class NewerVersions:
    """Checks the installed versions, and remembers the findings so that no list need wait for the registry.

    They are kept in `file`, since a personal daemon exits when it is idle. That is only a cache, which may be lost.
    """

    def __init__(self, registry: RegistryClient, servers: Servers, file: Path) -> None:
        self._registry = registry
        self._servers = servers
        self._file = file
        self._findings: list[VersionFinding] = []
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            self._findings = msgspec.json.decode(file.read_bytes(), type=list[VersionFinding])

    def known_for(self, origin: ServerOrigin | None) -> str | None:
        """Return the newer version that the last check found for a server, if it found one."""
        if origin is None or origin.source != "registry":
            return None
        found = (finding.latest for finding in self._findings if finding.entry == origin.name)
        return next((latest for latest in found if latest and version_step(origin.version, latest) == "newer"), None)

    def warning_for(self, origin: ServerOrigin | None) -> Notice | None:
        """Return a warning if the last check found that a server's version is deprecated or deleted."""
        if origin is None or origin.source != "registry":
            return None
        finding = self._finding_for(origin)
        return finding.warning() if finding else None

    async def check(self) -> list[VersionReport]:
        """Report on each server that was installed from the registry, in the order of their names."""
        origins = {name: spec.origin for name, spec in self._servers.saved().items()}
        reports = await asyncio.gather(
            *(self._check(name, origin) for name, origin in origins.items() if origin and origin.source == "registry")
        )
        self._findings = [self._finding_after(report) for report in reports]
        with contextlib.suppress(OSError):
            await in_thread(self._file.write_bytes, msgspec.json.encode(self._findings))
        return reports

    def _finding_for(self, origin: ServerOrigin) -> VersionFinding | None:
        wanted = (origin.name, origin.version)
        return next((finding for finding in self._findings if (finding.entry, finding.version) == wanted), None)

    def _finding_after(self, report: VersionReport) -> VersionFinding:
        """A check that has failed leaves what was known before it."""
        origin = report.origin
        earlier = self._finding_for(origin) if report.error else None
        return earlier or VersionFinding(
            origin.name, origin.version, report.latest, report.status, report.status_message
        )

    async def _check(self, server: str, origin: ServerOrigin) -> VersionReport:
        try:
            latest = await self._registry.get(origin.name, refresh=True)
            installed: RegistryRecord | None = latest.record
            if latest.record.version != origin.version:
                installed = await self._installed_record(origin, refresh=latest.stale is None)
        except BoxdError as error:
            return VersionReport(server, origin, error=error.message)

        version = None if latest.record.status == "deleted" else latest.record.version
        return VersionReport(
            server,
            origin,
            latest=version,
            step=version_step(origin.version, version) if version else "unknown",
            status=installed.status if installed else None,
            status_message=installed.status_message if installed else "",
            error=latest.stale.reason if latest.stale else None,
        )

    async def _installed_record(self, origin: ServerOrigin, *, refresh: bool) -> RegistryRecord | None:
        """Some registries keep only the latest version."""
        try:
            return (await self._registry.get(origin.name, origin.version, refresh=refresh)).record
        except NotFoundError:
            return None
