"""A strict authorization server, whose state a test can read and change."""

import base64
import hashlib
import json
import secrets
import threading
import time
from dataclasses import dataclass
from html import escape
from urllib.parse import unquote_plus, urlencode, urlsplit

from tests.support.protected.web import Answer, Origin

SCOPES = ("read", "write")

_CONSENT_PAGE = """<!doctype html>
<title>Sign in</title>
<h1>{client} asks for: {scopes}</h1>
<form method="post" action="/consent">
  <input type="hidden" name="ticket" value="{ticket}">
  <label>User <input name="user" value="alice"></label>
  <button name="decision" value="allow">Allow</button>
  <button name="decision" value="deny">Deny</button>
</form>
"""


@dataclass
class KnownClient:
    """A client that has registered, or that a test has added."""

    id: str
    secret: str | None
    redirect_uris: list
    name: str


@dataclass
class Consent:
    """What one user has allowed one client. All the tokens that come from it end with it."""

    client_id: str
    user: str
    scopes: list
    resource: str
    is_revoked: bool = False


class OAuthRefusalError(Exception):
    """Its arguments are OAuth's `error` and `error_description`."""


def require(condition, error, description):
    if not condition:
        raise OAuthRefusalError(error, description)


def without_loopback_port(uri):
    """A native client may use any port of a loopback address (RFC 8252, section 7.3)."""
    parts = urlsplit(uri)
    return parts._replace(netloc=parts.hostname).geturl() if parts.hostname in ("127.0.0.1", "::1") else uri


