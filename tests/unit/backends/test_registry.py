"""Only `boxd.backends` knows which backends there are."""

import ast
import subprocess
import sys
from pathlib import Path
from typing import get_args

import boxd
from boxd.backends.registry import BackendName
from boxd.model.config import Config

PACKAGE = Path(boxd.__file__).parent
# These have a backend's name as a value, for a reason that the user docs show.
MAY_NAME_A_BACKEND = {
    "model/config.py",  # The values of `backend`.
    "cli/commands/doctor.py",  # The subject of the finding that tells of `why_not_docker`.
    "marketplace/server_json/fields.py",  # What some entries call the type `oci`.
}


def names_a_backend(source):
    strings = {node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)}
    members = [f"BackendName.{name.name}" for name in BackendName]
    return not strings.isdisjoint(BackendName) or any(member in source for member in members)


def is_about_docker_run(path):
    """A `docker run` command line is something that people paste, whichever backend they have."""
    return path.parent.name == "commandline" or "commandline.docker_run" in path.read_text()


def test_nothing_outside_the_backends_names_one():
    assert names_a_backend('if backend.name == "docker": pass')
    others = [path for path in PACKAGE.rglob("*.py") if PACKAGE / "backends" not in path.parents]
    naming = [path for path in others if names_a_backend(path.read_text()) and not is_about_docker_run(path)]
    assert {str(path.relative_to(PACKAGE)) for path in naming} == MAY_NAME_A_BACKEND


def test_the_config_takes_the_names_that_the_registry_has():
    assert set(get_args(Config.model_fields["backend"].annotation)) == {"auto", *BackendName}


def test_importing_the_registry_loads_no_backend():
    script = "import sys, boxd.backends.registry; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "boxd.backends.registry" in loaded
    assert loaded.isdisjoint({"docker", "dns", "psutil", "uv", "boxd.backends.local"})
