"""Where a browser comes back to at the end of a login. No I/O."""

import re
from urllib.parse import urlsplit

from boxd.errors import ForbiddenError, InvalidRequestError, NotFoundError
from boxd.logins.pending import START_AGAIN, PendingLogin
from boxd.model.oauth import ISSUER_HASH, LOGIN_PORT, check_redirect_uri
from boxd.model.server import ServerSpec

# Users register this with their providers, so it must never change.
DEFAULT_REGISTERED_URI = f"http://127.0.0.1:{LOGIN_PORT}/callback"
# The daemon's own page.
PAGE_PATH = f"/v1/logins/callback/{ISSUER_HASH}"

_PAGE_PATH_AT_THE_END = re.compile(r"/v1/logins/callback/[^/]+\Z")


def registered_redirect_uri(spec: ServerSpec) -> str | None:
    """Return the address that a server's client is registered with. None if boxd registers one for any address."""
    if spec.oauth is None:
        return None
    if spec.oauth.redirect_uri:
        return spec.oauth.redirect_uri
    if spec.oauth.client_metadata_url:
        # The SDK fills in "cimd", unless the authorization server takes no such document and boxd has to register.
        return f"{DEFAULT_REGISTERED_URI}/{ISSUER_HASH}"
    return DEFAULT_REGISTERED_URI if spec.oauth.client_id else None


def page_address(daemon_url: str) -> str:
    """Return the address of the daemon's own page. Raises if a login's code may not be sent there."""
    try:
        return check_redirect_uri(daemon_url.rstrip("/") + PAGE_PATH)
    except ValueError:
        raise InvalidRequestError(
            "redirect_uri: there is none, and this request's address is neither HTTPS nor loopback.",
            f"Give your own, or the https:// address at which browsers reach the daemon, followed by {PAGE_PATH}.",
        ) from None


def require_own_redirect_uri(redirect_uri: str | None) -> None:
    """Raise unless a login would come back to its caller, who must then finish it.

    The daemon's page takes the account of whoever opens the link. A tenant could pass it to another tenant's user.
    """
    if redirect_uri is None or _PAGE_PATH_AT_THE_END.search(redirect_uri.partition("?")[0]):
        raise ForbiddenError(
            "Only an admin can have a login end on the daemon's own page.", "Give a redirect_uri of your own."
        )


def callback_from_page(login: PendingLogin, path: str, query: str) -> str:
    """Return the whole address of a request for the daemon's page. Raises unless the login waits for it there."""
    # A proxy may have taken a prefix off the path.
    is_expected = urlsplit(login.redirect_uri).path.endswith(path)
    if not is_expected or login.has_ended:
        raise NotFoundError("No login is waiting at this address. It works only once.", START_AGAIN)
    return f"{login.redirect_uri.partition('?')[0]}?{query}"
