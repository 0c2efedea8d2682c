from pathlib import Path

import pytest
import tomlkit

from boxd.errors import InvalidConfigError
from boxd.model.config import parse_config

URL = "https://registry.example.com"


def read(**table):
    return parse_config(tomlkit.dumps({"registry": table}), Path("boxd.toml")).registry


@pytest.mark.parametrize("base", [URL, f"{URL}:8443/workspaces/default"])
@pytest.mark.parametrize("ending", ["", "/", "/v0.1", "/v0.1/", "/v0.1/servers", "/v0/servers"])
def test_an_address_is_taken_as_companies_publish_it(base, ending):
    assert read(url=base + ending).api_url == f"{base}/v0.1"


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"url": "registry.example.com"}, "must be an address like"),
        ({"url": "file:///registry"}, "must be an address like"),
        ({"url": f"{URL}/a b"}, "must be an address like"),
        ({"url": "https://me:hunter2"}, "must be an address like"),
        ({"url": "https://me:hunter2@registry.example.com"}, "use token_secret"),
        ({"url": f"{URL}?key=hunter2"}, "use token_secret"),
        ({"url": URL, "token_secret": "Bearer hunter2"}, "the name of a secret"),
        ({"url": URL, "token": "hunter2"}, "unknown key"),
        ({"token_secret": "registry"}, "set url too"),
        ({"url": "http://registry.example.com", "token_secret": "registry"}, "without TLS"),
    ],
)
def test_a_mistake_is_named_and_its_value_is_not(table, words):
    with pytest.raises(InvalidConfigError, match=words) as raised:
        read(**table)
    assert "hunter2" not in raised.value.message
