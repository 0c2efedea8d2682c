"""Profiles: an operator's defaults, ceilings and locked fields for `box` options."""

import functools
import tomllib
from typing import Annotated, Any

from pydantic import Field, ValidationError, model_validator

from boxd.model.base import Model, describe
from boxd.model.hosts import INDEXES
from boxd.model.raw import merge_patch
from boxd.model.server import BoxOptions, Cpus, Hosts, Megabytes, Pids, Seconds
from boxd.shipped import shipped

NETWORKS = ("network", "install_network")


def has_indexes(install_network: object) -> bool:
    """Whether a value of `install_network` is "indexes", or is a list with that entry."""
    return install_network == INDEXES or (isinstance(install_network, list) and INDEXES in install_network)


class Ceilings(Model):
    cpus: Cpus
    memory_mb: Megabytes
    pids_limit: Pids
    startup_timeout_sec: Seconds
    # The hosts that a spec may ask for. With these set, it cannot ask for "on" or "indexes".
    network: Hosts | None = None
    install_network: Hosts | None = None

    def numbers(self) -> dict[str, float]:
        return self.model_dump(exclude=set(NETWORKS))

    def hosts(self) -> dict[str, list[str]]:
        return self.model_dump(include=set(NETWORKS), exclude_none=True)


class Profile(Model):
    description: str = ""
    processes_per_session: Annotated[int, Field(ge=1, le=256)]
    locked: list[str]
    defaults: BoxOptions
    ceilings: Ceilings

    @model_validator(mode="after")
    def _consistent(self) -> "Profile":
        for key in self.locked:
            if key not in BoxOptions.model_fields or key == "profile":
                raise ValueError(f"locked: {key!r} is not a box option that can be locked")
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
    """The shipped profiles and the operator's. Each fills its gaps from the operator's `default`."""
    files = {path.stem: tomllib.loads(path.read_text("utf-8")) for path in shipped("profiles").glob("*.toml")}
    own = {name: _with_closed_lock(table, own.get("default")) for name, table in own.items()}
    default = _merged("default", files.pop("default"), own.get("default", {}))
    profiles = {"default": default}
    for name in sorted((files.keys() | own.keys()) - {"default"}):
        inherited = default.model_dump(exclude_none=True)
        profiles[name] = _merged(name, inherited, _no_looser(files.get(name, {}), default), own.get(name, {}))
    return profiles


def _with_closed_lock(table: Any, default: Any) -> Any:
    """A lock on `persist` for which the operator gives no value is meant to forbid it, and not to force it."""
    try:
        is_unstated = "persist" not in table.get("defaults", {}) | (default or {}).get("defaults", {})
        if is_unstated and "persist" in table.get("locked", ()):
            return merge_patch(table, {"defaults": {"persist": False}})
    except (AttributeError, TypeError):
        pass  # The profile is malformed, and validating it will say how.
    return table


def _no_looser(file: dict[str, Any], default: Profile) -> dict[str, Any]:
    """Any spec can name a shipped profile, so none may be a way around the locks and ceilings of `default`."""
    locked, limits = file.get("locked", []), default.ceilings.numbers()
    # A shipped profile locks a field only to its most closed value.
    defaults = {
        key: value for key, value in file.get("defaults", {}).items() if key in locked or key not in default.locked
    }
    defaults |= {key: hosts for key, hosts in default.ceilings.hosts().items() if defaults.get(key) == "on"}

    def capped(table: dict[str, Any]) -> dict[str, Any]:
        return {key: min(value, limits[key]) if key in limits else value for key, value in table.items()}

    return file | {
        "locked": [*default.locked, *locked],
        "defaults": capped(defaults),
        "ceilings": capped(file.get("ceilings", {})),
    }


def _merged(name: str, *layers: object) -> Profile:
    try:
        return Profile.model_validate(functools.reduce(merge_patch, layers))
    except ValidationError as error:
        raise ValueError(f"in [profiles.{name}], {describe(error).removesuffix('.')}") from None
