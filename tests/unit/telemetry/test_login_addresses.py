import pytest

from boxd.telemetry.login_addresses import find_login_address

URL = "https://login.example.com/a?response_type=code&client_id=c&redirect_uri=http%3A%2F%2Flocalhost%3A3334%2Fback"


@pytest.mark.parametrize(
    "line",
    [
        URL,
        f"[41] See https://example.com/docs, or visit: {URL}.",
        f"\x1b[34m{URL}\x1b[0m",
        f"[Log in]({URL})",
        f"<{URL}>",
        '{"url": "' + URL.replace("&", "\\u0026").replace("/", "\\/") + '\\nThen go on"}',
    ],
)
def test_an_address_is_found_whole_with_its_callback_port(line):
    found = find_login_address(line)
    assert (found.url, found.callback_port) == (URL, 3334)


@pytest.mark.parametrize(
    "line",
    [
        "Listening at http://127.0.0.1:3334",
        "GET https://api.example.com/tracks?client_id=c",
        "GET https://api.example.com/v1/device",
        "POST https://login.example.com/token?client_id=c&redirect_uri=x&grant_type=authorization_code",
        URL.replace("login.example.com", "trusted.example.com@other.example.com"),
        URL.replace("login.example.com", "other.example.com\\.trusted.example.com"),
        URL.replace("login", "l\u043egin"),
        URL.replace("login", "l%6fgin"),
        URL.replace("login.example.com", "[broken"),
        URL.replace("https", "javascript"),
        URL + "a" * 10_000,
    ],
    ids=range(11),
)
def test_other_addresses_and_misleading_ones_are_not_taken_for_a_login(line):
    assert find_login_address(line) is None


def test_a_callback_on_another_host_needs_no_port():
    assert find_login_address(URL.replace("localhost", "app.example.com")).callback_port is None


def test_the_page_for_a_devices_code_is_a_login():
    assert find_login_address("Enter AB-12 at https://example.com/login/device").needs_a_code
    assert not find_login_address("https://example.com/activate?user_code=AB-12").needs_a_code


def test_a_line_full_of_addresses_is_not_parsed_to_its_end():
    assert find_login_address("https://example.com/docs " * 1000 + URL)
    assert find_login_address("https://example.com/?client_id=c " * 100 + URL) is None
    assert find_login_address(URL + "&a=b" * 1000) is None
