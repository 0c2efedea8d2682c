"""Gets Node's own releases, and verifies each against the checksums that are published with it."""

import hashlib
import json
import re
from pathlib import Path

from packaging.version import Version

from boxd.errors import ImageUnavailableError
from boxd.provision.install.manifests import as_tables
from boxd.provision.runtimes.archives import unpack
from boxd.provision.runtimes.downloads import MAX_ARCHIVE_MB, MAX_LIST_MB, Downloader
from boxd.provision.runtimes.mirrors import Mirrors
from boxd.provision.runtimes.runtime import Platform, Runtime
from boxd.tasks import in_thread

_RELEASES = "https://nodejs.org/dist"
_RELEASED_VERSION = re.compile(r"v\d{1,4}\.\d{1,4}\.\d{1,4}")
# Node's names for the machines that `uname -m` calls otherwise.
_ARCHITECTURES = {"x86_64": "x64", "aarch64": "arm64", "i686": "x86"}
_MIRROR_ADVICE = "Check the mirror, which is node_mirror under [install] in boxd.toml."


class NodeBuilds:
    """The releases of Node for one platform. `folder` is an empty directory to work in."""

    def __init__(self, mirrors: Mirrors, downloader: Downloader, platform: Platform, folder: Path) -> None:
        self._base = (mirrors.node or _RELEASES).rstrip("/")
        self._downloader = downloader
        self._folder = folder
        self._build = f"linux-{_ARCHITECTURES.get(platform.machine, platform.machine)}"
        if platform.libc == "musl":
            self._build += "-musl"

    async def versions(self) -> list[Version]:
        """Return the versions that are built for the platform."""
        index = await self._save("index.json", MAX_LIST_MB)
        try:
            releases = as_tables(json.loads(index.read_bytes()))
        except (ValueError, RecursionError):
            raise ImageUnavailableError("The list of Node's releases is not valid JSON.", _MIRROR_ADVICE) from None

        versions = []
        for release in releases:
            builds = release.get("files")
            is_built = not isinstance(builds, list) or self._build in builds
            if is_built and _RELEASED_VERSION.fullmatch(str(release.get("version"))):
                versions.append(Version(release["version"]))
        return versions

    async def unpack(self, runtime: Runtime) -> Path:
        """Download and verify one version, and return the directory that has its `bin`."""
        release = f"v{runtime.version}"
        listing = await self._save(f"{release}/SHASUMS256.txt", MAX_LIST_MB)
        lines = re.findall(r"(?m)^([0-9a-f]{64}) [ *](\S+)\s*$", listing.read_text(errors="replace"))
        checksums = {name: checksum for checksum, name in lines}

        names = [f"node-{release}-{self._build}.tar.{suffix}" for suffix in ("gz", "xz")]
        name = next((name for name in names if name in checksums), None)
        if name is None:
            raise ImageUnavailableError(f"SHASUMS256.txt has no checksum for {names[0]}.", _MIRROR_ADVICE)

        archive = await self._save(f"{release}/{name}", MAX_ARCHIVE_MB)
        if await in_thread(_sha256, archive) != checksums[name]:
            raise ImageUnavailableError(f"{name} was refused: its checksum is not the published one.", _MIRROR_ADVICE)
        await in_thread(unpack, archive, self._folder / "node")
        return self._folder / "node"

    async def _save(self, path: str, max_mb: int) -> Path:
        file = self._folder / path.rpartition("/")[2]
        await self._downloader.save(f"{self._base}/{path}", file, max_mb)
        return file


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
