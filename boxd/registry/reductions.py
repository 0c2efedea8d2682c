"""Tells whether an edit of a spec gives its server nothing that it did not have. No I/O."""

from collections.abc import Callable, Iterable
from typing import Any

from boxd.model.server import MountSpec, ServerSpec


def only_takes_away(old: ServerSpec, new: ServerSpec) -> bool:
    """Return whether each change switches something off, or removes it from a list."""
    for key in new.differences(old):
        is_less = _IS_LESS.get(key)
        if is_less is None or not is_less(_value(old, key), _value(new, key)):
            return False
    return True


def _value(spec: ServerSpec, key: str) -> Any:
    return getattr(spec.box, key.removeprefix("box.")) if key.startswith("box.") else getattr(spec, key)


def _is_part(part: Iterable[object] | None, whole: Iterable[object] | None) -> bool:
    return set(part or ()) <= set(whole or ())


def _has_fewer_mounts(old: list[MountSpec] | None, new: list[MountSpec] | None) -> bool:
    had = list(old or ())
    had += [mount.model_copy(update={"mode": "ro"}) for mount in had]
    return all(mount in had for mount in new or ())


def _reaches_less(old: object, new: object) -> bool:
    if new in ("off", "deny", []):
        return True
    return isinstance(new, list) and (old == "on" or (isinstance(old, list) and _is_part(new, old)))


# For each key, whether its new value is less than its old one. A `box` option that is unset falls back to the
# profile's, which may be more.
_IS_LESS: dict[str, Callable[[Any, Any], bool]] = {
    "enabled": lambda old, new: not new,
    "trusted": lambda old, new: not new,
    "origin": lambda old, new: True,
    "warm": lambda old, new: new < old,
    "disabled_tools": lambda old, new: _is_part(old, new),
    "enabled_tools": lambda old, new: new is not None and (old is None or _is_part(new, old)),
    "env": lambda old, new: _is_part(new.items(), old.items()),
    "headers": lambda old, new: _is_part((new or {}).items(), (old or {}).items()),
    "box.mounts": _has_fewer_mounts,
    "box.network": _reaches_less,
    "box.install_network": _reaches_less,
    "box.ports": lambda old, new: new is not None and _is_part(new, old),
    "box.host_path_mode": lambda old, new: new == "ro",
    "box.browser": lambda old, new: new is False,
    "box.packages": lambda old, new: new is not None and _is_part(new, old),
}
