import contextlib
import gc

import docker.errors
import pytest
from hypothesis import HealthCheck, settings

from tests.support import images, langbot
from tests.support.harness import NEW_INTERPRETER, Daemon, engine, missing

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

BACKENDS = ("bubblewrap", "docker")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Each worker imports every test module, and the garbage collector would go over those objects again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if is_for_its_backend(item)]
    items.sort(key=place_in_the_run)
    for item in items:
        add_derived_markers(item)


def backend_of(item):
    """The value of the test's `backend` parameter, if it has one that names a real backend."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters["backend"] if parameters.get("backend") in BACKENDS else None


def is_for_its_backend(item):
    return all(mark.args == (backend_of(item),) for mark in item.iter_markers("only"))


def needs_a_sandbox(item):
    return backend_of(item) is not None or "engine_and_images" in item.fixturenames


def place_in_the_run(item):
    """The long tests start first, so that no worker is left alone with one at the end.

    Bubblewrap's come before Docker's, since on a new machine the images are still being made.
    """
    if item.get_closest_marker("integration"):
        return 0
    if backend_of(item) == "bubblewrap":
        return 1
    return 2 if needs_a_sandbox(item) else 3


def add_derived_markers(item):
    """Adds the markers that follow from a test's fixtures. pyproject.toml says what each means."""
    backend = backend_of(item)
    if needs_a_sandbox(item):
        item.add_marker("sandbox")
    if backend:
        item.add_marker(pytest.mark.on(backend=backend))
    may_wait = item.get_closest_marker("backend_independent") or item.get_closest_marker("slow_on_docker")
    if backend == "docker" and may_wait and not item.get_closest_marker("only"):
        item.add_marker("integration")
    # A module's daemon is started once for each backend, on one worker.
    item.add_marker(pytest.mark.xdist_group(f"{item.module.__name__}-{backend}"))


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
