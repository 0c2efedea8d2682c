import pytest

from boxd.daemon.config_in_force import ConfigInForce
from boxd.errors import InvalidConfigError
from boxd.model.home import Home


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path / "boxd.toml", tmp_path / "socket", tmp_path / "state")


def test_keys_that_need_a_restart_keep_their_values_and_the_rest_change(home):
    config = ConfigInForce(home)
    old = config()
    home.config.write_text("listen = '127.0.0.1:0'\n[limits]\nmax_message_mb = 3\nmax_sessions = 7")

    assert config.reload() == ["listen", "limits.max_message_mb"]
    assert config().listen == old.listen
    assert config().limits.max_message_mb == old.limits.max_message_mb
    assert config().limits.max_sessions == 7


def test_a_file_that_has_gone_does_not_bring_the_defaults_back(home):
    home.config.write_text("[limits]\nmax_sessions = 7")
    config = ConfigInForce(home)
    home.config.unlink()

    with pytest.raises(InvalidConfigError):
        config.reload()
    assert config().limits.max_sessions == 7
