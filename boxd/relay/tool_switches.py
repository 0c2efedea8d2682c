"""Tells whether an edit of `enabled_tools` or `disabled_tools` changes the tools that a client gets. No I/O."""

from collections.abc import Collection

from boxd.model.server import ServerSpec

# No spec can name this, so it stands for every tool that neither spec names.
_ANY_OTHER_TOOL = "\0"


def has_other_switches(old: ServerSpec, new: ServerSpec) -> bool:
    return old.enabled_tools != new.enabled_tools or old.disabled_tools != new.disabled_tools


def changes_the_tools(old: ServerSpec, new: ServerSpec, names: Collection[str] | None) -> bool:
    """Tell whether one of a server's tools is switched on or off. Without their `names`, tell whether one could be."""
    if not has_other_switches(old, new):
        return False
    if names is None:
        names = {_ANY_OTHER_TOOL, *_named_in(old), *_named_in(new)}
    had = old.tool_filter() or _every_tool
    has = new.tool_filter() or _every_tool
    return any(had(name) != has(name) for name in names)


def _named_in(spec: ServerSpec) -> list[str]:
    return [*(spec.enabled_tools or ()), *(spec.disabled_tools or ())]


def _every_tool(name: str) -> bool:
    return True
