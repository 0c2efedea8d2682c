from tests.e2e.sandbox.conftest import backend  # noqa: F401
