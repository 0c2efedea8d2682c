"""Guesses the software that a server needs and its plan does not give it, such as a browser or a Debian package."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from boxd.diagnostics import BoxKey
from boxd.model.hints import Hint, Software, dependency_hints
from boxd.policy.plan import Plan

KNOWN_NEED = "it is known to need that"


@dataclass(frozen=True)
class NeededSoftware:
    """One value for one of the `box` options that ask for software."""

    key: BoxKey
    # A package, a version or a command. None for the browser.
    value: str | None
    reason: str
    # Whether the server may well do without it.
    is_optional: bool = False

    def describe(self) -> str:
        """Name it, in words that can follow "It needs"."""
        match self.key:
            case BoxKey.BROWSER:
                return "a browser"
            case BoxKey.PACKAGES:
                return f"the package {self.value}"
            case BoxKey.PYTHON | BoxKey.NODE:
                return f"{self.key.capitalize()} {self.value}"
        return f"the {self.key} step `{self.value}`"


def software_for_hint(plan: Plan, hint: Hint) -> list[NeededSoftware]:
    """Return what a well-known server lacks."""
    if plan.command is None:
        return []
    options = {word.partition("=")[0] for word in plan.command.argv}
    if options.intersection(hint.remote_browser_options):
        hint = hint.model_copy(update={"browser": False})
    return list(_lacking(plan, hint, KNOWN_NEED))


def software_for_dependencies(plan: Plan, dependencies: Collection[str]) -> list[NeededSoftware]:
    """Return what a server lacks for its libraries, whose names must be as `package_name` gives them."""
    ecosystem = plan.command.ecosystem if plan.command else None
    needed: list[NeededSoftware] = []
    for hint in dependency_hints():
        names = {"python": hint.pypi, "node": hint.npm, None: hint.pypi + hint.npm}[ecosystem]
        found = next((name for name in names if name in dependencies), None)
        if found and not any(name in dependencies for name in hint.unless):
            needed += _lacking(plan, hint, f"it depends on {found}", is_optional=hint.optional)
    return needed


def _lacking(plan: Plan, software: Software, reason: str, *, is_optional: bool = False) -> Iterator[NeededSoftware]:
    if software.browser and not plan.session.browser:
        yield NeededSoftware(BoxKey.BROWSER, None, reason, is_optional)
    for package in software.packages:
        if package not in plan.session.packages:
            yield NeededSoftware(BoxKey.PACKAGES, package, reason, is_optional)

    # What the command itself asks for is the user's choice.
    if software.python and not (plan.command and plan.command.python):
        yield NeededSoftware(BoxKey.PYTHON, software.python, reason, is_optional)
    if software.node:
        yield NeededSoftware(BoxKey.NODE, software.node, reason, is_optional)
    if software.build and plan.project and not plan.build:
        yield NeededSoftware(BoxKey.BUILD, software.build, reason, is_optional)
    if software.setup and not plan.setup:
        yield NeededSoftware(BoxKey.SETUP, software.setup, reason, is_optional)
