"""The `oauth` key of a remote server's spec. The model's docstring is published in the OpenAPI document."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator, Field, model_validator

from boxd.model.base import Model, Text
from boxd.model.hosts import LOOPBACK_HOSTS
from boxd.model.raw import check_secret_references
from boxd.model.remote import is_http_url

# In a redirect URI's path, this stands for a digest of the authorization server's address.
ISSUER_HASH = "{issuer_hash}"
# Where `boxd login` waits for a registered client. Users give this to their providers, so it must never change.
LOGIN_PORT = 5417
# The fields that hold a key.
OAUTH_KEY_FIELDS = ("client_secret", "private_key")
MAX_SCOPES = 100

_SCOPE = re.compile(r"[!#-\[\]-~]{1,500}")
_MAX_ADDRESS_CHARS = 2000


def is_scope(text: str) -> bool:
    return bool(_SCOPE.fullmatch(text))


def _check_scope(scope: str) -> str:
    if not is_scope(scope):
        raise ValueError("a scope is one word of ASCII text, like 'files:read'")
    return scope


def _check_address(address: str) -> str:
    """Codes and keys are sent to these addresses, so they must not cross a network in the clear."""
    if not is_http_url(address) or not address.isascii() or len(address) > _MAX_ADDRESS_CHARS:
        raise ValueError("must be an address like 'https://example.com/path'")
    parts = urlsplit(address)
    if parts.scheme != "https" and parts.hostname not in LOOPBACK_HOSTS:
        raise ValueError("must start with https://, unless its host is localhost, 127.0.0.1 or [::1]")
    path = unquote(parts.path)
    if "@" in parts.netloc or "#" in address or "\\" in unquote(address) or {".", ".."} & set(path.split("/")):
        raise ValueError("must have no login, no '#', no backslash and no '..'")
    return address


def check_redirect_uri(address: str) -> str:
    """Return the address. Raises ValueError if a browser may not be sent there with a login's code."""
    _check_address(address)
    if address.count("{") != urlsplit(address).path.count(ISSUER_HASH):
        raise ValueError(f"its only placeholder is {ISSUER_HASH}, which stands in the path")
    return address


def _check_document_address(address: str) -> str:
    parts = urlsplit(_check_address(address))
    if parts.scheme != "https" or parts.path in ("", "/"):
        raise ValueError("must be an https:// address with a path, like 'https://example.com/client.json'")
    return address


Scopes = Annotated[list[Annotated[str, AfterValidator(_check_scope)]], Field(max_length=MAX_SCOPES, fail_fast=True)]
_Key = Annotated[Text, Field(min_length=1), AfterValidator(check_secret_references)]


class OAuthOptions(Model):
    """How boxd signs in to a remote server. Most servers need none of this, since boxd can register itself."""

    client_id: Annotated[Text, Field(min_length=1, max_length=_MAX_ADDRESS_CHARS)] | None = None
    client_secret: _Key | None = Field(None, repr=False)
    private_key: _Key | None = Field(None, repr=False)
    scopes: Scopes | None = None
    grant: Literal["authorization_code", "client_credentials"] | None = None
    issuer: Annotated[str, AfterValidator(_check_address)] | None = None
    client_metadata_url: Annotated[str, AfterValidator(_check_document_address)] | None = None
    redirect_uri: Annotated[str, AfterValidator(check_redirect_uri)] | None = None

    @property
    def needs_no_person(self) -> bool:
        return self.grant == "client_credentials"

    def key_values(self) -> dict[str, str]:
        """Return those of `client_secret` and `private_key` that are set."""
        return {field: getattr(self, field) for field in OAUTH_KEY_FIELDS if getattr(self, field)}

    @model_validator(mode="after")
    def _check_the_client(self) -> Self:
        if self.client_id and self.client_metadata_url:
            raise ValueError("client_id and client_metadata_url each name the client; keep one of the two")
        if self.client_secret and self.private_key:
            raise ValueError("client_secret and private_key each prove who the client is; keep one of the two")
        if self.client_secret and not self.client_id:
            raise ValueError("a client_secret needs its client_id")
        if self.private_key and not (self.client_id or self.client_metadata_url):
            raise ValueError("a private_key needs its client_id or its client_metadata_url")
        if self.needs_no_person and not (self.client_id and self.key_values()):
            raise ValueError("the grant client_credentials needs a client_id, and a client_secret or a private_key")
        return self
