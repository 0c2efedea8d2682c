"""The README's first command."""

import os
import re
import subprocess

import psutil
import pytest

from tests.support.harness import BASE_IMAGE, REPOSITORY


@pytest.mark.timeout(600)
def test_the_demo_shows_each_refusal_with_its_control_and_leaves_nothing(backend, tmp_path):
    no_engine = {"DOCKER_HOST": f"unix://{tmp_path}/none.sock"} if backend == "bubblewrap" else {}
    env = os.environ | no_engine | {"TMPDIR": str(tmp_path)}
    done = subprocess.run([REPOSITORY / "scripts/demo", BASE_IMAGE], env=env, cwd="/", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"Starting examples/curious with {backend}" in done.stdout
    assert ("Docker cannot be used" in done.stdout) == (backend == "bubblewrap")
    assert "= 1.2 MB" in done.stdout
    assert len(re.findall(r"refused: .+ with --.+: done\n", done.stdout)) == 3
    homes = [(each.info["environ"] or {}).get("BOXD_HOME", "") for each in psutil.process_iter(["environ"])]
    assert not [home for home in homes if home.startswith(str(tmp_path))]
    assert not list(tmp_path.glob("tmp.*"))
