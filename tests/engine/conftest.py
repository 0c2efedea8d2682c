import contextlib
import os

import docker.errors
import psutil
import pytest

from tests.support import images
from tests.support.harness import engine


@pytest.fixture(scope="session", autouse=True)
def _engine_and_images(tmp_path_factory):
    try:
        engine().close()
    except docker.errors.DockerException as error:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"no Docker engine answers: {error}")
    images.make_all(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def host_address():
    """Where a container finds this machine: its address on the engine's bridge."""
    with contextlib.closing(engine()) as client:
        bridge = client.networks.get("bridge").attrs["Options"]["com.docker.network.bridge.name"]
    return psutil.net_if_addrs()[bridge][0].address
