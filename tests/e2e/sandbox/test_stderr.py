"""The end of what a server printed reaches its error and its log."""

import pytest

from tests.support.harness import RefusedError

pytestmark = pytest.mark.slow_on_docker

KEY = "QWERTYZXCVBNM"
CAUSE = "fatal: no database"


@pytest.mark.parametrize(
    "noise",
    ["'x' * 5_000_000", "'still loading\\r' * 100_000", "os.environ['KEY'] * 400_000"],
    ids=["no line break", "carriage returns", "a key again and again"],
)
def test_the_cause_of_a_crash_follows_megabytes_of_noise(daemon, noise):
    program = f"import os, sys; sys.stderr.write({noise} + {CAUSE!r}); sys.exit(3)"
    name = daemon.add_probe(daemon.project({"probe.py": program}), env={"KEY": KEY})
    with pytest.raises(RefusedError) as error:
        daemon.connect(name).request("initialize")
    assert "status 3" in error.value.message
    assert error.value.log.endswith(CAUSE)
    assert set(KEY).isdisjoint(error.value.log)
    assert error.value.log.splitlines()[-1] in daemon.log(name)
