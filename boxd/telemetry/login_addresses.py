"""Finds the address at which a server asks its user to log in, in a line that it has printed. This does no I/O."""

import itertools
import os
import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from urllib.parse import parse_qs, parse_qsl, unquote_plus, urlsplit

from boxd.model.hosts import LOOPBACK_HOSTS
from boxd.telemetry.redactor import Redactor

# How long a person has to log in, from when the address is shown.
LOGIN_WAIT_SEC = 300
MASK = "***"

# A server chooses what it prints, and the event loop waits while that is searched. These bound the work for a line.
_MAX_SEARCHED_CHARS = 32 * 1024
_MAX_ADDRESSES_IN_A_LINE = 2
_MAX_PARAMETERS = 50
# An address with many scopes has a few thousand characters.
_MAX_ADDRESS_CHARS = 8192
# What an address must have to be worth parsing.
_SIGN_OF_A_LOGIN = re.compile(r"client_id=|user_code=|/device")
# Only ASCII, so that no letter can pass for another. A browser takes a backslash for a slash, so that ends it too.
_URL = re.compile(r"https?://[A-Za-z0-9._~:/?#\[\]@!$&()*+,;=%-]+")
_PUNCTUATION_AFTER = ".,;:!)]*"
# The pages at which a user types a code that the server has printed.
_DEVICE_PAGE = re.compile(r"(?:/login/device|/devicelogin|/deviceauth|google\.com/device)/?$")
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
    # What follows it in its line.
    rest_of_line: str = field(repr=False)

    @property
    def meaning(self) -> Hashable:
        """What is the same however the address is spelled. A server may encode it anew before it opens a browser."""
        page, _, query = self.url.partition("?")
        return page, frozenset(parse_qsl(query))


def may_have_a_login_address(line: str) -> bool:
    """Tell quickly whether a line is worth a search."""
    return "http" in line and len(line) <= _MAX_SEARCHED_CHARS and bool(_SIGN_OF_A_LOGIN.search(line))


def find_login_address(line: str) -> LoginAddress | None:
    """Return the first address in a line that is a request for authorization, or a page for a device's code."""
    if not may_have_a_login_address(line):
        return None
    # A server that logs JSON may have escaped these.
    line = line.replace("\\u0026", "&").replace("\\/", "/")
    likely = (found for found in _URL.finditer(line) if _SIGN_OF_A_LOGIN.search(found[0]))
    for found in itertools.islice(likely, _MAX_ADDRESSES_IN_A_LINE):
        url = found[0].rstrip(_PUNCTUATION_AFTER)
        try:
            address = _read_address(url, line[found.start() + len(url) :])
        except ValueError:  # It has a malformed host or port, or too many parameters.
            continue
        if address:
            return address
    return None


def mask_address(address: LoginAddress, *, everything: Redactor, known_keys: Redactor) -> str:
    """Return an address with its keys masked. Values of `env` stay where the login page needs them.

    `everything` masks all that may be a key, which is every value of the server's `env`.
    """
    url = _without_a_cut_key(address, everything)
    # A key may have a `?` or a `&` in it, so the known ones are masked before the address is taken apart.
    page, question_mark, query = known_keys.mask(url).partition("?")
    parameters = []
    for parameter in query.split("&"):
        is_public = parameter.partition("=")[0] in _PUBLIC_PARAMETERS
        parameters.append(_mask_parameter(parameter, known_keys if is_public else everything))
    return page + question_mark + "&".join(parameters)


def _without_a_cut_key(address: LoginAddress, everything: Redactor) -> str:
    """An address ends at a character like `|`, which may be inside a key. Only the whole line then shows that key."""
    masked = everything.mask(address.url)
    masked_line = everything.redact_without_cutting(address.url + address.rest_of_line)
    if masked_line.startswith(masked):
        return address.url
    return os.path.commonprefix([masked, masked_line]) + MASK  # noqa: RUF071


def _read_address(url: str, rest_of_line: str) -> LoginAddress | None:
    parts = urlsplit(url)
    # In https://trusted.example@other.example, the start would pass for the host.
    if len(url) > _MAX_ADDRESS_CHARS or "@" in parts.netloc or not _PLAIN_HOST.fullmatch(parts.hostname or ""):
        return None

    query = parse_qs(parts.query, max_num_fields=_MAX_PARAMETERS)
    # A request for a token has these two as well.
    is_for_a_person = "grant_type" not in query and "code" not in query
    if is_for_a_person and "client_id" in query and ("response_type" in query or "redirect_uri" in query):
        port = _loopback_port(query.get("redirect_uri", [""])[0])
        return LoginAddress(url, port, needs_a_code=False, rest_of_line=rest_of_line)
    if "user_code" in query or _DEVICE_PAGE.search(parts.netloc + parts.path):
        return LoginAddress(url, None, needs_a_code="user_code" not in query, rest_of_line=rest_of_line)
    return None


def _loopback_port(redirect_uri: str) -> int | None:
    parts = urlsplit(redirect_uri)
    return parts.port if parts.hostname in LOOPBACK_HOSTS else None


def _mask_parameter(parameter: str, redactor: Redactor) -> str:
    name, equals, value = parameter.partition("=")
    meant = unquote_plus(value)
    if name == "client_secret" or redactor.mask(meant) != meant:
        return redactor.mask(name) + equals + MASK
    return redactor.mask(parameter)
