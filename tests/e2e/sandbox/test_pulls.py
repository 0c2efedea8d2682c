"""`--pull`, `--platform` and the update of an image, with a registry that the tests run."""

import contextlib
from dataclasses import replace

import docker.errors
import pytest

from boxd.backends.docker import DockerBackend
from boxd.backends.docker.engine import Engine, engine_socket
from boxd.backends.docker.images import DockerImages
from boxd.model.config import Config
from boxd.model.server import parse_spec
from boxd.policy.planner import make_plan
from tests.support.harness import RefusedError, docker_only, engine
from tests.support.registry import running_registry

pytestmark = docker_only


@pytest.fixture
def registry(daemon):
    with running_registry() as server:
        yield server
    daemon.request("POST", "/v1/daemon/gc")
    with contextlib.closing(engine()) as client:
        for image_id in server.ids:
            with contextlib.suppress(docker.errors.ImageNotFound):
                client.images.remove(image_id, force=True)


def add(daemon, registry, *options):
    return daemon.add({"command": "docker", "args": ["run", "-i", *options, registry.name]})


def test_an_image_is_pulled_when_the_command_says(daemon, registry):
    first = registry.publish()
    with pytest.raises(RefusedError, match="--pull never"):
        daemon.prepare(add(daemon, registry, "--pull", "never"))
    plain = add(daemon, registry)
    daemon.prepare(plain)

    second = registry.publish()
    daemon.prepare(plain)
    assert registry.pulled_id() == first
    always = add(daemon, registry, "--pull=always")
    daemon.prepare(always)
    assert registry.pulled_id() == second

    registry.paths.clear()
    daemon.prepare(always)
    assert "The one that the engine has is used" in daemon.log(always)


@pytest.mark.integration
def test_an_update_that_fails_keeps_the_image(daemon, registry):
    first = registry.publish()
    name = add(daemon, registry)
    daemon.prepare(name)
    second = registry.publish()
    with pytest.raises(RefusedError):
        daemon.follow(f"/v1/servers/{name}/update")
    assert registry.pulled_id() == first
    with contextlib.closing(engine()) as client:
        assert client.images.get(second)


@pytest.mark.anyio
async def test_only_an_image_that_its_own_registry_gave_is_pulled_at_an_update(registry, monkeypatch):
    async def comes_from_its_registry(name):
        spec = parse_spec({"command": "docker", "args": ["run", "-i", name]})
        plan = make_plan("name", spec, Config(), [], DockerBackend.capabilities)
        return await images.comes_from_its_registry(plan)

    async def check_nothing():
        pass

    async def info_of_containerd():
        return {"DriverStatus": [["driver-type", "io.containerd.snapshotter.v1"]]}

    with contextlib.closing(Engine(engine_socket())) as docker_engine:
        images = DockerImages(docker_engine, Config, check_nothing)
        registry.publish()
        pulled = await images.fetch(registry.name, lambda line: None)
        renamed = f"{registry.name}-renamed"
        await images.restore(replace(pulled, name=renamed))
        assert await comes_from_its_registry(registry.name)
        assert not await comes_from_its_registry(renamed)

        # That store gives a local build a digest too. Such a digest is one that the registry does not have.
        monkeypatch.setattr(docker_engine, "check", info_of_containerd)
        assert await comes_from_its_registry(registry.name)
        registry.paths = {"/v2/": b"{}"}
        registry.publish()
        assert not await comes_from_its_registry(registry.name)

        monkeypatch.undo()
        assert await comes_from_its_registry(registry.name)


@pytest.mark.integration
def test_another_platform_is_pulled_and_reaches_no_other_server(daemon, registry):
    native = registry.publish()
    daemon.prepare(add(daemon, registry))
    foreign_name = add(daemon, registry, "--platform", "linux/s390x")
    with pytest.raises(RefusedError, match="linux/s390x"):
        daemon.prepare(foreign_name)

    foreign = registry.publish("s390x")
    daemon.prepare(foreign_name)
    with contextlib.closing(engine()) as client:
        assert client.containers.list(filters={"ancestor": foreign})
    assert registry.pulled_id() == native

    registry.paths.clear()
    daemon.prepare(foreign_name)
