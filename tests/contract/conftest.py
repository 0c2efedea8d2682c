"""What every backend must do, tested through the protocol alone.

A test runs on each backend of the registry, and on the fake one unless it is marked `real_backends_only`.
"""

import asyncio
import inspect
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop

from tests.contract.driver import REAL_BACKENDS, Driver
from tests.support.harness import missing

_TIMEOUT_SEC = 200


@pytest.fixture(params=["fake", *REAL_BACKENDS])
def backend(request):
    if request.param == "docker":
        request.getfixturevalue("engine_and_images")
    elif request.param == "bubblewrap" and not shutil.which("bwrap"):
        missing("bubblewrap is not installed")
    return request.param


@pytest.fixture
def driver(backend, tmp_path):
    return Driver(backend, tmp_path)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run each test on an event loop in a new thread, since a backend may restrict its thread for good."""
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}

    async def run_test():
        async with asyncio.timeout(_TIMEOUT_SEC), arguments["driver"]:
            await pyfuncitem.obj(**arguments)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(uvloop.run, run_test()).result()
    return True
