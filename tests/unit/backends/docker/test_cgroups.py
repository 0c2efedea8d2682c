import pytest

from boxd.backends.docker.cgroups import find_directories

ID = "c0ffee" * 10


def test_version_1_has_a_directory_for_each_hierarchy_even_beside_an_unused_version_2():
    lines = [f"{number}:{name}:/docker/{ID}" for number, name in enumerate(["", "cpu,cpuacct", "memory", "pids"])]
    assert find_directories("\n".join(lines), ID) == {
        "memory": f"/sys/fs/cgroup/memory/docker/{ID}",
        "pids": f"/sys/fs/cgroup/pids/docker/{ID}",
        "cpu": f"/sys/fs/cgroup/cpu,cpuacct/docker/{ID}",
        "cpuacct": f"/sys/fs/cgroup/cpu,cpuacct/docker/{ID}",
    }


def test_version_2_has_one_directory():
    directories = find_directories(f"0::/system.slice/docker-{ID}.scope\n", ID)
    assert directories == dict.fromkeys(("memory", "pids", "cpu"), f"/sys/fs/cgroup/system.slice/docker-{ID}.scope")


@pytest.mark.parametrize(
    "memberships",
    [
        "0::/",
        "0::/system.slice/another.service",
        f"0::/../docker-{ID}.scope",
        f"1:memory:/docker/{ID}\n0::/docker/{ID}",
    ],
)
def test_a_cgroup_that_is_not_wholly_the_containers_is_left_alone(memberships):
    with pytest.raises(OSError, match="not found"):
        find_directories(memberships, ID)
