"""Tells a failure of boxd's own from an error of the server's, in a reply that came through the relay."""

from http import HTTPStatus

from boxd.errors import BOXD_ERROR, BoxdError, LoginRequiredError, MessageTooLargeError, from_json
from boxd.protocol.messages import Message, get_object


def raise_if_relay_failed(reply: Message) -> None:
    """Raise the error that the relay has put in the place of the server's reply, as when the process has crashed."""
    error = get_object(reply, "error")
    if error.get("code") != BOXD_ERROR:
        return
    failure = from_json(get_object(error, "data"))
    if failure and _can_come_from_the_relay(failure):
        raise failure


def _can_come_from_the_relay(failure: BoxdError) -> bool:
    # A server can write such a reply too, and that must not pass for boxd's refusal of the caller.
    is_about_the_server = isinstance(failure, MessageTooLargeError | LoginRequiredError)
    return is_about_the_server or failure.status >= HTTPStatus.INTERNAL_SERVER_ERROR
