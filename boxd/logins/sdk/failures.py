"""Turns the SDK's errors into boxd's. The SDK's own advice is for programmers, so the usual causes are reworded."""

import httpx2
from mcp.client.oauth import (
    AuthorizationFailedError,
    AuthorizationRequiredError,
    OAuthError,
    OAuthUnavailableError,
    PreRegistrationRequiredError,
)

from boxd.errors import BoxdError, InvalidSpecError, LoginFailedError, ProfileViolationError, RemoteFailedError
from boxd.logins.pending import START_AGAIN
from boxd.logins.redirects import DEFAULT_REGISTERED_URI
from boxd.logins.target import LoginTarget
from boxd.telemetry.redactor import Redactor

# The SDK's `reason` for a refresh that has failed for minutes, in a way that may be an outage or a refusal.
LONG_OUTAGE = "refresh_keeps_failing"
# The reasons of boxd's own guards. The SDK stores a refresh's failure, and gives back only its reason and its message.
BEYOND_PROFILE = "boxd_beyond_profile"
UNSAFE_ADDRESS = "boxd_unsafe_address"
# boxd's error in the place of the SDK's `resource_mismatch`, which does not name the address.
OTHER_ADDRESS = "boxd_other_address"

_USE_A_HEADER = "If it takes a key, give it that with --header 'Authorization: Bearer ${secret:NAME}'."
_TELL_ITS_OPERATOR = "Check the server's url. If that is right, only its operator can mend this."
_CHECK_THE_CLIENT = "Check oauth.client_id, and its client_secret or private_key."
_NAME_THE_ISSUER = "If you trust that authorization server, name it in oauth.issuer."

# By the SDK's `reason`: the cause, unless the SDK's own words will do, and the advice.
_WORDINGS: dict[str, tuple[str | None, str]] = {
    "issuer_not_listed": (
        "It does not name the authorization server that its oauth.client_id is bound to",
        "If the client has really moved, name its new authorization server in oauth.issuer.",
    ),
    "insecure_server_url": ("A token would cross the network in the clear", "Give the server an https:// url."),
    "pkce_not_advertised": ("Its authorization server does not say that it has PKCE with S256", _USE_A_HEADER),
    OTHER_ADDRESS: (None, "If that is the server you mean, give it that url, with `boxd edit NAME --url URL`."),
    "metadata_not_found": (None, _USE_A_HEADER),
    "client_rejected": (None, _CHECK_THE_CLIENT),
    "too_many_authorizations": ("It refuses each new login", "Check that the account may do this, and try later."),
    "unsafe_url": (None, _NAME_THE_ISSUER),
    UNSAFE_ADDRESS: (None, _NAME_THE_ISSUER),
}


def reworded(error: OAuthError, target: LoginTarget) -> BoxdError:
    """Return the error to show. It quotes no description of a server's, since those may repeat a token."""
    if isinstance(error.__cause__, BoxdError):  # Such as a full disk.
        return error.__cause__

    host = target.plan.host
    cause = _printable(str(error), target)
    if error.reason == BEYOND_PROFILE:
        advice = "Choose another profile, or allow that host in the profile, in boxd.toml."
        return ProfileViolationError(f"{cause}.", advice)
    if isinstance(error, AuthorizationFailedError):
        return _failed_login_error(error, cause, target)
    if isinstance(error, PreRegistrationRequiredError):
        return _unregistered_error(error, target)
    if isinstance(error, OAuthUnavailableError) or error.reason == LONG_OUTAGE:
        return _outage_error(error, cause, target)
    if isinstance(error, AuthorizationRequiredError):
        if error.reason == "settings_changed":
            return target.login_required("needs a new login, since its oauth settings have changed")
        return target.login_required("needs a new login, since the last one has expired or was revoked")

    own_cause, advice = _WORDINGS.get(error.reason, (None, _TELL_ITS_OPERATOR))
    return RemoteFailedError(f"boxd cannot sign in to {host}. {own_cause or cause}.", advice)


def _failed_login_error(error: OAuthError, cause: str, target: LoginTarget) -> BoxdError:
    advice = START_AGAIN
    if error.reason == "access_denied":
        cause = "Access was declined, by you or by the provider"
        advice = "To allow it, start the login again. If you did agree, check that the account may use this server."
    # A client that boxd has registered itself is replaced by the next login.
    elif error.reason == "client_rejected" and (target.options.client_id or target.options.client_metadata_url):
        advice = _CHECK_THE_CLIENT
    return LoginFailedError(f"The login to {target.plan.host} has failed. {cause}.", advice)


def _outage_error(error: OAuthError, cause: str, target: LoginTarget) -> BoxdError:
    # The text of other failures may quote a request, but this one comes before any is sent.
    if isinstance(error.__cause__, httpx2.ConnectError):
        cause += f": {_printable(str(error.__cause__), target).removesuffix('.') or 'no connection'}"
    message = f"boxd cannot get a token for {target.plan.host} now."
    if error.reason == LONG_OUTAGE:
        message += " Its authorization server has been failing for minutes."
        fixes = target.log_in_fixes("If that server is up")
        return RemoteFailedError(message, "Try again later. No login is lost.", fixes=fixes)
    return RemoteFailedError(f"{message} {cause}.", "If that address is right, try again later. No login is lost.")


def _unregistered_error(error: PreRegistrationRequiredError, target: LoginTarget) -> BoxdError:
    issuer = _printable(error.issuer, target)
    redirect_uri = target.options.redirect_uri or DEFAULT_REGISTERED_URI
    return InvalidSpecError(
        f"oauth.client_id: there is none, and {issuer} lets no client register itself.",
        f"Register one there. For `boxd login`, its redirect URI is {redirect_uri}. "
        f"Then give the server --oauth-client-id, and any --oauth-client-secret. {_USE_A_HEADER}",
    )


def _printable(text: str, target: LoginTarget) -> str:
    return Redactor(target.options.key_values().values()).redact(text)
