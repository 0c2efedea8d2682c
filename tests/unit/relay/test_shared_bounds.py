"""What a shared process remembers of a client has a bound in size, and large results are translated like small ones."""

import pytest

from boxd.protocol.long_text import Bulk
from boxd.protocol.messages import request, result_reply
from boxd.protocol.versions import ENVELOPE, LEGACY, LISTEN, MODERN, Greeting
from boxd.relay.shared_router import SharedRouter


def connected(version):
    router = SharedRouter()
    router.connected(Greeting(version, {"capabilities": {"resources": {"subscribe": True}}}))
    return router


@pytest.mark.parametrize("version", [LEGACY[-1], MODERN])
def test_subscriptions_to_long_uris_are_refused_in_the_end(version):
    router = connected(version)

    def is_refused(client, number):
        wanted = {"resourceSubscriptions": [str(number) * 100_000]}
        out = router.from_client(client, request(number, LISTEN, {"notifications": wanted, "_meta": ENVELOPE}))
        return any("error" in each.message for each in out.to_clients)

    assert [is_refused(0, number) for number in range(3)] == [False, False, True]
    assert not is_refused(1, 0)


@pytest.mark.parametrize(("text", "is_wrapped"), [(b"{}", False), (b"[]", True)])
def test_unparsed_structured_content_is_an_object_for_a_legacy_client(text, is_wrapped):
    router = connected(MODERN)
    server_id = router.from_client(0, request(1, "tools/call", {"name": "a"})).forwarded_id
    bulk = Bulk([text], len(text), 1)
    (reply,) = router.from_server(result_reply(server_id, {"structuredContent": bulk})).to_clients
    assert reply.message["result"]["structuredContent"] == ({"result": bulk} if is_wrapped else bulk)
