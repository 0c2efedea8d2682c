"""Makes the Chromium of an image one that libraries find, and that starts inside a sandbox.

Nothing of this is in the image, so it is the same on every backend. It is a few read-only trees around the scripts
in images/browser: `chrome` starts the browser, `start` goes before each command of a session, and `sudo` answers
Playwright's installer.
"""

import os
import tempfile
from dataclasses import replace

from boxd.backends import TREES, ArtifactId, ArtifactKind, Artifacts, DirectoryWriter, Image, Layer, Tree
from boxd.backends.inline_files import InlineFiles
from boxd.backends.packages import CHROMIUM_PROGRAMS, HOST_CHROME
from boxd.policy.plan import Plan
from boxd.shipped import shipped

# All servers share this artifact, which lasts until the daemon stops.
_FILES = ArtifactId(ArtifactKind.TEMPORARY, "browser")
_DIRECTORY = f"{TREES}/browser"
_LAUNCHER = f"{_DIRECTORY}/chrome"
_TREES = (
    Tree(_DIRECTORY, (Layer(_FILES),)),
    # Playwright and Puppeteer look here for the channel `chrome`, which their MCP servers use.
    Tree("/opt/google/chrome", (Layer(_FILES, "google"),)),
    # Debian's /usr/bin/chromium runs the files in this directory.
    Tree("/etc/chromium.d", (Layer(_FILES, "debian"),)),
)
_COMMANDS = ("chrome", "chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
_VARIABLES = {
    "CHROME_BIN": _LAUNCHER,
    "CHROME_DEVTOOLS_MCP_NO_UPDATE_CHECKS": "1",
    "CHROME_PATH": _LAUNCHER,
    "PUPPETEER_EXECUTABLE_PATH": _LAUNCHER,
    "PUPPETEER_SKIP_DOWNLOAD": "true",
    "PUPPETEER_SKIP_CHROMIUM_DOWNLOAD": "true",
    "PLAYWRIGHT_SKIP_BROWSER_DOWNLOAD": "1",
    "PLAYWRIGHT_SKIP_BROWSER_GC": "1",
}

# Each release of Playwright looks for a directory that is named after one revision of each program. These numbers
# reach from 2021 to several years from now.
_PLAYWRIGHT_REVISIONS = {
    "chromium": range(900, 1500),
    "chromium_headless_shell": range(1140, 1500),
    # It is only for recording videos, but `playwright install chromium` would download it.
    "ffmpeg": range(1005, 1040),
}
# Where the releases expect the browser inside such a directory.
_PLAYWRIGHT_PROGRAMS = (
    "chrome-linux/chrome",
    "chrome-linux/headless_shell",
    "chrome-linux64/chrome",
    "chrome-linux-arm64/chrome",
    "chrome-headless-shell-linux64/chrome-headless-shell",
    "chrome-headless-shell-linux-arm64/chrome-headless-shell",
)


class BrowserFiles:
    """Gives images the trees and the variables that lead to their browser."""

    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts = artifacts
        self._is_stored = False

    async def add_to(self, image: Image, plan: Plan) -> Image:
        """Return the same image with those. Its id stays, since they change nothing that an install makes."""
        if not (self._is_stored and await self._artifacts.exists(_FILES)):
            await self._artifacts.put(_FILES, _BrowserSource())
            self._is_stored = True

        env = {**_VARIABLES, **image.env}
        if not any(mount.writable for mount in plan.session.mounts):
            # Playwright's server would save files in the folder that the editor has open, which it cannot write.
            env["PLAYWRIGHT_MCP_IGNORE_ROOTS"] = "true"
        return replace(
            image,
            path=f"{_DIRECTORY}/bin:{image.path}",
            env=env,
            trees=(*image.trees, *_TREES),
            wrapper=(f"{_DIRECTORY}/start",),
        )


class _BrowserSource:
    """A `FileSource` with the scripts, and with the links that lead to `chrome`."""

    def write_to(self, directory: DirectoryWriter) -> None:
        scripts = shipped("images") / "browser"
        first_line, _, rest = (scripts / "chrome").read_text().partition("\n")
        programs = " ".join((*CHROMIUM_PROGRAMS, f"{HOST_CHROME}/chrome"))
        add_script(directory, "chrome", f'{first_line}\nprograms="{programs}"\n{rest}')
        add_script(directory, "start", (scripts / "start").read_text())
        add_script(directory, "sudo", (scripts / "sudo").read_text())

        links = {"google/chrome": _LAUNCHER, "build/ffmpeg-linux": "/usr/bin/ffmpeg"}
        links["bin/sudo"] = f"{_DIRECTORY}/sudo"
        links |= {f"bin/{command}": _LAUNCHER for command in _COMMANDS}
        links |= {f"build/{program}": _LAUNCHER for program in _PLAYWRIGHT_PROGRAMS}
        for name, revisions in _PLAYWRIGHT_REVISIONS.items():
            links |= {f"playwright/{name}-{revision}": f"{_DIRECTORY}/build" for revision in revisions}
        files = {"build/INSTALLATION_COMPLETE": b"", "debian/boxd": f'exec {_LAUNCHER} "$@"\n'.encode()}
        InlineFiles(files, links).write_to(directory)


def add_script(directory: DirectoryWriter, name: str, text: str) -> None:
    """Add a file that can be run."""
    # Only the copy of a file can be executable, and an installer of boxd may not have kept the script's mode.
    with tempfile.TemporaryFile(buffering=0) as file:
        size = file.write(text.encode())
        os.fchmod(file.fileno(), 0o755)
        file.seek(0)
        directory.copy_file(name, file, size, None)
