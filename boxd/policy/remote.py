"""The spec of a remote server + profile -> plan."""

from collections.abc import Mapping
from urllib.parse import quote, urlsplit

from boxd.diagnostics import Notice, NoticeCode
from boxd.errors import InvalidSpecError, ProfileViolationError
from boxd.model.config import Config
from boxd.model.hosts import entry_for, parse_rule
from boxd.model.profile import Profile
from boxd.model.raw import unescape
from boxd.model.remote import header_value
from boxd.model.server import ServerSpec
from boxd.policy.hosts import bounded
from boxd.policy.plan import RemotePlan
from boxd.policy.planner import apply_profile

_IN_THE_CLEAR = "Its headers and messages cross the network in the clear. Use https:// if it has that."


def make_remote_plan(name: str, spec: ServerSpec, config: Config, secrets: Mapping[str, str] | None) -> RemotePlan:
    assert spec.url
    profile, box = apply_profile(spec.box, config)
    assert box.startup_timeout_sec
    parts = urlsplit(spec.url)
    entry = entry_for(parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80))
    if not _admits(profile, entry):
        raise ProfileViolationError(
            f"url: {entry} is beyond the network that its profile allows.",
            "Choose another profile, or allow that host in the profile, in boxd.toml.",
        )
    try:
        headers = {key: header_value(unescape(value, secrets)) for key, value in (spec.headers or {}).items()}
    except ValueError as error:
        raise InvalidSpecError(f"headers: {error}.", "Correct the secret that is filled in there.") from None
    url = unescape(spec.url, {key: quote(value, safe="") for key, value in (secrets or {}).items()})
    is_exposed = parts.scheme == "http" and parts.hostname not in ("localhost", "127.0.0.1", "::1")
    warnings = (Notice(NoticeCode.UNENCRYPTED, _IN_THE_CLEAR),) if is_exposed else ()
    return RemotePlan(name, parts.netloc, url, headers, box.startup_timeout_sec, warnings)


def _admits(profile: Profile, entry: str) -> bool:
    """A url must be no way around a profile that locks the network, or bounds it."""
    hosts = profile.ceilings.hosts().get("network")
    if "network" in profile.locked and (locked := profile.defaults.network) != "on":
        hosts = locked if isinstance(locked, list) else []
    try:
        return hosts is None or bounded(parse_rule(entry), list(map(parse_rule, hosts))) is not None
    except ValueError:
        return False
