"""Holds `box.ports` to a profile, and keeps it off the ports that boxd itself needs. No I/O."""

from collections.abc import Sequence

from boxd.diagnostics import BoxKey, UnsetOption
from boxd.errors import InvalidSpecError, ProfileViolationError
from boxd.model.config import Config, split_address
from boxd.model.hosts import Rule
from boxd.model.oauth import LOGIN_PORT
from boxd.model.profile import Profile


def check_port_ceiling(asked: Sequence[int], profile: Profile, name: str) -> None:
    """Raise ProfileViolationError if a spec asks for a port that the profile `name` does not allow."""
    allowed = _allowed_ports(profile)
    if allowed is None:
        return
    beyond = [port for port in asked if port not in allowed]
    if beyond:
        raise ProfileViolationError(
            f"box.ports: the profile {name!r} does not allow {_listed(beyond)}. "
            f"It allows these ports: {_listed(sorted(allowed)) or 'none'}.",
            f"Add it to ports under [profiles.{name}.ceilings] in boxd.toml, or choose another profile.",
            fixes=[UnsetOption(BoxKey.PORTS, purpose="To do without")],
        )


def check_ports_are_free(ports: Sequence[int], hosts: Sequence[Rule], config: Config) -> None:
    """Raise InvalidSpecError for a port on which boxd listens, on the host or as the gate inside the sandbox."""
    if LOGIN_PORT in ports:
        raise InvalidSpecError(
            f"box.ports: {LOGIN_PORT} is where `boxd login` gets its callbacks.", "Have the server listen on another."
        )
    if config.listen:
        _, daemons_port = split_address(config.listen)
        if daemons_port in ports:
            raise InvalidSpecError(
                f"box.ports: {daemons_port} is the daemon's own port.", "Have the server listen on another."
            )
    for rule in hosts:
        if not set(ports).isdisjoint(rule.ports):
            raise InvalidSpecError(
                f"box.ports: box.network has {rule}, and inside the sandbox the gate listens on that port.",
                "Take that host off the list, or have the server listen on another port.",
            )


def _allowed_ports(profile: Profile) -> set[int] | None:
    """Return the ports that a spec may ask for, or None if there is no such bound.

    Whoever locks or bounds the network means to decide whom a server talks to, and it answers those who connect to its
    port. So either counts as an empty ceiling, unless one is set.
    """
    bounds_the_network = "network" in profile.locked or profile.ceilings.network is not None
    if profile.ceilings.ports is None and not bounds_the_network:
        return None
    return {*(profile.ceilings.ports or ()), *(profile.defaults.ports or ())}


def _listed(ports: Sequence[int]) -> str:
    return ", ".join(map(str, ports))
