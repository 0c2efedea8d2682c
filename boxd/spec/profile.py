"""Profiles: an operator's defaults, ceilings and locked fields for `box` options."""

import tomllib
from typing import Annotated, Any

from pydantic import Field, model_validator

from boxd.shipped import shipped
from boxd.spec.model import Model
from boxd.spec.server import BoxOptions, Cpus, Megabytes, Pids, Seconds, merge_patch


class Ceilings(Model):
    cpus: Cpus
    memory_mb: Megabytes
    pids_limit: Pids
    startup_timeout_sec: Seconds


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
        for key, ceiling in self.ceilings:
            if getattr(self.defaults, key) > ceiling:
                raise ValueError(f"defaults.{key} is above ceilings.{key}; set a default of at most {ceiling:g}")
        return self


def complete_profiles(own: dict[str, Any]) -> dict[str, object]:
    """The shipped profiles and the operator's. Each fills its gaps from the operator's `default`."""
    files = {path.stem: tomllib.loads(path.read_text("utf-8")) for path in shipped("profiles").glob("*.toml")}
    base = merge_patch(files.pop("default"), own.get("default", {}))
    complete = {"default": base}
    for name in sorted((files.keys() | own.keys()) - {"default"}):
        complete[name] = merge_patch(merge_patch(base, files.get(name, {})), own.get(name, {}))
    return complete