class AuthorizationServer(Origin):
    """Each refresh token works once. A second use revokes the consent, and is counted in `reuses`.

    With `exact_ports`, a redirect address must match to the port even on loopback, as some real servers demand.
    """

    def __init__(self, *, allows_registration=True, lifetime_sec=3600, gives_refresh_tokens=True, exact_ports=False):
        super().__init__()
        self.allows_registration = allows_registration
        self.lifetime_sec = lifetime_sec
        self.gives_refresh_tokens = gives_refresh_tokens
        self.exact_ports = exact_ports
        self.resources = set()
        self.clients = {}
        self.consents = []
        # Every code, token and client secret that it has made, to search for where none may be.
        self.issued = []
        # The `grant_type` of each request that got tokens.
        self.grants = []
        self.reuses = 0
        self._tickets = {}
        self._codes = {}
        self._access_tokens = {}
        self._refresh_tokens = {}
        self._spent = set()
        self._lock = threading.Lock()

    def add_client(self, client_id, secret=None, redirect_uris=(), name=None):
        """Registers a client ahead of time. One with a secret may also use the client credentials grant."""
        self.clients[client_id] = KnownClient(client_id, secret, list(redirect_uris), name or client_id)

    def expire_access_tokens(self):
        self._access_tokens.clear()

    def revoke_consents(self):
        """What a user does on the provider's own site."""
        for consent in self.consents:
            consent.is_revoked = True

    def consent_for(self, access_token):
        """None unless the token works."""
        consent, expires_at = self._access_tokens.get(access_token, (None, 0))
        return consent if time.time() < expires_at and not consent.is_revoked else None

    def answer(self, request):
        routes = {
            "GET /.well-known/oauth-authorization-server": self._metadata,
            "GET /authorize": self._authorize,
            "POST /consent": self._decide,
            "POST /token": self._token,
            "POST /revoke": self._revoke,
        }
        if self.allows_registration:
            routes["POST /register"] = self._register
        route = routes.get(f"{request.method} {request.path}", lambda _: Answer(404))
        try:
            with self._lock:
                return route(request)
        except OAuthRefusalError as refusal:
            error, description = refusal.args
            return Answer(401 if error == "invalid_client" else 400, {"error": error, "error_description": description})

    def _issue(self, kind):
        self.issued.append(f"{kind}-{secrets.token_hex(16)}")
        return self.issued[-1]

    def _metadata(self, _):
        metadata = {
            "issuer": self.origin,
            "authorization_endpoint": f"{self.origin}/authorize",
            "token_endpoint": f"{self.origin}/token",
            "revocation_endpoint": f"{self.origin}/revoke",
            "response_types_supported": ["code"],
            "grant_types_supported": ["authorization_code", "refresh_token", "client_credentials"],
            "code_challenge_methods_supported": ["S256"],
            "token_endpoint_auth_methods_supported": ["none", "client_secret_basic", "client_secret_post"],
            "authorization_response_iss_parameter_supported": True,
            "scopes_supported": SCOPES,
        }
        if self.allows_registration:
            metadata["registration_endpoint"] = f"{self.origin}/register"
        return Answer(200, metadata)

    def _register(self, request):
        asked = json.loads(request.body)
        require(asked.get("redirect_uris"), "invalid_redirect_uri", "there is none")
        given = {"client_id": f"client-{secrets.token_hex(4)}"}
        if asked.get("token_endpoint_auth_method") != "none":
            given["client_secret"] = self._issue("secret")
        self.add_client(
            given["client_id"], given.get("client_secret"), asked["redirect_uris"], asked.get("client_name")
        )
        return Answer(201, asked | given)

    def _authorize(self, request):
        asked = request.query
        client = self.clients.get(asked.get("client_id"))
        require(client, "invalid_request", "no such client")
        comparable = str if self.exact_ports else without_loopback_port
        is_registered = comparable(asked.get("redirect_uri", "")) in map(comparable, client.redirect_uris)
        require(is_registered, "invalid_request", "the redirect_uri is not registered")
        require(asked.get("response_type") == "code", "unsupported_response_type", "only code")
        require(asked.get("code_challenge_method") == "S256", "invalid_request", "PKCE with S256 is required")
        require(len(asked.get("code_challenge", "")) == 43, "invalid_request", "the code_challenge is no SHA-256")
        require(asked.get("resource") in self.resources, "invalid_target", "no such resource")
        scopes = " ".join(self._scopes_in(asked))
        ticket = secrets.token_hex(8)
        self._tickets[ticket] = asked
        return Answer(200, _CONSENT_PAGE.format(client=escape(client.name), scopes=scopes, ticket=ticket))

    def _scopes_in(self, asked):
        scopes = asked.get("scope", "read").split()
        require(set(scopes) <= set(SCOPES), "invalid_scope", "no such scope")
        return scopes

    def _decide(self, request):
        asked = self._tickets.pop(request.form.get("ticket"), None)
        require(asked, "invalid_request", "this page has been used")
        if request.form["decision"] == "allow":
            consent = Consent(asked["client_id"], request.form["user"], self._scopes_in(asked), asked["resource"])
            self.consents.append(consent)
            outcome = {"code": self._issue("code")}
            self._codes[outcome["code"]] = (consent, asked)
        else:
            outcome = {"error": "access_denied"}
        if "state" in asked:
            outcome["state"] = asked["state"]
        separator = "&" if "?" in asked["redirect_uri"] else "?"
        location = asked["redirect_uri"] + separator + urlencode(outcome | {"iss": self.origin})
        return Answer(303, headers={"Location": location})

    def _authenticate(self, request):
        client_id = request.form.get("client_id")
        secret = request.form.get("client_secret")
        scheme, _, encoded = request.headers.get("Authorization", "").partition(" ")
        if scheme == "Basic":
            client_id, secret = map(unquote_plus, base64.b64decode(encoded).decode().split(":", 1))
        client = self.clients.get(client_id)
        require(client and client.secret == secret, "invalid_client", "no such client, or the wrong secret")
        return client

    def _token(self, request):
        client = self._authenticate(request)
        form = request.form
        grants = {
            "authorization_code": self._redeem_code,
            "refresh_token": self._redeem_refresh_token,
            "client_credentials": self._consent_of_client,
        }
        require(form.get("grant_type") in grants, "unsupported_grant_type", "no such grant")
        require(form.get("resource") in self.resources, "invalid_target", "no such resource")
        consent = grants[form["grant_type"]](client, form)
        require(consent.client_id == client.id, "invalid_grant", "it is another client's")
        require(consent.resource == form["resource"], "invalid_target", "the consent is for another resource")
        require(not consent.is_revoked, "invalid_grant", "it has been revoked")
        tokens = {"access_token": self._issue("access"), "token_type": "Bearer", "expires_in": self.lifetime_sec}
        self._access_tokens[tokens["access_token"]] = (consent, time.time() + self.lifetime_sec)
        if self.gives_refresh_tokens and form["grant_type"] != "client_credentials":
            tokens["refresh_token"] = self._issue("refresh")
            self._refresh_tokens[tokens["refresh_token"]] = consent
        self.grants.append(form["grant_type"])
        return Answer(200, tokens | {"scope": " ".join(consent.scopes)}, {"Cache-Control": "no-store"})

    def _spend(self, value, consent):
        if value in self._spent:
            self.reuses += 1
            consent.is_revoked = True
        self._spent.add(value)
        return consent

    def _redeem_code(self, _, form):
        require(form.get("code") in self._codes, "invalid_grant", "no such code")
        consent, asked = self._codes[form["code"]]
        digest = hashlib.sha256(form.get("code_verifier", "").encode()).digest()
        challenge = base64.urlsafe_b64encode(digest).decode().rstrip("=")
        require(challenge == asked["code_challenge"], "invalid_grant", "the code_verifier is wrong")
        require(form.get("redirect_uri") == asked["redirect_uri"], "invalid_grant", "the redirect_uri has changed")
        return self._spend(form["code"], consent)

    def _redeem_refresh_token(self, _, form):
        consent = self._refresh_tokens.get(form.get("refresh_token"))
        require(consent, "invalid_grant", "no such refresh token")
        require(set(form.get("scope", "").split()) <= set(consent.scopes), "invalid_scope", "it was not granted")
        return self._spend(form["refresh_token"], consent)

    def _consent_of_client(self, client, form):
        require(client.secret, "unauthorized_client", "a public client cannot act for itself")
        self.consents.append(Consent(client.id, client.id, self._scopes_in(form), form["resource"]))
        return self.consents[-1]

    def _revoke(self, request):
        client = self._authenticate(request)
        token = request.form.get("token")
        consent = self._refresh_tokens.get(token) or self.consent_for(token)
        if consent and consent.client_id == client.id:
            consent.is_revoked = True
        return Answer(200, {})
