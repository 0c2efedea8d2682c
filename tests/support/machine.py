"""A Debian that boots a real systemd under systemd-nspawn, with boxd in /opt/boxd and no route out."""

import contextlib
import os
import re
import secrets
import subprocess
import sys
from pathlib import Path

import psutil
from uv import find_uv_bin

from tests.support.harness import PATIENCE_SEC, REPOSITORY, engine, eventually, write
from tests.support.images import SYSTEMD_IMAGE, make_systemd_image

SITE = "opt/boxd/lib/python3.11/site-packages"


def lay_out(root):
    make_systemd_image()
    root.mkdir(mode=0o755)
    with contextlib.closing(engine()) as client:
        container = client.containers.create(SYSTEMD_IMAGE, "true")
        try:
            with subprocess.Popen(["tar", "--extract", "--numeric-owner", "-C", root], stdin=subprocess.PIPE) as tar:
                tar.stdin.writelines(container.export())
        finally:
            container.remove()
    (root / ".dockerenv").unlink()
    subprocess.run(["chroot", root, "/usr/bin/python3", "-m", "venv", "--without-pip", "/opt/boxd"], check=True)
    options = [
        "--quiet",
        "--python",
        sys.executable,
        "--python-version",
        "3.11",
        "--link-mode",
        "copy",
        "--compile-bytecode",
    ]
    pins = ["--constraint", REPOSITORY / "requirements-dev.txt", "--reinstall-package", "mcp-boxd"]
    subprocess.run([find_uv_bin(), "pip", "install", *options, *pins, "--target", root / SITE, REPOSITORY], check=True)
    script = "#!/opt/boxd/bin/python\nimport boxd.cli\nboxd.cli.main()\n"
    (write(root, {"usr/local/bin/boxd": script}) / "usr/local/bin/boxd").chmod(0o755)


class Machine:
    def __init__(self, root, *options):
        self.root = root
        self._options = options
        self.boot()

    def boot(self):
        # nspawn makes cgroups below the one that it starts in, which must not be the test's own.
        self._cgroups = [folder / f"boxd-test-{secrets.token_hex(4)}" for folder in _own_cgroups()]
        for folder in self._cgroups:
            folder.mkdir()
        script = """
            while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs"; shift; done
            shift
            mount -t tmpfs tmpfs /run
            exec "$@"
        """
        nspawn = [
            "systemd-nspawn",
            f"--directory={self.root}",
            "--boot",
            "--register=no",
            "--keep-unit",
            "--private-network",
        ]
        nspawn += ["--link-journal=no", "--resolv-conf=off", "--console=read-only", *self._options]
        with (log := self.root.with_name("console.log")).open("w") as console:
            argv = ["unshare", "--mount", "sh", "-ec", script, "sh", *self._cgroups, "--", *nspawn]
            self._nspawn = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=console, stderr=console)

        def init():
            assert self._nspawn.poll() is None, log.read_text()
            with contextlib.suppress(psutil.Error):
                return next(
                    (each for each in psutil.Process(self._nspawn.pid).children() if each.name() == "systemd"), None
                )
            return None

        self._init = eventually(init, PATIENCE_SEC)
        eventually(
            lambda: self.run("systemctl is-system-running", check=False).strip() in ("running", "degraded"),
            PATIENCE_SEC,
        )

    def halt(self, *, power_cut=False):
        (self._init.kill if power_cut else self._nspawn.terminate)()
        self._nspawn.wait(PATIENCE_SEC)
        for top in self._cgroups:
            for folder, _, _ in os.walk(top, topdown=False):
                os.rmdir(folder)

    def run(self, line, *, user="root", check=True, input=""):
        """All that a line of shell prints."""
        argv = ["nsenter", "--all", f"--target={self._init.pid}", "env", "-i", "PATH=/usr/local/bin:/usr/bin:/usr/sbin"]
        argv += ["runuser", "-u", user, "--", "sh", "-ec", f"cd; export XDG_RUNTIME_DIR=/run/user/$(id -u); {line}"]
        done = subprocess.run(argv, input=input, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert not check or done.returncode == 0, done.stdout + self.run("journalctl -n 30 --output cat", check=False)
        return done.stdout


def _own_cgroups():
    """This process's, in each hierarchy that systemd keeps track of its units by."""
    own = dict(re.findall(r"^\d+:(|name=systemd):/(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE))
    top = Path("/sys/fs/cgroup")
    if (top / "cgroup.controllers").exists():
        return [top / own[""]]
    return [
        top / folder / own[key]
        for key, folder in (("name=systemd", "systemd"), ("", "unified"))
        if (top / folder).exists()
    ]
