"""What a program that uses the client is told of its limits and its token."""

import pytest
from websockets.frames import Close

from boxd.client._errors import error_from_close, error_from_json
from boxd.errors import RateLimitedError


def test_a_refusal_for_the_rate_says_how_long_to_wait():
    refusal = RateLimitedError("Too many.")
    refusal.retry_after_sec = 59
    assert error_from_json(refusal.as_json()).retry_after_sec == 59


@pytest.mark.parametrize(
    ("close_code", "code", "message"),
    [(1008, "unauthorized", "The token has expired."), (1013, "capacity", "It gave way to another tenant.")],
)
def test_a_websocket_that_the_daemon_closes_says_why(close_code, code, message):
    error = error_from_close(Close(close_code, f"{code}: {message}"), "It has closed.")
    assert (error.code, error.message) == (code, message)
