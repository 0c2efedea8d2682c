"""Asks the installers where they look when no index is set. These functions block.

A company's DNS may point those hosts at a mirror in its own network, so an install's gate has to know them.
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

from boxd.backends.bubblewrap.host import nvm_default

_TIMEOUT_SEC = 20
_ORIGIN = re.compile(r"https://[\w.-]+")
_COMPILE = ("pip", "compile", "--no-config", "--no-cache", "--no-header", "--quiet", f"--python={sys.executable}")
# What each installer has answered. One that failed, as it may on a busy machine, is asked again.
_known: dict[str, list[str]] = {}


def python_index() -> list[str]:
    if not _known.get("uv"):
        _known["uv"] = _origins_printed_by([find_uv_bin(), *_COMPILE, "--offline", "--emit-index-url", "-"])
    return _known["uv"]


def npm_registry() -> list[str]:
    """Empty on a host that has no npm."""
    nvms_node = nvm_default()
    directories = [os.path.dirname(nvms_node)] if nvms_node else []
    path = os.pathsep.join([*directories, os.environ.get("PATH", os.defpath)])
    npm = shutil.which("npm", path=path)
    if npm and not _known.get("npm"):
        _known["npm"] = _origins_printed_by([npm, "config", "get", "registry"], env={"PATH": path})
    return _known.get("npm", [])


def python_file_hosts(proxies: Mapping[str, str], certificates: str) -> list[str]:
    """Where the default Python index keeps its files. Only the index can tell, so this asks it for pip's."""
    command = [find_uv_bin(), *_COMPILE, "--no-build", "--no-deps", "--format=pylock.toml", "-"]
    with tempfile.TemporaryDirectory() as directory:
        env = {name: value for name, value in proxies.items() if value}
        if certificates:
            env["SSL_CERT_FILE"] = f"{directory}/ca.pem"
            Path(env["SSL_CERT_FILE"]).write_text(certificates)
        return _origins_printed_by(command, env=env, stdin="pip")


def _origins_printed_by(command: Sequence[str], *, env: Mapping[str, str] | None = None, stdin: str = "") -> list[str]:
    """Empty if it fails. The install then goes ahead, and its log names any host that it is refused."""
    # With an empty HOME and working directory it finds no settings of the user's, or of a project's.
    with tempfile.TemporaryDirectory() as home:
        Path(home, "package.json").write_text("{}")
        try:
            done = subprocess.run(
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
    return list(dict.fromkeys(_ORIGIN.findall(done.stdout)))
