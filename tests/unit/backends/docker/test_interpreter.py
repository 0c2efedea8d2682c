"""The copy of the daemon's Python that the gate's helper runs on, beside a container."""

import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

from boxd.backends.docker import interpreter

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
