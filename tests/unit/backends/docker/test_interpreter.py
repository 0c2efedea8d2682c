"""The copy of the daemon's Python that the gate's helper runs on, beside a container."""

import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from boxd.backends.docker import host_tools, interpreter

MODULES = f"lib/python{sysconfig.get_python_version()}"
# The helper imports none of these, as some later Python may before it runs a script.
IMPORT = "import linecache, traceback, json, encodings.idna as idna; print(idna.__file__)"


def run_copy(directory):
    env = dict(each.split("=", 1) for each in interpreter.environment(str(directory)))
    done = subprocess.run([*interpreter.command(str(directory)), IMPORT], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def test_the_copy_has_the_whole_standard_library_and_no_installed_package(tmp_path):
    interpreter.copy_to(tmp_path / "kit")
    modules = tmp_path / "kit" / MODULES
    assert run_copy(tmp_path / "kit") == f"{modules}/encodings/idna.py"
    assert {path.name.partition(".")[0] for path in modules.iterdir()} - sys.stdlib_module_names == {"lib-dynload"}


def test_a_zipped_standard_library_is_copied_too(tmp_path, monkeypatch):
    library = Path(sysconfig.get_path("stdlib"))
    folder = tmp_path / "home" / sys.platlibdir / library.name
    folder.mkdir(parents=True)
    (folder / "lib-dynload").symlink_to(library / "lib-dynload")
    with zipfile.ZipFile(folder.with_name(library.name.replace(".", "") + ".zip"), "w") as archive:
        for name in sys.stdlib_module_names - {"asyncio"}:
            for path in [*library.glob(f"{name}.py"), *library.glob(f"{name}/*.py")]:
                archive.write(path, path.relative_to(library))
    monkeypatch.setenv("PYTHONHOME", str(tmp_path / "home"))
    interpreter.copy_to(tmp_path / "kit")
    assert run_copy(tmp_path / "kit") == f"{tmp_path}/kit/{MODULES}/encodings/idna.py"
    assert not (tmp_path / "kit" / MODULES / "asyncio").exists()


@pytest.mark.parametrize(
    "line",
    ["/opt/py/bin/../lib/libpython3.so.1", "$ORIGIN/../lib/libpython3.so.1 => /opt/py/bin/../lib/libpython3.so.1"],
)
def test_a_library_that_is_asked_for_by_its_path_is_not_taken_for_the_loader(tmp_path, monkeypatch, line):
    listing = f"\t{line} (0x1)\n\tlibc.so.6 => /lib/libc.so.6 (0x2)\n\t/lib64/ld-linux-x86-64.so.2 (0x3)\n"
    (tmp_path / "ldd").write_text(f"#!/bin/sh\nprintf '{listing}'\n")
    (tmp_path / "ldd").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    assert host_tools.libraries(["python"]) == {
        "libpython3.so.1": "/opt/py/bin/../lib/libpython3.so.1",
        "libc.so.6": "/lib/libc.so.6",
        "loader": "/lib64/ld-linux-x86-64.so.2",
    }
