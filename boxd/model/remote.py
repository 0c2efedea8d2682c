"""The `url` and the `headers` of a remote server."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator

from boxd.model.base import Text


def _url(url: str) -> str:
    """No message quotes it, since people put keys there."""
    try:
        parts = urlsplit(url := url.strip())
        is_whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_whole = False
    if not is_whole or re.search(r"\s", url) or not url.isprintable():
        raise ValueError("must be an address like 'https://mcp.example.com/mcp'")
    if "@" in parts.netloc:
        raise ValueError("must not hold a login; put that in an Authorization header")
    if "${" in parts.netloc:
        raise ValueError("a secret can stand only after the host")
    return url


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+", name):
        raise ValueError("a header's name is ASCII letters, digits and '-', like 'X-Api-Key'")
    if name.lower() in ("content-length", "transfer-encoding", "accept-encoding") or name.lower().startswith("mcp-"):
        raise ValueError("boxd sets this header itself")
    return name


def header_value(value: str) -> str:
    if not (value := value.strip()).isascii() or not value.isprintable():
        raise ValueError("a header's value is one line of ASCII text")
    return value


Url = Annotated[Text, AfterValidator(_url)]
HeaderName = Annotated[str, AfterValidator(_header_name)]
