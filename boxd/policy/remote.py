"""Makes the plan of a remote server, which has a URL instead of a command. No I/O."""

from collections.abc import Mapping
from urllib.parse import quote, urlsplit

from boxd.diagnostics import Notice, NoticeCode
from boxd.errors import InvalidSpecError, ProfileViolationError
from boxd.model.config import Config
from boxd.model.hosts import LOOPBACK_HOSTS, Rule, entry_for, parse_rule
from boxd.model.profile import Profile
from boxd.model.raw import unescape
from boxd.model.remote import header_value
from boxd.model.server import ServerSpec
from boxd.policy.hosts import bounded
from boxd.policy.plan import RemotePlan
from boxd.policy.profiles import apply_profile

_IN_THE_CLEAR = "Its headers and messages cross the network in the clear. Use https:// if it has that."


def make_remote_plan(name: str, spec: ServerSpec, config: Config, secrets: Mapping[str, str] | None) -> RemotePlan:
    """Check a remote server's spec against its profile, and fill in its secrets if they are given."""
    assert spec.url
    options = apply_profile(spec.box, config)
    assert options.box.startup_timeout_sec  # The default profile sets it.

    parts = urlsplit(spec.url)
    usual_port = 443 if parts.scheme == "https" else 80
    entry = entry_for(parts.hostname or "", parts.port or usual_port)
    if not profile_allows(options.profile, entry):
        raise ProfileViolationError(
            f"url: {entry} is beyond the network that its profile allows.",
            "Choose another profile, or allow that host in the profile, in boxd.toml.",
        )

    try:
        headers = {key: header_value(unescape(value, secrets)) for key, value in (spec.headers or {}).items()}
    except ValueError as error:
        raise InvalidSpecError(f"headers: {error}.", "Correct the secret that is filled in there.") from None
    url = filled_url(spec.url, secrets)
    oauth_keys = {field: unescape(value, secrets) for field, value in spec.oauth_keys().items()}
    oauth = spec.oauth.model_copy(update=oauth_keys) if spec.oauth else None

    warnings = []
    if parts.scheme == "http" and parts.hostname not in LOOPBACK_HOSTS:
        warnings.append(Notice(NoticeCode.UNENCRYPTED, _IN_THE_CLEAR))
    return RemotePlan(
        name,
        parts.netloc,
        url,
        headers,
        options.box.startup_timeout_sec,
        tuple(warnings),
        oauth,
        is_public_only=must_be_public(options.profile, entry),
        proxy_resolves=config.gate.proxy_resolves,
    )


def filled_url(url: str, secrets: Mapping[str, str] | None) -> str:
    """Return a spec's URL with its secrets filled in."""
    return unescape(url, {name: quote(value, safe="") for name, value in (secrets or {}).items()})


def profile_allows(profile: Profile, entry: str) -> bool:
    """Return whether a local server could reach this host. A URL must be no way around a lock or a ceiling."""
    bounds = _network_bounds(profile)
    return bounds is None or _rule_within(bounds, entry) is not None


def must_be_public(profile: Profile, entry: str) -> bool:
    """Return whether the profile admits this host only through a wildcard, or an entry with `=public`."""
    rule = _rule_within(_network_bounds(profile) or [], entry)
    return rule is not None and rule.public_only


def _network_bounds(profile: Profile) -> list[Rule] | None:
    """Return the hosts that a profile's lock or ceiling leaves, or None if it leaves any."""
    allowed = profile.ceilings.network
    default = profile.defaults.network
    if "network" in profile.locked and default != "on":
        allowed = default if isinstance(default, list) else []
    return None if allowed is None else [parse_rule(host) for host in allowed]


def _rule_within(bounds: list[Rule], entry: str) -> Rule | None:
    try:
        return bounded(parse_rule(entry), bounds)
    except ValueError:  # No host list can name this host.
        return None
