"""What `boxd install` does: it previews an entry, asks, grants, saves and tests."""

import asyncio
import os
import shlex
from dataclasses import dataclass
from typing import Any

from boxd.cli import fixes, output
from boxd.cli.commands import tools
from boxd.cli.editor_files.grants import Grants, prepare_for
from boxd.cli.installs.asking import ask_for_the_missing, can_ask, describe_input, missing_inputs, settle_on
from boxd.cli.installs.indexes import agree_to_the_machines_index, warn_of_an_unused_index
from boxd.cli.installs.showing import grants_in, show_entry, show_lines, show_spec
from boxd.cli.logins.flow import log_in, report_tools
from boxd.client import Box, BoxError
from boxd.errors import ConflictError, ForbiddenError, InvalidRequestError
from boxd.model.raw import escape, without

Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class InstallDialog:
    """One `boxd install`. `request` is the body for the daemon, which grows as the user answers."""

    # As the user typed it.
    reference: str
    request: Json
    yes: bool
    dry_run: bool
    looks_up: bool
    tests: bool

    def run(self) -> bool:
        """Return False if the server was installed and does not work. If it was not installed, this raises."""
        preview = self._preview_with_answers()
        if preview["spec"] is None:
            show_lines(f"It would ask for {describe_input(wanted)}" for wanted in missing_inputs(preview))
            return True

        grants = grants_in(preview)
        show_spec(preview)
        _show_grants(preview["name"], grants)
        warn_of_an_unused_index(preview)
        if self.dry_run:
            output.note("Nothing was installed, since this is a dry run.")
            return True

        agree_to_the_machines_index(self.request, preview, yes=self.yes)
        self._get_consent(preview, grants)
        prepare_for(grants.proposal)
        granted = preview["grants"]
        if grants.git_identity:
            granted["env"] |= {name: escape(value) for name, value in grants.git_identity.items()}
        server = asyncio.run(Box().install(**self.request, grants=granted))

        output.note(f"Installed {server['name']}.")
        return self._test(server["name"]) if self.tests and server["enabled"] else True

    def _preview_with_answers(self) -> Json:
        preview = _preview(self.request)
        entry = preview["entry"]
        if preview["is_name_taken"]:
            raise self._name_taken_error(preview["name"])
        show_entry(preview, f"{entry['name']} {entry['version']}: to be installed as {preview['name']}")

        # From here on, a newer version that is published meanwhile makes no difference.
        self.request["version"] = entry["version"] if "registry" in self.request["source"] else None
        preview = settle_on(self.request, preview, _preview)
        unanswered = [wanted for wanted in preview["inputs"] if wanted["key"] not in self.request["answers"]]
        optional = [wanted for wanted in unanswered if wanted["key"] not in preview["missing"]]
        show_lines(f"With --env, it also takes {describe_input(wanted)}" for wanted in optional)
        _show_kept_secrets(preview, unanswered)
        if self.dry_run:
            return preview

        preview = ask_for_the_missing(self.request, preview, _preview)
        if self.looks_up and preview["proposal"] and preview["proposal"]["needs_lookup"]:
            output.note("Looking up what it depends on. If boxd must build its image first, that takes minutes.")
            preview = _preview(self.request | {"look_up": True})
        return preview

    def _name_taken_error(self, name: str) -> ConflictError:
        quoted = shlex.quote(name)
        source = "" if "registry" in self.request["source"] else f" --from {shlex.quote(self.reference)}"
        return ConflictError(
            f"There is already a server named {name!r}.",
            f"Choose another name with --name. If it is this server, `boxd test {quoted}` tries it, "
            f"`boxd update {quoted}{source}` takes a newer version, and `boxd rm {quoted}` removes it.",
        )

    def _refuse_to_make_answered_folders(self, grants: Grants) -> None:
        """A missing folder in an answer may be a slip. One from `--mount DIR:rw`, or for a server's data, is not."""
        for directory in grants.proposal.directories:
            is_for_its_data = os.path.dirname(directory) == self.request["data_directory"]
            if not is_for_its_data and directory not in grants.proposal.deferred_mounts:
                raise InvalidRequestError(
                    f"The folder {directory} does not exist, and --yes does not create it.",
                    f"Correct the answer, or run `mkdir {shlex.quote(directory)}` first. Nothing was installed.",
                )

    def _get_consent(self, preview: Json, grants: Grants) -> None:
        if self.yes:
            self._refuse_to_make_answered_folders(grants)
        address = preview["must_accept"]
        if self.yes and address not in (None, self.request["accept"]):
            raise ForbiddenError(
                f"The entry leads to {address}, which is not a public HTTPS address, and which you did not name.",
                f"If that is the server you mean, add --accept {shlex.quote(address)}. Nothing was installed.",
            )
        needs_consent = bool(preview["remote"] or grants.describe_needed())
        if self.yes or not needs_consent:
            return
        if not output.confirm(f"Connect to {preview['remote']['origin']}?" if preview["remote"] else "Grant that?"):
            raise InvalidRequestError("That was not agreed to, so nothing was installed.", "--yes agrees to it.")
        self.request["accept"] = address

    def _test(self, name: str) -> bool:
        quoted = shlex.quote(name)
        try:
            tools.test(name)
        except KeyboardInterrupt:
            output.note(
                f"\nThe test was stopped, and {name} stays installed. "
                f"Try it with `boxd test {quoted}`, or remove it with `boxd rm {quoted}`."
            )
            raise
        except BoxError as error:
            if error.code == "login_required":
                self._offer_a_login(name)
                return True
            output.failure(error.message, fixes.hint_for_exception(error), error.log)
            output.note(
                f"{name} stays installed, with your answers, but it does not work yet. Change it with "
                f"`boxd edit {quoted}` and try `boxd test {quoted}`, or remove it with `boxd rm {quoted}`."
            )
            return False
        output.note(f"{name} works. In an editor, its command is `boxd run {quoted}`.")
        return True

    def _offer_a_login(self, name: str) -> None:
        output.note(f"{name} needs a login, which `boxd login {shlex.quote(name)}` makes.")
        if can_ask() and not self.yes and output.confirm("Log in now?"):
            log_in(name)
            report_tools(name, None)


def _preview(request: Json) -> Json:
    return asyncio.run(Box().preview_install(**without(request, "accept")))


def _show_kept_secrets(preview: Json, unanswered: list[Json]) -> None:
    for key in (wanted["key"] for wanted in unanswered):
        secret = preview["kept_secrets"].get(key)
        if secret:
            option = shlex.quote(f"{key}=${{secret:{secret}}}")
            show_lines([f"The secret {secret} is kept from earlier. If it is for this server, add --env {option}"])


def _show_grants(name: str, grants: Grants) -> None:
    proposal = grants.proposal
    lines = [f"It can {phrase}" for phrase in grants.describe_given()]
    lines += [f"It needs to {phrase}" for phrase in grants.describe_needed()]
    lines += [f"That creates the folder {directory}, which does not exist" for directory in proposal.directories]
    lines += [f"That adds the mount root {root}" for root in proposal.roots]
    if proposal.is_offline:
        lines.append(f"It reaches no host. `boxd logs {shlex.quote(name)}` will name those that it asks for.")
    show_lines(lines + proposal.notes)
