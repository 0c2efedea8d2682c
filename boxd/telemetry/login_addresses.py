"""Finds the address at which a server asks its user to log in, in a line that it has printed. This does no I/O."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import parse_qs, unquote_plus, urlsplit

# How long a person has to log in, from when the address is shown.
LOGIN_WAIT_SEC = 300
# An address with many scopes has a few thousand characters. A longer line is not searched.
MAX_SEARCHED_CHARS = 32 * 1024
MASK = "***"

_MAX_ADDRESS_CHARS = 8192
# Only ASCII, so that no letter can pass for another. A browser takes a backslash for a slash, so that ends it too.
_URL = re.compile(r"https?://[A-Za-z0-9._~:/?#\[\]@!$&()*+,;=%-]+")
_PUNCTUATION_AFTER = ".,;:!)]*"
# The pages at which a user types a code that the server has printed.
_DEVICE_PAGE = re.compile(r"(?:/login/device|/devicelogin|/deviceauth|google\.com/device)/?$")
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_PLAIN_HOST = re.compile(r"[a-z0-9._:-]+")
# These say which application asks for what. Their values often come from the server's `env`, and are no keys.
_PUBLIC_PARAMETERS = {
    *("client_id", "redirect_uri", "response_type", "response_mode", "scope", "user_scope", "resource", "audience"),
    *("code_challenge_method", "access_type", "prompt", "login_hint", "hd", "domain_hint", "tenant", "organization"),
}


@dataclass(frozen=True)
class LoginAddress:
    """A page at which a user can let a server act for them."""

    url: str
    # The port of the loopback to which the page sends the browser afterwards, if it does that.
    callback_port: int | None
    # Whether the page asks for a code that is not in the address.
    needs_a_code: bool


@dataclass(frozen=True)
class AddressMasks:
    """What to hide in an address, which must still work afterwards."""

    # Masks all that may be a key, which is every value of the server's `env`.
    everything: Callable[[str], str]
    # Masks only what is known to be one.
    known_keys: Callable[[str], str]


def find_login_address(line: str) -> LoginAddress | None:
    """Return the first address in a line that is a request for authorization, or a page for a device's code."""
    if len(line) > MAX_SEARCHED_CHARS:
        return None
    # A server that logs JSON may have escaped these.
    line = line.replace("\\u0026", "&").replace("\\/", "/")
    for found in _URL.finditer(line):
        try:
            address = _read_address(found[0].rstrip(_PUNCTUATION_AFTER))
        except ValueError:  # It has a malformed host or port.
            continue
        if address:
            return address
    return None


def mask_address(url: str, masks: AddressMasks) -> str:
    """Return an address with its keys masked. Values of `env` stay where the login page needs them."""
    # A key may have a `?` or a `&` in it, so the known ones are masked before the address is taken apart.
    page, question_mark, query = masks.known_keys(url).partition("?")
    parameters = [_mask_parameter(parameter, masks) for parameter in query.split("&")]
    return page + question_mark + "&".join(parameters)


def _read_address(url: str) -> LoginAddress | None:
    parts = urlsplit(url)
    # In https://trusted.example@other.example, the start would pass for the host.
    if len(url) > _MAX_ADDRESS_CHARS or "@" in parts.netloc or not _PLAIN_HOST.fullmatch(parts.hostname or ""):
        return None

    query = parse_qs(parts.query)
    # A request for a token has these two as well.
    is_for_a_person = "grant_type" not in query and "code" not in query
    if is_for_a_person and "client_id" in query and ("response_type" in query or "redirect_uri" in query):
        return LoginAddress(url, _loopback_port(query.get("redirect_uri", [""])[0]), needs_a_code=False)
    if "user_code" in query or _DEVICE_PAGE.search(parts.netloc + parts.path):
        return LoginAddress(url, None, needs_a_code="user_code" not in query)
    return None


def _loopback_port(redirect_uri: str) -> int | None:
    parts = urlsplit(redirect_uri)
    return parts.port if parts.hostname in _LOOPBACK_HOSTS else None


def _mask_parameter(parameter: str, masks: AddressMasks) -> str:
    name, equals, value = parameter.partition("=")
    mask = masks.known_keys if name in _PUBLIC_PARAMETERS else masks.everything
    meant = unquote_plus(value)
    if name == "client_secret" or mask(meant) != meant:
        return mask(name) + equals + MASK
    return mask(parameter)
