"""Checks that the host has the packages that a plan asks for. boxd never installs anything on the host."""

import os
import shutil
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path

from boxd.backends import Image, Report
from boxd.backends.bubblewrap.host import SYSTEM_PATH
from boxd.backends.packages import BROWSER_PACKAGE, CHROMIUM_PROGRAMS, PackageInstall, Packages
from boxd.diagnostics import InstallOnHost
from boxd.errors import ImageUnavailableError
from boxd.tasks import in_thread

# Where Google's package has its Chrome. It serves where the distribution has no Chromium, as on Ubuntu.
GOOGLE_CHROME = "/opt/google/chrome"

_DPKG_STATUS = Path("/var/lib/dpkg/status")
_DPKG_FORMAT = "${db:Status-Status}, ${Package}, ${Provides}\n"
_QUERY_TIMEOUT_SEC = 30
# Each of these commands succeeds if another package manager has installed the package that is named after it.
_OTHER_QUERIES = (("rpm", "--query", "--whatprovides"), ("pacman", "--query"), ("apk", "info", "--installed"))


class HostPackages:
    """The `PackageImages` of bubblewrap. The host is its only image, so that either has the packages or is refused."""

    def __init__(self) -> None:
        self._installed: set[str] = set()
        # When dpkg's database had last changed, as of reading `_installed` from it.
        self._installed_as_of: int | None = None

    async def find(self, base: Image, packages: Packages) -> Image:
        await in_thread(self._check, packages)
        return base

    async def make(self, base: Image, install: PackageInstall, report: Report) -> Image:
        return await self.find(base, install.packages)

    async def collect(self, kept_ids: Collection[str]) -> int:
        return 0

    def _check(self, packages: Packages) -> None:
        has_dpkg = _is_managed_by_dpkg()
        missing = self._missing_by_dpkg(packages.names) if has_dpkg else self._missing_without_dpkg(packages.names)
        lacks_browser = packages.browser and not _has_browser()
        lacking = Packages(tuple(missing), lacks_browser).all_names
        if not lacking:
            return

        advice = []
        if missing and not has_dpkg:
            advice.append(
                "Those are Debian's names. If this system has the same under another name, put that in box.packages."
            )
        if lacks_browser:
            advice.append(f"Google Chrome will do in place of {BROWSER_PACKAGE}, but a snap will not.")
        raise ImageUnavailableError(
            f"box.{'packages' if missing else 'browser'}: bubblewrap runs the host's programs, "
            f"and the system has no {', '.join(lacking)}.",
            " ".join(advice),
            fixes=[InstallOnHost(" ".join(lacking))],
        )

    def _missing_by_dpkg(self, names: Sequence[str]) -> list[str]:
        changed_at = _DPKG_STATUS.stat().st_mtime_ns
        if names and changed_at != self._installed_as_of:
            listing = _query("dpkg-query", "--show", "--showformat", _DPKG_FORMAT) or ""
            self._installed = _installed_names(listing)
            self._installed_as_of = changed_at if listing else None
        # A program may also have been put there by hand.
        return [name for name in names if name not in self._installed and not _is_a_program(name)]

    def _missing_without_dpkg(self, names: Sequence[str]) -> list[str]:
        for name in names:
            if name not in self._installed and any(_query(*query, name) is not None for query in _OTHER_QUERIES):
                self._installed.add(name)
        return [name for name in names if name not in self._installed and not _is_a_program(name)]


def _is_managed_by_dpkg() -> bool:
    """Another distribution may have dpkg for building packages. Its database is then empty."""
    return _DPKG_STATUS.exists() and _DPKG_STATUS.stat().st_size > 0 and _is_a_program("dpkg-query")


def _installed_names(listing: str) -> set[str]:
    """Return the names of the installed packages in dpkg's listing, and the other names that they provide."""
    names: set[str] = set()
    for line in listing.splitlines():
        status, *entries = line.split(", ")
        if status == "installed":
            # What a package provides may have a version after it, in brackets.
            names.update(entry.partition(" ")[0] for entry in entries if entry)
    return names


def _query(program: str, *args: str) -> str | None:
    """Return what a package manager prints, or None if it fails or the system does not have it."""
    try:
        return subprocess.check_output(
            [program, *args], env={"PATH": SYSTEM_PATH}, stderr=subprocess.DEVNULL, timeout=_QUERY_TIMEOUT_SEC
        ).decode(errors="replace")
    except (OSError, subprocess.SubprocessError):
        return None


def _is_a_program(name: str) -> bool:
    return shutil.which(name, path=SYSTEM_PATH) is not None


def _has_browser() -> bool:
    return any(os.access(program, os.X_OK) for program in (*CHROMIUM_PROGRAMS, f"{GOOGLE_CHROME}/chrome"))
