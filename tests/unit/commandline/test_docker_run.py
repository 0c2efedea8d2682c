"""Reading `docker run` as a spec."""

import shlex

import pytest

from boxd.commandline.docker_run import read_docker_run
from boxd.errors import InvalidSpecError


def docker_run(options):
    return read_docker_run(["docker", "run", *shlex.split(options)])


def test_docker_run_is_read_as_a_spec():
    run = docker_run(
        "-it --rm -e KEY -eA=1=2 --env=B= -v /a:/b:ro --mount type=bind,src=/c,dst=/d -m 1g --cpus=0.5 "
        "--network none -w /b --name x -u 1000 --platform linux/amd64 --tmpfs /tmp:size=1m image:1 --privileged -v"
    )
    assert run.box == {
        "image": "image:1",
        "mounts": [{"source": "/a", "target": "/b", "mode": "ro"}, {"source": "/c", "target": "/d", "mode": "rw"}],
        "memory_mb": 1024,
        "cpus": "0.5",
        "network": "off",
    }
    assert (run.env, run.passed, run.cwd, run.args) == ({"A": "1=2", "B": ""}, ["KEY"], "/b", ["--privileged", "-v"])
    assert "--user 1000 is left out" in run.warnings[0]


@pytest.mark.parametrize(
    "option",
    [
        *("--privileged", "--privileged=true", "--cap-add SYS_ADMIN", "--cap-add=ALL", "--device /dev/kvm"),
        *("--pid=host", "--network host", "--net=container:x", "--userns host", "--volumes-from x", "-ip 80:80"),
        *("--security-opt seccomp=unconfined", "--security-opt no-new-privileges=false", "-u root", "-u0:0", "-P"),
    ],
)
def test_a_flag_that_would_weaken_the_sandbox_is_refused(option):
    with pytest.raises(InvalidSpecError, match="would weaken the sandbox"):
        docker_run(f"-i {option} image")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--new-flag image", "cannot apply --new-flag"),
        ("--env-file .env image", "cannot apply --env-file"),
        ("-v data:/data image", "the engine's own volumes"),
        ("--mount source=data,target=/data image", "the engine's own volumes"),
        ("-v /a:/b:rshared image", "cannot apply 'rshared'"),
        ("--mount type=bind,src=/a,dst=/b,bind-propagation=shared image", "cannot apply 'bind-propagation'"),
        ("--tmpfs /run image", "cannot apply --tmpfs"),
        ("-m lots image", "is not a size"),
        ("-i --rm", "no image"),
    ],
)
def test_what_cannot_be_applied_is_refused_and_never_dropped(options, said):
    with pytest.raises(InvalidSpecError, match=said):
        docker_run(options)


@pytest.mark.parametrize("verb", ["exec", "compose", "mcp"])
def test_no_other_docker_command_runs(verb):
    with pytest.raises(InvalidSpecError, match="would need the engine itself"):
        read_docker_run(["docker", verb, "run"])
