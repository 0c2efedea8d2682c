"""Profiles, in which an operator sets the defaults, the ceilings and the locks for a spec's `box` options."""

import functools
import tomllib
from typing import Annotated, Any

from pydantic import Field, ValidationError, model_validator

from boxd.model.base import Model, describe
from boxd.model.hosts import INDEXES
from boxd.model.raw import merge_patch
from boxd.model.server import BoxOptions, Cpus, Hosts, Megabytes, Pids, Port, Seconds
from boxd.model.software import PackageNames
from boxd.shipped import shipped

# The `box` options whose value can be a host list.
NETWORKS = ("network", "install_network")


def has_indexes(install_network: object) -> bool:
    """Whether a value of `install_network` is "indexes", or is a list with that entry."""
    return install_network == INDEXES or (isinstance(install_network, list) and INDEXES in install_network)


class Ceilings(Model):
    """The most that a spec may ask for under one profile."""

    cpus: Cpus
    memory_mb: Megabytes
    pids_limit: Pids
    disk_mb: Megabytes
    startup_timeout_sec: Seconds
    # The hosts that a spec may ask for. With these set, it cannot ask for "on" or "indexes".
    network: Hosts | None = None
    install_network: Hosts | None = None
    # The Debian packages that a spec may ask for, beside the profile's defaults. `box.browser` counts as chromium.
    packages: PackageNames | None = None
    # The ports that a spec may ask for, beside the profile's defaults.
    ports: list[Port] | None = None

    def numbers(self) -> dict[str, float]:
        """Return the numeric ceilings, by the name of their option."""
        return self.model_dump(exclude={*NETWORKS, "packages", "ports"})

    def hosts(self) -> dict[str, list[str]]:
        """Return the host lists that are set, by the name of their option."""
        return self.model_dump(include=set(NETWORKS), exclude_none=True)


class Profile(Model):
    """One `[profiles.NAME]` table, with its gaps filled in."""

    description: str = ""
    processes_per_session: Annotated[int, Field(ge=1, le=256)]
    # The `box` options that a spec may not change from their defaults.
    locked: list[str]
    defaults: BoxOptions
    ceilings: Ceilings

    @model_validator(mode="after")
    def _check_locks(self) -> "Profile":
        for key in self.locked:
            if key not in BoxOptions.model_fields or key == "profile":
                raise ValueError(f"locked: {key!r} is not a box option that can be locked")
        return self

    @model_validator(mode="after")
    def _check_defaults(self) -> "Profile":
        if self.defaults.profile:
            raise ValueError("defaults.profile: a profile cannot name another; set default_profile")

        for key in self.ceilings.hosts():
            if getattr(self.defaults, key) == "on":
                raise ValueError(
                    f'defaults.{key} is "on", and ceilings.{key} bounds its hosts; make the default a list'
                )
        if self.ceilings.install_network is not None and has_indexes(self.defaults.install_network):
            raise ValueError(
                'defaults.install_network has "indexes", and ceilings.install_network bounds its hosts; '
                "make the default a list of hosts"
            )

        for key, ceiling in self.ceilings.numbers().items():
            if getattr(self.defaults, key) > ceiling:
                raise ValueError(f"defaults.{key} is above ceilings.{key}; set a default of at most {ceiling:g}")
        return self


def complete_profiles(own: dict[str, Any]) -> dict[str, Profile]:
    """Build every profile from the shipped files and from `own`, the operator's `[profiles]` table.

    The operator's `default` is laid over the shipped one. Every other profile fills its gaps from the result.
    """
    shipped_tables = _read_shipped_profiles()
    own_tables = {name: _lock_persist_off(table, own.get("default")) for name, table in own.items()}
    default = _merge_layers("default", shipped_tables["default"], own_tables.get("default", {}))

    profiles = {"default": default}
    other_names = (shipped_tables.keys() | own_tables.keys()) - {"default"}
    for name in sorted(other_names):
        inherited = default.model_dump(exclude_none=True)
        shipped_table = _restrict_to_default(shipped_tables.get(name, {}), default)
        profiles[name] = _merge_layers(name, inherited, shipped_table, own_tables.get(name, {}))
    return profiles


def _read_shipped_profiles() -> dict[str, dict[str, Any]]:
    return {path.stem: tomllib.loads(path.read_text("utf-8")) for path in shipped("profiles").glob("*.toml")}


def _lock_persist_off(table: Any, default_table: Any) -> Any:
    """Set `persist` to false in a profile that locks it without giving it a value.

    An operator who writes such a lock means to forbid a kept HOME, and not to force one.
    """
    try:
        stated_defaults = table.get("defaults", {}) | (default_table or {}).get("defaults", {})
        if "persist" not in stated_defaults and "persist" in table.get("locked", ()):
            return merge_patch(table, {"defaults": {"persist": False}})
    except (AttributeError, TypeError):
        pass  # The profile is malformed, and validating it will say how.
    return table


def _restrict_to_default(table: dict[str, Any], default: Profile) -> dict[str, Any]:
    """Tighten a shipped profile to the locks and the ceilings of `default`.

    Any spec can name a shipped profile, so none may be a way around what the operator has set.
    """
    locked = table.get("locked", [])
    host_ceilings = default.ceilings.hosts()
    defaults = {}
    for key, value in table.get("defaults", {}).items():
        # A shipped profile locks an option only to its most closed value, so its own lock may win over the operator's.
        if key in default.locked and key not in locked:
            continue
        defaults[key] = host_ceilings.get(key, value) if value == "on" else value

    limits = default.ceilings.numbers()
    return table | {
        "locked": [*default.locked, *locked],
        "defaults": _cap_numbers(defaults, limits),
        "ceilings": _cap_numbers(table.get("ceilings", {}), limits),
    }


def _cap_numbers(table: dict[str, Any], limits: dict[str, float]) -> dict[str, Any]:
    capped = {key: min(table[key], limit) for key, limit in limits.items() if key in table}
    return table | capped


def _merge_layers(name: str, *layers: object) -> Profile:
    """Validate the profile that results from laying each table over the ones before it."""
    try:
        return Profile.model_validate(functools.reduce(merge_patch, layers))
    except ValidationError as error:
        raise ValueError(f"in [profiles.{name}], {describe(error).removesuffix('.')}") from None
