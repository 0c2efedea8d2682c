"""Asks uv and npm which index they use when none is set.

A company's DNS may point those hosts at a mirror in its own network, so the gate of an install has to know them.

Each function returns origins, like "https://example.com". It runs the installer, so call it in a thread. If the
installer fails, the list is empty. The install then goes ahead, and its log names any host that the gate refuses.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from uv import find_uv_bin

from boxd.nvm import nvm_default

_TIMEOUT_SEC = 20
_ORIGIN = re.compile(r"https://[\w.-]+")
_UV_COMPILE = ("pip", "compile", "--no-config", "--no-cache", "--no-header", "--quiet", f"--python={sys.executable}")

# What each installer has answered. An installer that failed, as it may on a busy machine, is asked again.
_cached_origins: dict[str, list[str]] = {}


def python_index() -> list[str]:
    """Return the origin of uv's default index."""
    if not _cached_origins.get("uv"):
        command = [find_uv_bin(), *_UV_COMPILE, "--offline", "--emit-index-url", "-"]
        _cached_origins["uv"] = _origins_printed_by(command)
    return _cached_origins["uv"]


def npm_registry() -> list[str]:
    """Return the origin of npm's default registry, or nothing on a host that has no npm."""
    path = os.environ.get("PATH", os.defpath)
    nvm_node = nvm_default()
    if nvm_node:
        path = os.pathsep.join([os.path.dirname(nvm_node), path])

    npm = shutil.which("npm", path=path)
    if npm and not _cached_origins.get("npm"):
        # The machine's own file of settings may name a mirror.
        command = [npm, "config", "get", "registry", f"--globalconfig={os.devnull}"]
        _cached_origins["npm"] = _origins_printed_by(command, env={"PATH": path})
    return _cached_origins.get("npm", [])


def python_file_hosts(proxies: Mapping[str, str], certificates: str) -> list[str]:
    """Return the origins at which the default Python index keeps its files.

    Only the index can tell, so this asks it, over the network, where the files of the package `pip` are.
    """
    command = [find_uv_bin(), *_UV_COMPILE, "--no-build", "--no-deps", "--format=pylock.toml", "-"]
    env = {name: value for name, value in proxies.items() if value}

    with tempfile.TemporaryDirectory() as directory:
        if certificates:
            bundle = Path(directory, "ca.pem")
            bundle.write_text(certificates)
            env["SSL_CERT_FILE"] = str(bundle)
        return _origins_printed_by(command, env=env, stdin="pip")


def _origins_printed_by(command: Sequence[str], *, env: Mapping[str, str] | None = None, stdin: str = "") -> list[str]:
    # With an empty HOME and working directory, the installer finds no settings of the user's or of a project's.
    with tempfile.TemporaryDirectory() as home:
        # Without this file, npm would look for a project in the directories above.
        Path(home, "package.json").write_text("{}")
        try:
            result = subprocess.run(
                command,
                input=stdin,
                capture_output=True,
                text=True,
                cwd=home,
                env={"HOME": home, **(env or {})},
                timeout=_TIMEOUT_SEC,
            )
        except (OSError, subprocess.TimeoutExpired):
            return []

    origins = _ORIGIN.findall(result.stdout)
    return list(dict.fromkeys(origins))
