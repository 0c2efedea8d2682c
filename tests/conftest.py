import contextlib

import pytest
from hypothesis import HealthCheck, settings

from tests.support.harness import Daemon

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def start_daemon(tmp_path_factory):
    """Starts daemons that are the test's own."""
    with contextlib.ExitStack() as stack:

        def start(config=None, env=None, folder=None, **options):
            daemon = Daemon(folder or tmp_path_factory.mktemp("d"), config, env, **options).start()
            stack.callback(daemon.stop)
            return daemon

        yield start


@pytest.fixture(scope="module")
def module_daemon(tmp_path_factory):
    daemon = Daemon(tmp_path_factory.mktemp("d"), {"listen": "127.0.0.1:0", "allowed_hosts": ["boxd"]}).start()
    yield daemon
    daemon.stop()


@pytest.fixture
def daemon(module_daemon):
    """One daemon for a module's tests, which each leave it no clients."""
    yield module_daemon
    module_daemon.close_peers()
