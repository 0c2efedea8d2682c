"""No server leaves a setuid or setgid file on the host, and ordinary work goes on under that rule."""

import io
import json
import platform
import shutil
import signal
import stat
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.e2e.sandbox.test_mounts import OWNER, give
from tests.support.harness import as_root
from tests.support.servers import modes

BITS = stat.S_ISUID | stat.S_ISGID
OWNERS = [OWNER, pytest.param(0, marks=as_root)]
REPLY = """
    const result = require("fs").readFileSync(require.resolve("dep/tool"), "utf8");
    require("readline").createInterface({ input: process.stdin }).on("line", (line) =>
        console.log(JSON.stringify({ jsonrpc: "2.0", id: JSON.parse(line).id, result })));
"""


def marked(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file() and path.stat().st_mode & BITS)


@pytest.fixture
def folder(daemon):
    """For a writable mount. It is removed afterwards, so that a failure leaves no setuid file."""
    folder = daemon.project()
    yield folder
    shutil.rmtree(folder)


def probe_with_modes(daemon, **box):
    peer = daemon.probe(daemon.project({"modes.py": Path(modes.__file__).read_bytes()}), **box)
    peer.run("import modes")
    return peer


def assert_only_plain_modes_can_be_set(peer, where):
    plain = peer.value("modes.try_each(where, 0o755)", where=where)
    # An engine whose libseccomp does not know fchmodat2 has it answer as on an older kernel.
    assert plain["fchmodat2"] in ("ok", "ENOSYS")
    absent = {"openat2", "fchmodat2"} if plain["fchmodat2"] == "ENOSYS" else {"openat2"}
    assert plain == {way: "ENOSYS" if way in absent else "ok" for way in plain}
    for mode in (0o4755, 0o2755, 0o6755):
        found = peer.value("modes.try_each(where, mode)", where=where, mode=mode)
        assert found == {way: "ENOSYS" if way in absent else "EPERM" for way in plain}


def test_outside_a_sandbox_each_way_makes_a_setuid_file(folder):
    results = modes.try_each(folder, 0o4700)
    worked = [way for way, result in results.items() if result == "ok"]
    assert set(results) - set(worked) <= {"fchmodat2"}  # It came with Linux 6.6.
    assert marked(folder) == sorted(f"{way}-4700" for way in worked)


@pytest.mark.parametrize("owner", OWNERS)
def test_no_call_sets_either_bit_in_a_mount(daemon, folder, owner):
    peer = probe_with_modes(daemon, mounts=[f"{give(folder, owner)}:rw"])
    assert_only_plain_modes_can_be_set(peer, str(folder))
    assert stat.S_IMODE((folder / "fchmod-755").stat().st_mode) == 0o755
    assert marked(folder) == []


def test_no_call_sets_either_bit_in_a_kept_home(daemon):
    peer = probe_with_modes(daemon, persist=True)
    assert_only_plain_modes_can_be_set(peer, peer.value("os.environ['HOME']"))
    (kept,) = {path.parent for path in (daemon.home / "state").rglob("fchmod-755")}
    assert marked(kept) == []


@pytest.mark.parametrize("owner", OWNERS)
@pytest.mark.parametrize("change", ["os.write(file, b'new')", "os.ftruncate(file, 1)"])
def test_a_file_that_has_the_bits_loses_them_when_it_is_written(daemon, folder, owner, change):
    (folder / "tool").write_text("old")
    (give(folder, owner) / "tool").chmod(0o6710)
    peer = daemon.probe(mounts=[f"{folder}:rw"])
    peer.run("file = os.open(path, os.O_WRONLY)", path=str(folder / "tool"))
    assert marked(folder) == ["tool"]
    peer.run(change)
    assert marked(folder) == []


def test_a_package_with_a_setuid_file_installs_whole_and_without_the_bits(daemon):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in {"package.json": b'{"name": "dep", "version": "1.0.0"}', "tool": b"text"}.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            entry.mode = 0o6755
            archive.addfile(entry, io.BytesIO(text))
    # The kernel clears the bits when npm writes the content, so a script sets them again.
    manifest = {"dependencies": {"dep": "file:dep.tgz"}, "scripts": {"postinstall": "chmod ug+s node_modules/dep/tool"}}
    project = daemon.project({"package.json": json.dumps(manifest), "dep.tgz": packed.getvalue(), "index.js": REPLY})
    peer = daemon.open(daemon.add({"command": "node", "args": [str(project / "index.js")]}))
    assert peer.request("read") == "text"
    assert marked(daemon.home) == []
    assert stat.S_IMODE((daemon.home / "state").stat().st_mode) == 0o700


def test_io_uring_is_absent_and_a_mode_that_open_ignores_does_no_harm(daemon):
    peer = probe_with_modes(daemon)
    assert peer.attempt("modes.call('io_uring_setup', 1, bytes(120))") == "ENOSYS"
    assert peer.attempt("modes.call('openat', modes.HERE, b'/tmp', os.O_DIRECTORY, 0o7777)") == "ok"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the machine code is x86-64's")
def test_a_32_bit_call_kills_the_caller(daemon):
    # mov eax, 20 (getpid); int 0x80; ret
    code = """if True:
        import ctypes, mmap
        page = mmap.mmap(-1, 4096, prot=7)
        page.write(bytes.fromhex("b814000000cd80c3"))
        assert ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))() > 0
    """
    if subprocess.run([sys.executable, "-c", code]).returncode:
        pytest.skip("this kernel takes no 32-bit calls")
    assert daemon.probe().value("subprocess.call([sys.executable, '-c', text])", text=code) == -signal.SIGSYS


@pytest.mark.parametrize("owner", OWNERS)
def test_ordinary_work_goes_on_in_a_setgid_directory(daemon, folder, owner):
    give(folder, owner).chmod(0o2775)
    script = """
        mkdir -p a/b; mkdir -m 700 private
        echo text > a/b/file; chmod 750 a/b/file
        mkdir /tmp/plain; cp a/b/file /tmp/plain; cp -a /tmp/plain copy; cp -r a again
        tar -C /tmp -cf plain.tar plain; tar -xf plain.tar
        chmod 00750 a/b
        git init -q repository; cd repository; cp ../a/b/file .; git add file
        git -c user.name=n -c user.email=n@example.com commit -qm first; git clone -q . ../clone
    """
    done = daemon.probe(mounts=[f"{folder}:rw"]).run(
        """
        done = subprocess.run(["sh", "-ec", script], cwd=folder, capture_output=True, text=True)
        result = [done.returncode, done.stderr]
        """,
        script=script,
        folder=str(folder),
    )
    assert done == [0, ""]
    assert (folder / "a").stat().st_mode & stat.S_ISGID
    for copy in ("copy", "plain", "clone", "again/b"):
        assert (folder / copy / "file").read_text() == "text\n"
    assert marked(folder) == []
