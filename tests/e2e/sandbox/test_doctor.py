"""`boxd doctor`, which must tell a sandbox that holds from one that does not."""

import json
import os
import socket
import sys
from pathlib import Path

import pytest

from tests.support.harness import bubblewrap_only, write

TRIALS = ("privileges", "writing", "setuid", "host files", "network", "gate", "memory", "pids")
# `scripts/test --pythons` names the oldest and the newest, one to a line.
PYTHONS = os.environ.get("TEST_DAEMON_PYTHONS", sys.executable).splitlines()


def examine(daemon):
    done = daemon.cli("doctor", "--json", check=False)
    findings = {each["subject"]: each for each in json.loads(done.stdout)}
    assert done.returncode == any(each["verdict"] == "problem" for each in findings.values())
    return findings


def is_too_busy(findings):
    return findings["cpu"]["verdict"] == "note" and "too busy to tell" in findings["cpu"]["detail"]


def examine_until_the_cpu_trial_tells(daemon):
    for _ in range(3):
        findings = examine(daemon)
        if not is_too_busy(findings):
            break
    return findings


@pytest.mark.each_python
@pytest.mark.parametrize("python", PYTHONS, ids=lambda python: Path(python).parents[1].name)
def test_it_names_the_backend_and_the_image_and_every_trial_holds(start_daemon, python):
    daemon = start_daemon(program=[python, "-m", "boxd"])
    findings = examine_until_the_cpu_trial_tells(daemon)
    assert {name: findings[name]["verdict"] for name in TRIALS} == dict.fromkeys(TRIALS, "ok"), findings
    assert [each for each in findings.values() if each["verdict"] == "problem"] == []
    assert findings["backend"]["detail"].startswith(daemon.backend)
    assert {"docker": "boxd-default", "bubblewrap": "the host's Python"}[daemon.backend] in findings["image"]["detail"]
    assert ("loopback included" in findings["network on"]["detail"]) == (daemon.backend == "bubblewrap")
    if is_too_busy(findings):
        pytest.skip(f"all holds but the CPU limit, of which doctor says: {findings['cpu']['detail']}")
    assert findings["cpu"]["verdict"] == "ok"


@bubblewrap_only
def test_it_reports_a_backend_that_does_not_do_as_it_is_told(start_daemon, tmp_path):
    sabotage = """
        import boxd.backends.bubblewrap.session as session
        import dataclasses, boxd.cli, boxd.backends.local.setuid
        from boxd.policy.plan import Limits
        start = session.BubblewrapSession.__init__
        def lax(self, means, plan, *rest):
            start(self, means, dataclasses.replace(plan, network=True, limits=Limits(2, 2048, 1024)), *rest)
        session.BubblewrapSession.__init__ = lax
        boxd.backends.local.setuid.MODE_CALLS = ()
        boxd.cli.main()
    """
    daemon = start_daemon(program=[sys.executable, write(tmp_path, {"lax.py": sabotage}) / "lax.py"])
    findings = examine(daemon)
    problems = {name for name, each in findings.items() if each["verdict"] == "problem"}
    assert "cpu" in problems or is_too_busy(findings)
    assert problems - {"cpu"} == {"setuid", "network", "gate", "memory", "pids"}
    assert all(findings[name]["fix"] for name in problems)


@bubblewrap_only
@pytest.mark.skipif(os.geteuid() == 0, reason="root may open any socket")
def test_an_engines_socket_that_the_user_may_not_open_gets_its_fix(start_daemon, tmp_path):
    with socket.socket(socket.AF_UNIX) as engine:
        engine.bind(str(tmp_path / "sock"))
    daemon = start_daemon({"backend": "docker"}, {"DOCKER_HOST": f"unix://{tmp_path}/sock"})
    assert "start Docker" in examine(daemon)["backend"]["fix"]
    (tmp_path / "sock").chmod(0)
    assert "usermod -aG docker" in examine(daemon)["backend"]["fix"]
