"""Installs Debian packages in a running container, as root.

The scripts are constants, and get the packages' names as arguments.
"""

import asyncio
import contextlib
import re
from collections import deque
from collections.abc import Mapping, Sequence

from boxd.backends import Image, Report
from boxd.backends.docker.execs import ExecResult
from boxd.backends.docker.running_container import RunningContainer
from boxd.backends.packages import BROWSER_PACKAGE, CHROMIUM_PROGRAMS, PackageInstall, Packages
from boxd.diagnostics import BoxKey, RaiseLimit, SetOption
from boxd.errors import ImageUnavailableError, SessionFailedError
from boxd.policy.plan import User
from boxd.telemetry.lines import report_lines

# Where the container has the certificates to trust. It lies in memory, so the image gets no trace of it.
CERTIFICATES = "/tmp/boxd-certificates.pem"

_ROOT = User(0, 0)
_KEPT_LINES = 200
_SOURCE_ADDRESS = re.compile(r"^'(https?://[^/']+)", re.MULTILINE)
_VARIABLES = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/root",
    "TMPDIR": "/tmp",
    "LC_ALL": "C",
    "DEBIAN_FRONTEND": "noninteractive",
}
_OPTIONS = (
    # apt would otherwise take a name that it does not know for a regular expression.
    "APT::Cmd::Pattern-Only=true",
    # All servers share the image. Whoever blocks the source of security updates must not get it built without them.
    "APT::Update::Error-Mode=any",
    # A gate answers no such lookup, and would report each as a refused host.
    "Acquire::EnableSrvRecords=false",
    "Acquire::Languages=none",
    "Dpkg::Use-Pty=0",
    "Dpkg::Options::=--force-unsafe-io",
    "Dpkg::Options::=--force-confold",
)

_CHECK_FOR_APT = "command -v apt-get && command -v dpkg-query"
_PRINT_SOURCES = "apt-get update --print-uris"
_RUN = 'exec "$@"'
# This succeeds if one of its arguments is a program that runs.
_TRY_PROGRAMS = 'for program; do "$program" --version && exit; done 2>/dev/null; exit 1'
# These two print those of their arguments that are not installed, and those that no source has.
_PRINT_MISSING = """
for name; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' -- "$name" 2>/dev/null)" = installed ] || echo "$name"
done
"""
_PRINT_UNKNOWN = """
apt-cache --all-names pkgnames >/tmp/names
for name; do grep -qxF -e "$name" /tmp/names || echo "$name"; done
"""
_CLEAN_UP = "apt-get clean; rm -rf /var/lib/apt/lists/*"


class Apt:
    """The package manager of one container, which was made from `base`."""

    def __init__(self, container: RunningContainer, base: Image, install: PackageInstall, report: Report) -> None:
        self._container = container
        self._base = base
        self._install = install
        self._report = report
        self._env: Mapping[str, str] = {**_VARIABLES, **install.proxies}

    async def find_missing(self, packages: Packages) -> list[str]:
        """Return the names of the packages that must be installed. This raises if the image has no apt for that."""
        try:
            needs_browser = packages.browser and not await self._has_browser()
            if not (packages.names or needs_browser):
                return []
            has_apt = (await self._ask(_CHECK_FOR_APT)).status == 0
        except SessionFailedError:
            # The container has stopped, because the image has no shell either.
            has_apt = False
        if not has_apt:
            raise ImageUnavailableError(
                f"The image {self._base.name} has no apt, so {', '.join(packages.all_names)} cannot be added to it.",
                fixes=[SetOption(BoxKey.IMAGE, purpose="To use one that is based on Debian, or that has them")],
            )

        printed = (await self._ask(_PRINT_MISSING, *packages.names)).output.split()
        missing = tuple(name for name in packages.names if name in printed)
        return list(Packages(missing, needs_browser).all_names)

    async def sources(self) -> list[str]:
        """Return the origins of the image's package sources, like "https://example.com"."""
        printed = await self._ask(_PRINT_SOURCES)
        return list(dict.fromkeys(_SOURCE_ADDRESS.findall(printed.output)))

    async def install(self, names: Sequence[str]) -> None:
        """Install these packages and what they depend on, and nothing that they only recommend."""
        await self._run_apt("update")

        # To apt, an unknown name that ends in `+` would mean the package without that sign.
        printed = (await self._ask(_PRINT_UNKNOWN, *names)).output.split()
        unknown = [name for name in names if name in printed]
        if unknown:
            raise ImageUnavailableError(
                f"box.packages: the sources of {self._base.name} have no package {', '.join(unknown)}.",
                "Correct the name. On Debian, `apt-cache search WORD` finds it.",
            )

        await self._run_apt("install", "--yes", "--no-install-recommends", "--no-remove", "--", *names)
        if self._install.packages.browser and not await self._has_browser():
            raise ImageUnavailableError(
                f"box.browser: in {self._base.name}, the package {BROWSER_PACKAGE} brings no browser that can run.",
                "Ubuntu has it only as a snap.",
                fixes=[SetOption(BoxKey.IMAGE, purpose="To use an image that is based on Debian itself")],
            )
        await self._ask(_CLEAN_UP)

    async def _has_browser(self) -> bool:
        return (await self._ask(_TRY_PROGRAMS, *CHROMIUM_PROGRAMS)).status == 0

    async def _ask(self, script: str, *args: str) -> ExecResult:
        """Run a script whose output is not for the user."""
        try:
            async with asyncio.timeout(self._install.max_silence_sec):
                command = await self._container.start_script(_ROOT, script, args, self._env)
                return await command.finish()
        except TimeoutError:
            raise self._silence_error() from None

    async def _run_apt(self, action: str, *args: str) -> None:
        options = list(_OPTIONS)
        if self._install.certificates:
            options.append(f"Acquire::https::CaInfo={CERTIFICATES}")
        argv = ["apt-get", "--quiet", *(word for option in options for word in ("-o", option)), action, *args]
        last_lines: deque[str] = deque(maxlen=_KEPT_LINES)

        def report(line: str) -> None:
            if not silence.expired():
                silence.reschedule(asyncio.get_running_loop().time() + self._install.max_silence_sec)
            last_lines.append(line)
            self._report(line)

        try:
            async with asyncio.timeout(self._install.max_silence_sec) as silence:
                command = await self._container.start_script(_ROOT, _RUN, argv, self._env)
                with contextlib.closing(command.stream):
                    await report_lines(command.stream, report)
        except TimeoutError:
            raise self._silence_error() from None
        if await command.exit_status() != 0:
            raise self._failure(action, last_lines)

    def _failure(self, action: str, lines: Sequence[str]) -> ImageUnavailableError:
        names = ", ".join(self._install.packages.all_names)
        advice = "The log has apt's reason."
        if action == "update" or any("Failed to fetch" in line for line in lines):
            advice += " Each of the image's package sources must be reached, and the log names any that was refused."
        return ImageUnavailableError(f"Adding {names} to {self._base.name} failed at `apt-get {action}`.", advice)

    def _silence_error(self) -> ImageUnavailableError:
        seconds = self._install.max_silence_sec
        return ImageUnavailableError(
            f"Adding packages to {self._base.name} made no progress for startup_timeout_sec ({seconds:g} s).",
            fixes=[RaiseLimit(BoxKey.STARTUP_TIMEOUT_SEC, seconds, purpose="If it is only slow")],
        )
