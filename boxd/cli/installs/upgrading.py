"""What `boxd update` does for an installed server: it previews the new version, asks, tries it, and switches."""

import asyncio
import shlex
from dataclasses import dataclass
from typing import Any

from boxd.cli import fixes, output
from boxd.cli.commands.catalog import definition_diff
from boxd.cli.installs.asking import ask_for_the_missing, can_ask, describe_input, missing_inputs, settle_on
from boxd.cli.installs.indexes import agree_to_the_machines_index, warn_of_an_unused_index
from boxd.cli.installs.showing import grants_in, show_entry, show_lines, show_spec
from boxd.client import Box, BoxError
from boxd.errors import ConflictError, ForbiddenError, InvalidRequestError
from boxd.model.raw import without

Json = dict[str, Any]

_REGISTRY_FAILURES = ("registry_unavailable", "disabled", "not_found")


@dataclass(frozen=True, kw_only=True)
class UpgradeDialog:
    """One `boxd update` of an installed server. `request` is the body for the daemon, which grows with the answers."""

    name: str
    request: Json
    yes: bool
    dry_run: bool

    def run(self) -> bool:
        """Return False if there is no other version to take. If there is one and it is not taken, this raises."""
        preview = self._first_preview()
        entry = preview["entry"]
        installed = preview["installed_version"]
        if not preview["is_due"]:
            for notice in preview["notices"]:
                output.warning(fixes.text_of(notice))
            output.note(output.visible_line(f"{self.name} has version {installed}, and the registry has no newer one."))
            return False

        direction = "back to" if preview["step"] == "older" else "to"
        show_entry(preview, f"{self.name}: from {installed} {direction} {entry['name']} {entry['version']}")
        # From here on, a newer version that is published meanwhile makes no difference.
        self.request["version"] = entry["version"]
        preview = settle_on(self.request, preview, self._preview)
        if self.dry_run:
            self._show(preview)
            output.note("Nothing was started or changed, since this is a dry run.")
            return True

        preview = ask_for_the_missing(self.request, preview, self._preview)
        self._show(preview)
        agree_to_the_machines_index(self.request, preview, yes=self.yes)
        self._agree_to_the_move(preview["must_accept"])
        outcome = self._try_and_switch(installed)
        output.note(output.visible_line(f"Updated {self.name} to {outcome['version']}."))
        if outcome["needs_login"]:
            quoted = shlex.quote(self.name)
            output.note(f"Run `boxd login {quoted}`. Tools that have changed will then wait for `boxd trust {quoted}`.")
        return True

    def _first_preview(self) -> Json:
        try:
            return self._preview(self.request)
        except BoxError as error:
            if "source" in self.request or error.code not in _REGISTRY_FAILURES:
                raise
            other_way = f"`boxd update {shlex.quote(self.name)} --dependencies` asks no registry."
            raise BoxError(error.code, error.phase, error.message, f"{error.hint} {other_way}") from None

    def _preview(self, request: Json) -> Json:
        return asyncio.run(Box().preview_upgrade(self.name, **without(request, "accept")))

    def _show(self, preview: Json) -> None:
        show_lines(f"It would ask for {describe_input(wanted)}" for wanted in missing_inputs(preview))
        if preview["spec"]:
            show_spec(preview)
            grants = grants_in(preview)
            show_lines(f"Not granted: {phrase}" for phrase in grants.describe_needed())
            if grants.options():
                show_lines([f"To grant: {grants.shell_command(self.name)}"])
        warn_of_an_unused_index(preview)
        if preview["must_accept"] and not preview["unused_index"]:
            moved = f"This version is at {preview['must_accept']}, and the installed one is not."
            output.warning(output.visible_line(f"{moved} Whoever controls that would get the server's keys and data."))

    def _agree_to_the_move(self, destination: str | None) -> None:
        """A job that runs `boxd update --yes` each night must not hand the keys to someone new."""
        if destination in (None, self.request["accept"]):
            return
        assert destination
        if self.yes or not can_ask() or not output.confirm(f"Give them to {destination}?"):
            raise ForbiddenError(
                f"Nothing was sent to {destination}, and {self.name} stays as it was.",
                f"If you trust it, add --accept {shlex.quote(destination)}.",
            )
        self.request["accept"] = destination

    def _try_and_switch(self, installed: str) -> Json:
        outcome = self._upgrade("any" if self.yes else None)
        _show_changes(outcome["changes"], installed, outcome["version"])
        if outcome["is_switched"]:
            return outcome

        stays = f"{self.name} stays on version {installed}."
        if not output.confirm("Accept these?"):
            raise InvalidRequestError(f"The changes were not accepted, so {stays}", "--yes accepts them.")
        # With the digest, the daemon switches only if the new version still offers what was shown.
        outcome = self._upgrade(outcome["tools_digest"])
        if not outcome["is_switched"]:
            raise ConflictError(f"Its tools have changed again since they were shown, so {stays}", "Run this again.")
        return outcome

    def _upgrade(self, accept_tools: str | None) -> Json:
        progress = output.Progress(always=False)
        return asyncio.run(Box().upgrade(self.name, **self.request, accept_tools=accept_tools, on_progress=progress))


def _show_changes(changes: list[Json], old_version: str, new_version: str) -> None:
    """The names come last, since the differences may fill many screens."""
    names: dict[str, list[str]] = {"Added": [], "Changed": [], "Removed": []}
    for change in changes:
        tool = output.one_line(change["tool"])
        if change["after"] is None:
            names["Removed"].append(tool)
            continue
        names["Changed" if change["before"] else "Added"].append(tool)
        labels = [f"{tool} ({output.one_line(version)})" for version in (old_version, new_version)]
        output.result(definition_diff(change["before"], change["after"], *labels))

    for heading, tools in names.items():
        if tools:
            output.result(f"{heading}: {', '.join(tools)}")
