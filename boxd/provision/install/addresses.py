"""Deals with the logins and tokens that the address of an index or a proxy may hold."""

import base64
import re
from urllib.parse import unquote

from boxd.model.keys import HIDDEN, shown_url

# The "user:password@" of an address. The address of a proxy may have no scheme before it.
_LOGIN = re.compile(r"(^|://)[^/\s]+@")
# An address up to its path, after any name that uv's variables give it.
_UP_TO_PATH = re.compile(r"(?:[\w.-]+=)?\w+://[\w.-]+(?::\d+)?(?:/|$)")


def without_credentials(addresses: str) -> str:
    """Remove the logins and the tokens from one address, or from several that spaces separate."""
    without_logins = _LOGIN.sub(r"\1", addresses)
    return " ".join(_without_token(address) for address in without_logins.split(" "))


def _without_token(address: str) -> str:
    """Replace a token in the path, where some indexes expect it.

    The index then refuses the request, which is better than asking a public index in its place.
    """
    before_path = _UP_TO_PATH.match(address)
    path_start = before_path.end() if before_path else 0
    path = shown_url(address[path_start:]).replace(HIDDEN, "withheld")
    return address[:path_start] + path


def basic_auth(login: str) -> str:
    """Encode the "user:password" of an address as HTTP's Basic authentication sends it."""
    return base64.b64encode(unquote(login).encode()).decode()


def secrets_in(addresses: str) -> set[str]:
    """Return the passwords in these addresses, in each form in which an installer may print them."""
    secrets = set()
    for login in re.findall(r"://([^/\s]+)@", addresses):
        # A login that has no password is a token in the place of the user's name.
        password = login.rpartition(":")[2] or login.rstrip(":")
        secrets |= {password, unquote(password), basic_auth(login)}
    return secrets
