"""Applies a profile's defaults, locks and ceilings to the options that a spec asks for. No I/O."""

import json
from dataclasses import dataclass

from boxd.diagnostics import BoxKey, LowerLimit, UnsetOption
from boxd.errors import InvalidSpecError, ProfileViolationError
from boxd.model.config import Config
from boxd.model.hosts import INDEXES, Rule, parse_rule
from boxd.model.profile import NETWORKS, Profile, has_indexes
from boxd.model.server import BoxOptions
from boxd.policy.hosts import bounded
from boxd.policy.packages import check_packages
from boxd.policy.plan import NetworkCeiling
from boxd.policy.ports import check_port_ceiling


@dataclass(frozen=True)
class AppliedProfile:
    """A profile, and the options that a spec has under it."""

    name: str
    profile: Profile
    # What the spec itself sets.
    asked: BoxOptions
    # The same, with the profile's defaults in the gaps.
    box: BoxOptions

    def host_rules(self, key: str) -> tuple[Rule, ...] | None:
        """Return the host list of `network` or `install_network`, or None if that is "on" or "off".

        Raises ProfileViolationError if the setting reaches beyond the hosts that the profile allows.
        """
        setting = getattr(self.box, key)
        ceiling = self._host_ceiling(key)
        if setting == "on" and ceiling is not None:
            raise self._beyond_ceiling(key, '"on"')
        if setting in ("on", "off"):
            return None

        entries = setting if isinstance(setting, list) else []
        if key == "install_network" and has_indexes(setting):
            if ceiling is not None:
                raise self._beyond_ceiling(key, '"indexes"')
            # Which hosts that word stands for is known only when an install starts.
            entries = [entry for entry in entries if entry != INDEXES]

        rules = []
        for entry in entries:
            rule = parse_rule(entry)
            allowed = rule if ceiling is None else bounded(rule, ceiling)
            if allowed is None:
                raise self._beyond_ceiling(key, entry)
            rules.append(allowed)
        return tuple(rules)

    def network_ceiling(self, key: str) -> NetworkCeiling:
        """Return how far the host list of `network` or `install_network` may grow."""
        setting = getattr(self.box, key)
        inherited: tuple[str, ...] = ()
        if setting == INDEXES:
            inherited = (INDEXES,)
        elif isinstance(setting, list) and getattr(self.asked, key) is None:
            inherited = tuple(setting)
        is_locked = key in self.profile.locked
        return NetworkCeiling(key, self.name, inherited, is_locked, self._host_ceiling(key))

    def limit_ceilings(self) -> dict[str, float]:
        """Return the most that a spec may ask of each limit. A limit that the profile locks stays at its default."""
        ceilings = self.profile.ceilings.numbers()
        for key in ceilings:
            if key in self.profile.locked:
                ceilings[key] = getattr(self.profile.defaults, key)
        return ceilings

    def _host_ceiling(self, key: str) -> tuple[Rule, ...] | None:
        entries = getattr(self.profile.ceilings, key)
        if entries is None:
            return None
        return tuple(parse_rule(entry) for entry in entries)

    def _beyond_ceiling(self, key: str, what: str) -> ProfileViolationError:
        allowed = ", ".join(getattr(self.profile.ceilings, key)) or "none"
        return ProfileViolationError(
            f"box.{key}: {what} is beyond the hosts that its profile allows ({allowed}).",
            f"Ask for those alone, or add it to {key} under the profile's ceilings in boxd.toml.",
        )


def apply_profile(asked: BoxOptions, config: Config) -> AppliedProfile:
    """Fill in a spec's options from its profile. An option past a lock or a ceiling is refused, and never trimmed."""
    name = asked.profile or config.default_profile
    if name not in config.offered_profiles:
        error_class = ProfileViolationError if name in config.profiles else InvalidSpecError
        raise error_class(
            f"box.profile: this daemon offers no profile {name!r}.",
            f"Choose from {', '.join(sorted(config.offered_profiles))}.",
        )

    profile = config.profiles[name]
    given = {key: value for key, value in asked if value is not None}
    for key in profile.locked:
        if key in given and _comparable(key, given[key]) != _comparable(key, getattr(profile.defaults, key)):
            locked_to = json.dumps(profile.defaults.model_dump(mode="json")[key])
            raise ProfileViolationError(
                f"box.{key}: the profile {name!r} locks it to {locked_to}.",
                "Choose another profile.",
                fixes=[UnsetOption(BoxKey(key), purpose="To keep this one")],
            )
    for key, ceiling in profile.ceilings.numbers().items():
        if given.get(key, 0) > ceiling:
            raise ProfileViolationError(
                f"box.{key}: {given[key]} is above the ceiling of {ceiling:g} in the profile {name!r}.",
                fixes=[LowerLimit(BoxKey(key), ceiling, name)],
            )
    check_packages(asked, profile, name)
    check_port_ceiling(asked.ports or (), profile, name)
    return AppliedProfile(name, profile, asked, profile.defaults.model_copy(update=given))


def _comparable(key: str, value: object) -> object:
    """Return an option's value as a lock sees it. Two ways to write one network, like "off" and [], are equal."""
    if key == "packages" and isinstance(value, list):
        return set(value)
    if key not in NETWORKS or value == "on":
        return value
    if value == INDEXES:
        return {INDEXES}
    if isinstance(value, list):
        return set(value)
    return set()
