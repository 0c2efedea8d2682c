"""Which engines are refused, by what they say of themselves."""

import os

import pytest

from boxd.backends.docker.requirements import find_shortcoming

DOCKER = {
    "KernelVersion": os.uname().release,
    "SecurityOptions": ["name=seccomp,profile=default"],
    "CgroupVersion": "1",
    **dict.fromkeys(("MemoryLimit", "PidsLimit", "CpuCfsQuota"), True),
}
# As Podman 4.3 answers: the limits are true and SecurityOptions is the same, whether it is rootless or not.
PODMAN = {"BuildahVersion": "1.28.2", "Rootless": False}


def test_a_default_docker_engine_is_accepted_from_20_10_on():
    assert find_shortcoming(DOCKER, "1.41") is None
    assert "older" in find_shortcoming(DOCKER, "1.40")


@pytest.mark.parametrize(
    ("differences", "said"),
    [
        (PODMAN | {"Rootless": True}, "limits and ignores them"),
        (PODMAN | {"Rootless": True, "CgroupVersion": "2"}, "rootless"),
        (PODMAN, "Podman"),
        ({"SecurityOptions": ["name=seccomp,profile=default", "name=rootless"]}, "limits and ignores them"),
        ({"SecurityOptions": ["name=seccomp,profile=default", "name=userns"]}, "remaps"),
        ({"SecurityOptions": ["name=seccomp,profile=unconfined"]}, "no seccomp"),
        ({"SecurityOptions": None}, "no seccomp"),
        ({"KernelVersion": "6.10.14-linuxkit"}, "Docker Desktop"),
        ({"PidsLimit": False}, "PidsLimit"),
    ],
)
def test_an_engine_that_cannot_enforce_a_plan_is_refused_with_the_reason(differences, said):
    assert said in find_shortcoming(DOCKER | differences, "1.41")
