from tests.sandbox.conftest import backend  # noqa: F401
