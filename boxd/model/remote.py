"""Validates the `url` and the `headers` of a remote server."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator

from boxd.model.base import Text

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADERS_SET_BY_BOXD = ("content-length", "transfer-encoding", "accept-encoding")


def _check_url(url: str) -> str:
    """Return the URL without the spaces around it. No message quotes it, since people put keys in URLs."""
    url = url.strip()
    if not is_http_url(url):
        raise ValueError("must be an address like 'https://mcp.example.com/mcp'")

    authority = urlsplit(url).netloc
    if "@" in authority:
        raise ValueError("must not hold a login; put that in an Authorization header")
    if "${" in authority:
        raise ValueError("a secret can stand only after the host")
    return url


def is_http_url(url: str) -> bool:
    if re.search(r"\s", url) or not url.isprintable():
        return False
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _check_header_name(name: str) -> str:
    if not _HEADER_NAME.fullmatch(name):
        raise ValueError("a header's name is ASCII letters, digits and '-', like 'X-Api-Key'")
    if name.lower() in _HEADERS_SET_BY_BOXD or name.lower().startswith("mcp-"):
        raise ValueError("boxd sets this header itself")
    return name


def header_value(value: str) -> str:
    """Return the value without the spaces around it. Raises ValueError if an HTTP header cannot hold it."""
    value = value.strip()
    if not value.isascii() or not value.isprintable():
        raise ValueError("a header's value is one line of ASCII text")
    return value


Url = Annotated[Text, AfterValidator(_check_url)]
HeaderName = Annotated[str, AfterValidator(_check_header_name)]
