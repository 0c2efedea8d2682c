import pytest

from boxd.commandline.mcp_remote import read_mcp_remote
from boxd.commandline.parsing import parse_command


@pytest.mark.parametrize(
    ("options", "port"),
    [
        (["3334"], 3334),
        # mcp-remote 0.18 was seen to choose this port.
        (["--header", "X-B:${KEY}", "--header", "X-A: 1"], 9218),
        (["3334", "--header", "Authorization: Bearer ${KEY}"], None),
        (["--device-code"], None),
        (["--authorize-param", "a=b"], None),
    ],
)
def test_the_callbacks_port_is_the_one_that_mcp_remote_will_listen_on(options, port):
    call = read_mcp_remote(parse_command(["npx", "mcp-remote", "http://127.0.0.1:42995/mcp", *options]))
    assert call.callback_port({"KEY": "kkkkkkkk"}) == port
