"""Reads the address of a package index, and tells whether two addresses name the same one. No I/O."""

import re

from boxd.marketplace.entries.checks import quoted, refusal

# The login is left out, since the address is shown. The rest has nothing that a terminal or a file of settings reads.
_ADDRESS = re.compile(
    r"(?:(?P<scheme>https?)://)?(?:[^/\s]{1,500}@)?"
    r"(?P<host>(?:[a-z0-9][\w.-]{0,252}|\[[0-9a-f:]{2,45}\])(?::\d{1,5})?)(?P<path>(?:/[\w.~%+@/-]{0,500})?)",
    re.ASCII | re.IGNORECASE,
)
# An entry names a Python index with or without the path of its API.
_API_PATH = re.compile(r"/\+?simple$")


def read_index_url(base_url: str) -> str | None:
    """Return the `registryBaseUrl` of an npm or a PyPI package, if it has one. Raises if that is no address."""
    if not base_url.strip():
        return None
    address = _ADDRESS.fullmatch(base_url.strip())
    if not address:
        raise refusal(f"Its registryBaseUrl {quoted(base_url)} is not the address of an index.")
    return f"{address['scheme'] or 'https'}://{address['host']}{address['path']}"


def index_location(url: str) -> str:
    """Return an index's host and path in one spelling. The path counts, since one host may serve many indexes."""
    address = _ADDRESS.fullmatch(url)
    if not address:
        return url
    usual_port = ":80" if address["scheme"] == "http" else ":443"
    return address["host"].lower().removesuffix(usual_port) + _API_PATH.sub("", address["path"].rstrip("/"))
