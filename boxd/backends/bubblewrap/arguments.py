"""Builds bwrap's command line, which decides a sandbox's namespaces, its user and the files that it sees.

All of the hardening is here, except for the seccomp filter, the abstract sockets and the limits.
"""

import functools
import glob
import os
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from boxd.backends.bubblewrap.host import BIN, SYSTEM_DIRECTORIES, Host
from boxd.backends.bubblewrap.packages import GOOGLE_CHROME
from boxd.backends.packages import HOST_CHROME
from boxd.model.config import MEGABYTE
from boxd.policy.paths import is_within
from boxd.policy.plan import SessionPlan, User

# These patterns match all that a sandbox sees of the host's /etc. The rest may hold keys and passwords.
_VISIBLE_IN_ETC = (
    *("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "os-release", "localtime", "timezone"),
    *("services", "protocols", "mime.types", "gai.conf", "fonts", "python3*", "java*", "crypto-policies"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates"),
    *("pki/ca-trust", "pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf"),
)
_SHARED_MEMORY_BYTES = 64 * MEGABYTE


@dataclass(frozen=True)
class Bind:
    """A file or a directory of the host, `source`, that appears in a sandbox at `target`."""

    source: str | Path
    target: str
    writable: bool = False
    device: bool = False

    def arguments(self) -> list[str]:
        """Return the arguments that make bwrap mount it."""
        if self.device:
            option = "--dev-bind"
        elif self.writable:
            option = "--bind"
        else:
            option = "--ro-bind"
        return [option, str(self.source), self.target]


@dataclass(frozen=True)
class _HostFiles:
    """The host's programs and settings, as every sandbox gets them."""

    binds: list[Bind]
    # The symbolic links to make in the sandbox. Each path maps to where its link leads.
    links: dict[str, str]


def isolation(plan: SessionPlan, user: User) -> list[str]:
    """Return the arguments that give a sandbox its own namespaces, and take its privileges away."""
    arguments = ["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
    arguments += ["--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    if not plan.network:
        arguments.append("--unshare-net")

    if os.geteuid() != 0:
        arguments.append("--unshare-user")
    elif user.uid != 0:
        # In a user namespace that root made, any uid would still be root to the host's files. So root makes none, and
        # leaves the sandbox just the capabilities with which `switch_user` changes the real uid.
        arguments += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--cap-add", "CAP_SETPCAP"]
    return arguments


def switch_user(user: User) -> list[str]:
    """Return the words that go before the command to run it as `user`, with no capabilities.

    There are none if that is the daemon's own user.
    """
    if user.uid == os.geteuid():
        return []
    ids = [f"--reuid={user.uid}", f"--regid={user.gid}", "--clear-groups"]
    return ["setpriv", *ids, "--inh-caps=-all", "--bounding-set=-all", "--"]


def file_system(
    bwrap: str, plan: SessionPlan, host: Host, session_binds: Sequence[Bind], hidden: Sequence[Path]
) -> list[str]:
    """Return the arguments that build a sandbox's file system. bwrap carries them out in order. This blocks.

    The sandbox gets the host's programs, the session's own files and the plan's mounts. Any path in `hidden` that
    lies among the host's programs is covered up.
    """
    host_files = _find_host_files(host, has_network=plan.network)
    if plan.browser and os.path.isdir(GOOGLE_CHROME):
        host_files.binds.append(Bind(GOOGLE_CHROME, HOST_CHROME))
    plan_binds = [Bind(mount.source.resolved, mount.target, mount.writable) for mount in plan.mounts]
    binds = [*host_files.binds, *session_binds, *plan_binds]
    # A mount must be made before those inside it.
    binds.sort(key=lambda bind: bind.target.count("/"))

    arguments = ["--proc", "/proc", "--dev", "/dev"]
    arguments += _scratch_directory(bwrap, "/dev/shm", _SHARED_MEMORY_BYTES)
    arguments += _scratch_directory(bwrap, "/tmp", plan.limits.memory_mb * MEGABYTE // 2)

    to_make_read_only = ["/", "/dev", "/proc"]
    for parent in _missing_parents(binds, host_files.links):
        if os.path.dirname(parent) == "/tmp":
            # /tmp is writable, so a write beside a mount in it would seem to succeed, and then vanish with the sandbox.
            # The mount's parents therefore get a file system of their own, which can be made read-only.
            arguments += ["--perms", "0755", "--tmpfs", parent]
            to_make_read_only.append(parent)
        else:
            arguments += ["--perms", "0755", "--dir", parent]

    for bind in binds:
        arguments += bind.arguments()
    for path, destination in host_files.links.items():
        if not _is_mounted(path, binds):
            arguments += ["--symlink", destination, path]
    arguments += _cover_up(hidden, host_files.binds)

    # This comes last, because the steps above make their mount points in these directories.
    for path in to_make_read_only:
        arguments += ["--remount-ro", path]
    return arguments


def _find_host_files(host: Host, *, has_network: bool) -> _HostFiles:
    """Find the system's directories, the harmless part of /etc, uv, and the Python and the Node in use."""
    binds = []
    links = {}
    for path in SYSTEM_DIRECTORIES:
        if not os.path.exists(path):
            continue
        if os.path.islink(path):
            links[path] = os.readlink(path)
        else:
            binds.append(Bind(path, path))

    binds += [Bind(path, path) for path in _visible_paths_in_etc(has_network=has_network)]

    for name in ("python", "python3", f"python{host.python.version}"):
        links[f"{BIN}/{name}"] = str(host.python.executable)
    for name in ("uv", "uvx"):
        binds.append(Bind(host.uv.with_name(name), f"{BIN}/{name}"))

    for runtime in host.runtimes:
        for part in runtime.parts:
            if part.source.is_symlink() and part.source.is_file():
                # npm finds its files from where its link leads, so a link to a file must stay a link.
                links[str(part.target)] = os.readlink(part.source)
            elif part.source.exists():
                binds.append(Bind(part.source, str(part.target)))
    return _HostFiles(binds, links)


def _visible_paths_in_etc(*, has_network: bool) -> list[str]:
    paths = []
    for pattern in _VISIBLE_IN_ETC:
        paths += glob.glob(f"/etc/{pattern}")
    if has_network:
        paths.append("/etc/resolv.conf")
    # A pattern also matches a link that leads nowhere, which bwrap could not mount.
    return [path for path in paths if os.path.exists(path)]


def _scratch_directory(bwrap: str, path: str, size_bytes: int) -> list[str]:
    """Return the arguments for a directory in memory that anyone may write. An old bwrap cannot limit its size."""
    arguments = ["--perms", "1777"]
    if _has_option(bwrap, "--size"):
        arguments += ["--size", str(size_bytes)]
    return [*arguments, "--tmpfs", path]


def _missing_parents(binds: Sequence[Bind], links: Mapping[str, str]) -> list[str]:
    """Return the directories above these mounts and links that no mount brings along, each after its own parent."""
    targets = [bind.target for bind in binds] + list(links)
    present = {"/", "/tmp"}
    missing = []
    for target in targets:
        for parent in map(str, reversed(PurePosixPath(target).parents)):
            if parent not in present and not _is_mounted(parent, binds):
                present.add(parent)
                missing.append(parent)
    return missing


def _cover_up(hidden: Iterable[Path], binds: Sequence[Bind]) -> list[str]:
    """Return the arguments that put something empty and read-only over each hidden path that these mounts show."""
    arguments = []
    for path in map(os.path.realpath, hidden):
        if not os.path.exists(path) or not _is_mounted(path, binds):
            continue
        if os.path.isdir(path):
            arguments += ["--tmpfs", path, "--remount-ro", path]
        else:
            arguments += ["--ro-bind", "/dev/null", path]
    return arguments


def _is_mounted(path: str, binds: Iterable[Bind]) -> bool:
    """Return whether a path of the sandbox is the target of one of these mounts, or lies inside one."""
    return any(is_within(path, bind.target) for bind in binds)


@functools.cache
def _has_option(bwrap: str, option: str) -> bool:
    help_text = subprocess.run([bwrap, "--help"], capture_output=True, text=True).stdout
    return option in help_text.split()
