"""What a backend is told when Debian packages are to be added to an image."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from boxd.backends.egress import Egress
from boxd.policy.plan import Limits

BROWSER_PACKAGE = "chromium"
# Where bubblewrap shows the host's Google Chrome, since boxd's own launcher takes that browser's usual place.
HOST_CHROME = "/opt/host-chrome"
# Where distributions have Chromium's program. The command on their PATH is only a script that adds options.
CHROMIUM_PROGRAMS = (
    "/usr/lib/chromium/chromium",
    "/usr/lib/chromium/chrome",
    "/usr/lib/chromium-browser/chromium-browser",
    "/usr/lib64/chromium/chrome",
    "/usr/lib64/chromium-browser/chromium-browser",
)


@dataclass(frozen=True)
class Packages:
    """The system software that an image is to have."""

    # The names of Debian packages, in order.
    names: tuple[str, ...]
    # Whether it is to have one of CHROMIUM_PROGRAMS.
    browser: bool = False

    @property
    def all_names(self) -> tuple[str, ...]:
        """The names, with that of the browser's package."""
        if self.browser and BROWSER_PACKAGE not in self.names:
            return *self.names, BROWSER_PACKAGE
        return self.names


@dataclass(frozen=True)
class PackageInstall:
    """The packages to add to an image, and the bounds of the sandbox that installs them."""

    packages: Packages
    limits: Limits
    # The most that the packages may add to the image.
    max_size_mb: int
    # How long the installer may print nothing.
    max_silence_sec: float
    # Whether it has the whole network.
    network: bool
    # This is set if it has a gate. It is given the addresses of the image's package sources, and returns that gate.
    open_gate: Callable[[Sequence[str]], Egress] | None
    # The proxy variables for the installer, which may hold a password. They must not end up in the image.
    proxies: Mapping[str, str] = field(repr=False)
    # The certificates to trust, as PEM text. If it is empty, the image's own are used.
    certificates: str = field(repr=False)
