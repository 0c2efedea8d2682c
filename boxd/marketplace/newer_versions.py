"""Asks the registry whether the installed servers have newer versions."""

import asyncio
from dataclasses import dataclass

from boxd.errors import BoxdError
from boxd.marketplace.registry_client import RegistryClient
from boxd.marketplace.registry_records import EntryStatus
from boxd.marketplace.version_order import VersionStep, version_step
from boxd.model.origin import ServerOrigin
from boxd.registry.servers import Servers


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


class NewerVersions:
    """Finds newer versions, and remembers them so that a list of the servers need not wait for the registry."""

    def __init__(self, registry: RegistryClient, servers: Servers) -> None:
        self._registry = registry
        self._servers = servers
        # What the last check found, by the entries' names.
        self._latest: dict[str, str] = {}

    def known_for(self, origin: ServerOrigin | None) -> str | None:
        """Return the newer version that the last check found for a server, if it found one."""
        if origin is None or origin.source != "registry":
            return None
        latest = self._latest.get(origin.name, origin.version)
        return latest if version_step(origin.version, latest) == "newer" else None

    async def check(self) -> list[VersionReport]:
        """Report on each server that was installed from the registry, in the order of their names."""
        origins = {name: spec.origin for name, spec in self._servers.saved().items()}
        reports = await asyncio.gather(
            *(self._check(name, origin) for name, origin in origins.items() if origin and origin.source == "registry")
        )
        self._latest = {report.origin.name: report.latest for report in reports if report.latest}
        return reports

    async def _check(self, server: str, origin: ServerOrigin) -> VersionReport:
        try:
            latest = await self._registry.get(origin.name, refresh=True)
            installed = latest
            if latest.record.version != origin.version:
                installed = await self._registry.get(origin.name, origin.version, refresh=latest.stale is None)
        except BoxdError as error:
            return VersionReport(server, origin, error=error.message)

        version = None if latest.record.status == "deleted" else latest.record.version
        return VersionReport(
            server,
            origin,
            latest=version,
            step=version_step(origin.version, version) if version else "unknown",
            status=installed.record.status,
            status_message=installed.record.status_message,
            error=latest.stale.reason if latest.stale else None,
        )
