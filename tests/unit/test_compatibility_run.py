"""The compatibility run must never let a server reach an outside host, nor grant what `wrap` has not proposed."""

from types import SimpleNamespace

import pytest

from benchmarks.compatibility.servers import read_servers
from benchmarks.compatibility.wrapping import Entry, without_outside_hosts


@pytest.mark.parametrize(
    ("proposed", "granted"),
    [
        ([], ["deny"]),
        (["on"], ["deny"]),
        (["api.example.com", "*.example.com", "localhost:9"], ["deny"]),
        (["api.example.com", "localhost:1001"], ["localhost:1001"]),
        (["*"], ["stand-in.test:1001=127.0.0.1"]),
    ],
)
def test_only_proposed_stand_ins_are_left(proposed, granted):
    options = [word for host in proposed for word in ("--network", host)]
    own_command = ["--", "uvx", "server", "--network", "its-own"]
    entry = Entry("boxd", ["run", *options, "--browser", *own_command], {})

    confined = without_outside_hosts(entry, SimpleNamespace(web_port=1001, database_port=1002))

    assert confined.args == ["run", "--browser", "--network", *granted, *own_command]


def test_each_server_has_a_checked_result_or_says_why_not():
    for server in read_servers().values():
        is_checked = any(call.expect for call in server.calls)
        assert is_checked != bool(server.why_no_call), server.name
