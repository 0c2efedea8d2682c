import contextlib

import docker.errors
import pytest
from hypothesis import HealthCheck, settings

from tests.support import images, langbot
from tests.support.harness import NEW_INTERPRETER, Daemon, engine, missing

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The long ones start first, so that no worker is left alone with one at the end.
LONGEST = (
    "test_units",
    "test_application",
    "test_soak",
    "test_recovery",
    "test_install",
    "test_wrap",
    "test_platform",
    "test_managing",
    "test_distributions",
    "test_relay",
    "test_run",
    "test_mounts",
    "test_client",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    def backend_of(item):
        return item.callspec.params.get("backend") if hasattr(item, "callspec") else None

    items[:] = [item for item in items if all(mark.args == (backend_of(item),) for mark in item.iter_markers("only"))]
    items.sort(key=lambda item: (item.path.stem not in LONGEST, "sandbox" not in item.path.parts[-3:]))
    for item in items:  # A module's daemon is started once for each backend, on one worker.
        item.add_marker(pytest.mark.xdist_group(f"{item.module.__name__}-{backend_of(item)}"))


@pytest.fixture(scope="session")
def engine_and_images():
    try:
        engine().close()
    except docker.errors.DockerException as error:
        missing(f"no Docker engine answers: {error}")
    images.make_all()


@pytest.fixture(scope="module")
def backend():
    return "docker"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def start_daemon(tmp_path_factory, backend):
    """Starts daemons that are the test's own."""
    with contextlib.ExitStack() as stack:

        def start(config=None, env=None, folder=None, **options):
            daemon = Daemon(folder or tmp_path_factory.mktemp("d"), config, env, backend=backend, **options).start()
            stack.callback(daemon.stop)
            return daemon

        yield start


@pytest.fixture
def home(tmp_path_factory, backend):
    """A home with no daemon yet. One that the test's commands start is stopped afterwards."""
    daemon = Daemon(tmp_path_factory.mktemp("h"), program=NEW_INTERPRETER, backend=backend)
    yield daemon
    daemon.close_peers()
    daemon.cli("shutdown")
    log = daemon.home / "daemon.log"
    assert not log.exists() or "Traceback" not in log.read_text(), log.read_text()


@pytest.fixture(scope="module")
def module_daemon(tmp_path_factory, backend):
    config = {"listen": "127.0.0.1:0", "allowed_hosts": ["boxd"]}
    daemon = Daemon(tmp_path_factory.mktemp("d"), config, backend=backend).start()
    yield daemon
    daemon.stop()


@pytest.fixture
def daemon(module_daemon):
    """One daemon for a module's tests, which each leave it no clients."""
    yield module_daemon
    module_daemon.close_peers()


@pytest.fixture(scope="module")
def langbot_daemon(tmp_path_factory, backend):
    daemon = Daemon(tmp_path_factory.mktemp("d"), langbot.CONFIG, backend=backend).start()
    yield daemon
    daemon.stop()


@pytest.fixture
def box(langbot_daemon):
    """LangBot's control socket, with a token and a workspace of its own."""
    with contextlib.closing(langbot.Box(langbot_daemon)) as box:
        yield box
