from tests.unit.supervisor.conftest import anyio_backend, rig  # noqa: F401
