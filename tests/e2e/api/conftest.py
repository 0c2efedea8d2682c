import pytest


@pytest.fixture(scope="package", autouse=True)
def _no_engine(tmp_path_factory):
    """These tests start no sandbox, so they run the same whether or not the machine has an engine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCKER_HOST", f"unix://{tmp_path_factory.mktemp('engine')}/none.sock")
        yield
