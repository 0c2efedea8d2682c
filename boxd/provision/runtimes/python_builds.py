"""Gets the builds of Python that uv uses, which are those of python-build-standalone.

uv has the list of them with their checksums. It verifies and unpacks an archive, but never gets the network: boxd
downloads the archive, so that `install_network` holds for each redirect too.
"""

import json
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from packaging.version import Version
from uv import find_uv_bin

from boxd.errors import ImageUnavailableError
from boxd.provision.install.manifests import get_table
from boxd.provision.runtimes.downloads import MAX_ARCHIVE_MB, MAX_LIST_MB, Downloader, OutOfReachError
from boxd.provision.runtimes.mirrors import Mirrors
from boxd.provision.runtimes.runtime import Platform, Runtime
from boxd.tasks import in_thread

_UV_TIMEOUT_SEC = 300
# A mirror has the files that follow this in the makers' addresses.
_BEFORE_A_RELEASE = "/python-build-standalone/releases/download/"
_ARCHIVE_NAME = re.compile(r"\w[\w.+-]*")
# uv's names for the platforms whose names are not simply the machine and the C library.
_PLATFORMS = {"armv7l-gnu": "armv7-gnueabihf", "ppc64le-gnu": "powerpc64le-gnu", "i686-gnu": "x86-gnu"}
_MIRROR_ADVICE = "Check python_mirror and python_downloads under [install] in boxd.toml."


@dataclass(frozen=True)
class _PythonBuild:
    """One archive of Python."""

    # uv's name for it, like cpython-3.12.1-linux-x86_64-gnu.
    key: str
    url: str


class PythonBuilds:
    """The builds of Python for one platform. `folder` is an empty directory to work in. Call `versions` first."""

    def __init__(self, mirrors: Mirrors, downloader: Downloader, platform: Platform, folder: Path) -> None:
        self._mirrors = mirrors
        self._downloader = downloader
        self._folder = folder
        plain_name = f"{platform.machine}-{platform.libc}"
        self._key = re.compile(rf"cpython-(3\.\d+\.\d+)-linux-{re.escape(_PLATFORMS.get(plain_name, plain_name))}")
        self._builds: dict[Version, _PythonBuild] = {}
        # The operator's list, if there is one.
        self._list = folder / "downloads.json"
        self._list_options = [f"--python-downloads-json-url={self._list}"] if mirrors.python_list else []

    async def versions(self) -> list[Version]:
        """Return the released versions that are built for the platform."""
        if self._mirrors.forbids_python_downloads:
            raise OutOfReachError(
                "Your settings for uv forbid downloading one.",
                'To allow it, set UV_PYTHON_DOWNLOADS = "automatic" in `env` under [install] in boxd.toml.',
            )
        if self._mirrors.python_list:
            await self._downloader.save(self._mirrors.python_list, self._list, MAX_LIST_MB)

        everything = ("--only-downloads", "--all-versions", "--all-platforms", "--all-arches", "--output-format=json")
        for entry in json.loads(await in_thread(self._run_uv, "list", *everything)):
            found = self._key.fullmatch(entry["key"])
            if found:
                self._builds.setdefault(Version(found[1]), _PythonBuild(entry["key"], entry["url"]))
        return list(self._builds)

    async def unpack(self, runtime: Runtime) -> Path:
        """Download and verify one version, and return the directory that has its `bin`."""
        build = self._builds[runtime.version]
        entry = self._listed_entry(runtime.version, build) if self._mirrors.python_list else None
        url = entry["url"] if entry else build.url
        in_a_mirror = url.partition(_BEFORE_A_RELEASE)[2]
        if self._mirrors.python and in_a_mirror:
            mirror = self._mirrors.python.rstrip("/")
            url = f"{mirror}/{unquote(in_a_mirror) if mirror.startswith('/') else in_a_mirror}"

        name = unquote(url.partition("?")[0].rpartition("/")[2])
        if not _ARCHIVE_NAME.fullmatch(name):
            raise ImageUnavailableError(f"The address of {build.key} does not end in a file's name.", _MIRROR_ADVICE)
        own_mirror = self._folder / "mirror"
        archive = own_mirror / name if entry else own_mirror / unquote(in_a_mirror)
        archive.parent.mkdir(parents=True)
        await self._downloader.save(url, archive, MAX_ARCHIVE_MB)

        options = [f"--install-dir={self._folder / 'installed'}", "--no-bin"]
        if entry:
            self._list.write_text(json.dumps({build.key: entry | {"url": archive.as_uri()}}))
        else:
            options.append(f"--mirror={own_mirror.as_uri()}")
        await in_thread(self._run_uv, "install", *options, build.key)

        installed = self._folder / "installed" / build.key
        await in_thread(_record_place, installed, runtime.directory)
        return installed

    def _listed_entry(self, version: Version, build: _PythonBuild) -> dict[str, Any]:
        """Return a build's entry in the operator's list. uv would take an archive that has no checksum there."""
        for entry in json.loads(self._list.read_bytes()).values():
            is_that_version = (entry["major"], entry["minor"], entry["patch"]) == version.release
            has_that_file = unquote(entry["url"].rpartition("/")[2]) == unquote(build.url.rpartition("/")[2])
            if is_that_version and has_that_file and entry.get("sha256"):
                return get_table(entry)
        raise ImageUnavailableError(f"The list of Python's builds has no sha256 for {build.key}.", _MIRROR_ADVICE)

    def _run_uv(self, subcommand: str, *arguments: str) -> str:
        """Run `uv python`, without the network and without any settings of the user's. This blocks."""
        isolation = ("--offline", "--no-config", "--no-cache", "--color=never")
        argv = [find_uv_bin(), "python", subcommand, *isolation, *self._list_options, *arguments]
        env = {"HOME": str(self._folder), "TMPDIR": str(self._folder), "PATH": os.defpath}
        done = subprocess.run(
            argv, capture_output=True, text=True, errors="replace", cwd=self._folder, env=env, timeout=_UV_TIMEOUT_SEC
        )
        if done.returncode == 0:
            return done.stdout

        if subcommand == "list":
            message = "The list of Python's builds is not in the form that uv reads."
        elif "hash mismatch" in done.stderr.lower():
            message = "Its archive was refused: its checksum is not the published one."
        else:
            message = "Its archive could not be unpacked."
        raise ImageUnavailableError(message, _MIRROR_ADVICE, log=done.stderr)


def _record_place(installed: Path, place: str) -> None:
    """Tell Python's build settings where sandboxes have it, so that a compiler finds its headers and its library."""
    for path in installed.glob("lib/python3*/_sysconfigdata*.py"):
        if path.resolve().is_relative_to(installed.resolve()):
            path.write_bytes(path.read_bytes().replace(os.fsencode(installed), place.encode()))
