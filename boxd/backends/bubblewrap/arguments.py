"""bwrap's command line. All of the hardening is here, but for the filters and the limits."""

import functools
import glob
import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from boxd.backends.bubblewrap.host import BIN, SYSTEM, Host
from boxd.model.config import MEGABYTE
from boxd.policy.paths import is_within
from boxd.policy.plan import SessionPlan, User

# All that a sandbox sees of /etc. The rest may hold keys and passwords.
_ETC = (
    *("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "os-release", "localtime", "timezone"),
    *("services", "protocols", "mime.types", "gai.conf", "fonts", "python3*", "java*", "crypto-policies"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates"),
    *("pki/ca-trust", "pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf"),
)
_SHARED_MEMORY_BYTES = 64 * MEGABYTE


@dataclass(frozen=True)
class Bind:
    source: str | Path
    target: str
    writable: bool = False
    device: bool = False

    @property
    def option(self) -> str:
        if self.device:
            return "--dev-bind"
        return "--bind" if self.writable else "--ro-bind"


def isolation(plan: SessionPlan, user: User) -> list[str]:
    words = ["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
    words += ["--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    if not plan.network:
        words.append("--unshare-net")
    if os.geteuid():
        words.append("--unshare-user")
    elif user.uid:
        # In a user namespace of root's, any uid would still be root to the host's files. `become` really changes it.
        words += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--cap-add", "CAP_SETPCAP"]
    return words


def become(user: User) -> list[str]:
    """What goes before the command, inside the sandbox."""
    if user.uid == os.geteuid():
        return []
    ids = (f"--reuid={user.uid}", f"--regid={user.gid}", "--clear-groups")
    return ["setpriv", *ids, "--inh-caps=-all", "--bounding-set=-all", "--"]


def file_system(bwrap: str, plan: SessionPlan, host: Host, binds: Sequence[Bind], hidden: Sequence[Path]) -> list[str]:
    """`hidden` are covered if they lie among the system's files."""
    system = [path for path in SYSTEM if os.path.exists(path)]
    links = {path: os.readlink(path) for path in system if os.path.islink(path)}
    links |= {f"{BIN}/python{version}": str(host.python.executable) for version in ("", "3", host.python.version)}
    shown = [path for path in system if path not in links]
    shown += [path for name in _ETC for path in glob.glob(f"/etc/{name}") if os.path.exists(path)]
    if plan.network:
        shown += filter(os.path.exists, ["/etc/resolv.conf"])
    own = [Bind(path, path) for path in shown] + [
        Bind(host.uv.with_name(name), f"{BIN}/{name}") for name in ("uv", "uvx")
    ]
    for source, place in (part for runtime in host.runtimes for part in runtime.parts):
        if source.is_symlink() and source.is_file():  # npm finds its files from where the link leads.
            links[str(place)] = os.readlink(source)
        elif source.exists():
            own.append(Bind(source, str(place)))
    live = [Bind(mount.source.resolved, mount.target, mount.writable) for mount in plan.mounts]
    # A mount must be made before those inside it.
    everything = sorted([*own, *binds, *live], key=lambda bind: bind.target.count("/"))

    def scratch(path: str, size: int) -> list[str]:
        return ["--perms", "1777", *(["--size", str(size)] if _has_option(bwrap, "--size") else []), "--tmpfs", path]

    words = ["--proc", "/proc", "--dev", "/dev", *scratch("/dev/shm", _SHARED_MEMORY_BYTES)]
    words += scratch("/tmp", plan.limits.memory_mb * MEGABYTE // 2)
    sealed, made = ["/", "/dev", "/proc"], {"/", "/tmp"}
    for target in [*(bind.target for bind in everything), *links]:
        for parent in map(str, reversed(PurePosixPath(target).parents)):
            if parent not in made and not any(is_within(parent, bind.target) for bind in everything):
                made.add(parent)
                # A write beside a mount would seem to succeed and then vanish, so its parents in /tmp are sealed too.
                is_in_scratch = os.path.dirname(parent) == "/tmp"
                words += ["--perms", "0755", "--tmpfs" if is_in_scratch else "--dir", parent]
                sealed += [parent] * is_in_scratch
    for bind in everything:
        words += [bind.option, str(bind.source), bind.target]
    for target, content in links.items():
        if not any(is_within(target, bind.target) for bind in everything):
            words += ["--symlink", content, target]
    for path in map(os.path.realpath, hidden):
        if os.path.exists(path) and any(is_within(path, bind.target) for bind in own):
            words += (
                ["--tmpfs", path, "--remount-ro", path] if os.path.isdir(path) else ["--ro-bind", "/dev/null", path]
            )
    return words + [word for path in sealed for word in ("--remount-ro", path)]


@functools.cache
def _has_option(bwrap: str, option: str) -> bool:
    return option in subprocess.run([bwrap, "--help"], capture_output=True, text=True).stdout.split()
