"""The reader of server-sent events gives what httpx's does."""

import httpx2
from hypothesis import given
from hypothesis import strategies as st

from boxd.supervisor.remote.events import EventReader
from tests.unit.relay.test_exchange import pieces

lines = st.sampled_from(
    ["", "", ": a", "data", "data:", "data: é", "data:  b", "event: c", "id: 1", "retry: 5", "d: e"]
)
endings = st.sampled_from(["\n", "\r", "\r\n"])


def fields(events):
    return [(event.event, event.data, event.id, event.retry) for event in events]


@given(st.lists(st.tuples(lines, endings).map("".join)), st.lists(st.integers(0, 100)))
def test_any_stream_cut_anywhere_has_the_same_events(stream, cuts):
    data = "".join(stream).encode() + b"\n\n"
    request = httpx2.Request("GET", "http://localhost")
    response = httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=data, request=request)

    reader = EventReader()
    events = [event for piece in pieces(data, cuts) if piece for event in reader.feed(piece)]
    assert fields(events) == fields(httpx2.EventSource(response))
