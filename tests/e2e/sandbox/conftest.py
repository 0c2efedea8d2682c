"""These tests drive a real daemon. Each runs on every backend, unless it is marked `only`."""

import contextlib
import shutil

import psutil
import pytest

from tests.support.harness import engine, missing


@pytest.fixture(scope="module", params=["bubblewrap", "docker"], autouse=True)
def backend(request):
    if request.param == "docker":
        request.getfixturevalue("engine_and_images")
    elif not shutil.which("bwrap"):
        missing("bubblewrap is not installed")
    return request.param


@pytest.fixture(scope="module")
def host_address(backend):
    """Where a sandbox with a network finds this machine."""
    if backend == "bubblewrap":
        return "127.0.0.1"
    with contextlib.closing(engine()) as client:
        bridge = client.networks.get("bridge").attrs["Options"]["com.docker.network.bridge.name"]
    return psutil.net_if_addrs()[bridge][0].address
