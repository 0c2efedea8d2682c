"""Previews the upgrade of an installed server, tries the new version, and switches to it."""

import contextlib
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from boxd.catalog.trials import Trial
from boxd.diagnostics import Event, WarningEvent, for_saved_server
from boxd.errors import BoxdError, ConflictError, InvalidRequestError, LoginRequiredError, ProtocolError
from boxd.marketplace.entries.answers import missing_inputs
from boxd.marketplace.entries.records import InstallOption
from boxd.marketplace.installs.access import NamedByUser, propose_access
from boxd.marketplace.installs.choosing import (
    choose_option,
    choose_successor,
    identity_of,
    package_identity,
    web_origin,
)
from boxd.marketplace.installs.drafting import draft_spec, make_origin, read_answers
from boxd.marketplace.installs.package_checks import PackageChecks
from boxd.marketplace.installs.previews import EntryPreview
from boxd.marketplace.installs.remote_hosts import examine_remote
from boxd.marketplace.installs.requests import EntrySource, UpgradeRequest
from boxd.marketplace.installs.saving import InstallSaver
from boxd.marketplace.installs.sources import EntrySources, FoundEntry
from boxd.marketplace.upgrades.carrying_over import InstalledSpec
from boxd.marketplace.upgrades.tool_changes import (
    AcceptedTools,
    OfferedTools,
    ToolChange,
    changes_digest,
    compare_tools,
)
from boxd.marketplace.upgrades.version_order import VersionStep, version_step
from boxd.model.edits import keys_for_a_new_process
from boxd.model.origin import ServerOrigin
from boxd.model.server import ServerSpec, parse_spec
from boxd.protocol.tool_checks import check_tools
from boxd.registry.agents import Caller
from boxd.registry.secrets import Secrets
from boxd.registry.servers import Servers
from boxd.supervisor.upkeep import Upkeep
from boxd.tasks import in_thread
from boxd.telemetry.progress import Listener, ignore_event

# As `accept_tools`, this accepts whatever the trial finds.
ANY_TOOLS = "any"


@dataclass(kw_only=True)
class UpgradePreview(EntryPreview):
    """What an upgrade would change. Unless it `is_due`, it has only the entry that was found."""

    installed: ServerSpec
    step: VersionStep
    is_due: bool

    @property
    def has_the_same_program(self) -> bool:
        return self.spec is not None and not keys_for_a_new_process(self.installed, self.spec)

    @property
    def installed_version(self) -> str:
        assert self.installed.origin
        return self.installed.origin.version


@dataclass(frozen=True)
class UpgradeOutcome:
    """What came of trying a new version."""

    # False if its tools wait for the user's acceptance. Nothing was changed then.
    is_switched: bool
    version: str
    # True if it could not be tried, since it wants a login first.
    needs_login: bool = False
    changes: list[ToolChange] = field(default_factory=list)
    tools_digest: str = ""


@dataclass(frozen=True, kw_only=True)
class Upgrades:
    """Replaces installed servers with other versions of their entries. It grants nothing that a server did not have."""

    sources: EntrySources
    servers: Servers
    secrets: Secrets
    saver: InstallSaver
    checks: PackageChecks
    accepted: AcceptedTools
    upkeep: Upkeep
    new_trial: Callable[[], Trial]

    async def preview(self, name: str, request: UpgradeRequest) -> UpgradePreview:
        """Say which version the server would get, what that asks for, and what would be saved. Nothing is started."""
        installed = self.servers.get(name)
        origin = installed.origin
        if origin is None or not self.servers.is_saved(name):
            raise ConflictError(f"The server {name!r} was not installed from an entry.", "`boxd edit` can change it.")

        found = await self.sources.find(_source_for(name, origin, request), request.version, refresh=True)
        has_images = self.servers.previewer().capabilities.images
        step = version_step(origin.version, found.entry.version)
        if request.use is None:
            listed = choose_successor(found.entry, origin, has_images=has_images)
        else:
            listed = choose_option(found.entry, request.use, has_images=has_images)
        found.check_digest(listed, request.digest)

        is_due = _is_due(origin, found, listed, request)
        preview = UpgradePreview(name=name, found=found, option=listed, installed=installed, step=step, is_due=is_due)
        if is_due:
            await self._draft(preview, request)
        return preview

    async def upgrade(self, name: str, request: UpgradeRequest, listener: Listener) -> UpgradeOutcome:
        """Try the new version, and switch to it if its tools are as before or are accepted."""
        preview = await self.preview(name, request)
        version = preview.found.entry.version
        if not preview.is_due:
            raise ConflictError(f"There is no newer version of {name}.", "Name a version to take another.")
        if preview.spec is None:
            missing = ", ".join(wanted.key for wanted in preview.missing)
            raise InvalidRequestError(f"Version {version} needs a value for {missing}.", "Give one for each.")
        preview.check_acceptance(request.accept)
        await self.checks.check_file(preview)
        await self.checks.pin_image(preview)

        # The same program goes on, under the pins that it has. A remote one changes at the same address.
        if preview.has_the_same_program and not preview.remote:
            await self._switch(preview, None)
            return UpgradeOutcome(True, version)

        # This comes first, since the trial may leave the server's data in a form that the old version cannot read.
        present = await self.accepted.present(name)
        offered = await self._try(preview, listener, with_home=request.with_home)
        if offered is None:
            # With the old pins in force, whatever differs after the login is held.
            await self._switch(preview, self.accepted.pinned(name))
            return UpgradeOutcome(True, version, needs_login=True)

        changes = await in_thread(compare_tools, present, offered)
        digest = await in_thread(changes_digest, changes)
        is_accepted = not changes or request.accept_tools in (ANY_TOOLS, digest)
        if is_accepted:
            await self._switch(preview, offered)
            # This binds the server to what the trial has installed, so that its status is the new version's.
            # The switch is made whatever comes of it, and the next start would report the same failure.
            with contextlib.suppress(BoxdError):
                await self.upkeep.prepare(name, Caller(), ignore_event)
        return UpgradeOutcome(is_accepted, version, changes=changes, tools_digest=digest)

    async def _draft(self, preview: UpgradePreview, request: UpgradeRequest) -> None:
        installed = preview.installed
        if bool(installed.url) != (preview.option.kind == "remote"):
            raise ConflictError(
                "An upgrade cannot turn a local server into a remote one, nor the other way round.",
                "Install the new version under another name.",
            )

        whole = await self.sources.fetch(preview.option)
        earlier = await in_thread(InstalledSpec, installed)
        option = earlier.without_edited(whole, request.answers)
        answers = read_answers(option, earlier.answers_for(option) | request.answers)
        preview.inputs = option.inputs
        preview.missing = missing_inputs(option, answers)
        # This is known before any new key is asked for.
        preview.must_accept = _other_package(installed, preview.option)
        if preview.missing:
            return

        made = draft_spec(preview.name, option, answers, self.secrets)
        origin = await in_thread(make_origin, preview.found, preview.option, option, answers)
        spec = preview.spec = await in_thread(parse_spec, earlier.merged_with(made.spec, origin, whole))
        preview.new_secrets = made.secrets
        preview.notes = _notes_on(installed, spec, earlier, whole)
        await self.servers.plan(preview.name, spec, advise=False)

        if spec.url and installed.url:
            preview.remote = await examine_remote(spec.url)
            if preview.remote.origin != web_origin(installed.url):
                preview.must_accept = preview.remote.origin
        else:
            await self.checks.check_index(preview, self.sources.registry_url)
            written_out = preview.with_secrets_written_out()
            named = NamedByUser.in_answers(answers)
            preview.proposal = await in_thread(
                propose_access, self.servers.previewer(), preview.name, written_out, named
            )

    async def _try(self, preview: UpgradePreview, listener: Listener, *, with_home: bool) -> OfferedTools | None:
        """Return what the new version offers, or None if it wants a login and may go untried."""
        assert preview.spec
        name = preview.name

        def tell(event: Event) -> None:
            if isinstance(event, WarningEvent):
                event = replace(event, notice=event.notice.for_saved_server(name))
            listener(event)

        trial = self.new_trial()
        try:
            with self.secrets.lending(preview.new_secrets):
                await trial.run(preview.spec, tell, draft_of=name, is_its_successor=True, with_home=with_home)
        except BoxdError as error:
            # No login can be made for an address that is not saved yet, and the same program needs no trial.
            may_go_untried = preview.spec.url != preview.installed.url or preview.has_the_same_program
            if isinstance(error, LoginRequiredError) and may_go_untried:
                return None
            raise _with_the_old_version_kept(error, preview, may_lack_its_home=not with_home) from None

        try:
            # The catalog is lenient, but `boxd test` and many editors are not.
            await in_thread(check_tools, trial.found["tools"], trial.protocol_version)
        except ProtocolError as error:
            raise _with_the_old_version_kept(error, preview, may_lack_its_home=False) from None
        return OfferedTools(trial.tools, trial.instructions)

    async def _switch(self, preview: UpgradePreview, offered: OfferedTools | None) -> None:
        assert preview.spec

        def pin() -> None:
            if offered:
                self.accepted.pin(preview.name, offered)

        await self.saver.save(
            preview.name, preview.spec, preview.new_secrets, previous=preview.installed, when_stored=pin
        )


def _source_for(name: str, origin: ServerOrigin, request: UpgradeRequest) -> EntrySource:
    if request.source:
        return request.source
    # Whoever has that name in the registry need not be the file's author.
    if origin.source != "registry":
        raise InvalidRequestError(
            f"{name} was installed from a file, so boxd does not know where its new versions are.",
            f"Give one with `boxd update {shlex.quote(name)} --from FILE`.",
        )
    return EntrySource(registry=origin.name)


def _is_due(origin: ServerOrigin, found: FoundEntry, listed: InstallOption, request: UpgradeRequest) -> bool:
    """Tell whether there is anything to do. Raises for what may be a downgrade, unless its version is named."""
    version = found.entry.version
    if request.version == version:
        return True

    step = version_step(origin.version, version)
    asks_for_a_change = bool(request.source or request.use or request.answers)
    if step in ("same", "older") and not asks_for_a_change:
        return False

    how_to_take_it = f"To take it all the same, name it: --version {shlex.quote(version)}"
    if step in ("older", "unknown"):
        relation = "is older than" if step == "older" else "may be older than"
        raise ConflictError(f"Version {version} {relation} the installed {origin.version}.", how_to_take_it)
    is_same_package = identity_of(listed) == package_identity(origin.kind, origin.identifier, origin.package_version)
    if is_same_package and version_step(origin.package_version or "", listed.version or "") == "older":
        raise ConflictError(
            f"Version {version} has the package in {listed.version}, which is older than the installed "
            f"{origin.package_version}.",
            how_to_take_it,
        )
    return True


def _other_package(installed: ServerSpec, listed: InstallOption) -> str | None:
    """Return the identity of a local option, if it is not that of the package which has the user's keys so far."""
    origin = installed.origin
    assert origin
    if listed.kind == "remote":
        return None
    identity = identity_of(listed)
    return None if identity == package_identity(origin.kind, origin.identifier, origin.package_version) else identity


def _notes_on(installed: ServerSpec, spec: ServerSpec, earlier: InstalledSpec, option: InstallOption) -> list[str]:
    notes = []
    if earlier.has_own_command_line:
        notes.append("You have edited its command line, so of that only the version changes.")
    if spec.url != installed.url:
        notes.append("Its address changes. A login is for one address, so any that it has must be made again.")
    dropped = [name for name in installed.env if name not in spec.env]
    dropped += [name for name in installed.headers or () if name not in (spec.headers or ())]
    # An answer may be what holds the server back, as one for `--read-only` does.
    dropped += earlier.answers_left_out_of(option)
    if dropped:
        notes.append(f"It no longer gets {', '.join(dict.fromkeys(dropped))}.")
    for secret in sorted(installed.secret_names() - spec.secret_names()):
        notes.append(f"It no longer uses the secret {secret}, which stays until `boxd secret rm {secret}`.")
    return notes


def _with_the_old_version_kept(error: BoxdError, preview: UpgradePreview, *, may_lack_its_home: bool) -> BoxdError:
    kept = f"{preview.name} stays on version {preview.installed_version}."
    if may_lack_its_home and not preview.remote and error.phase in ("start", "run"):
        kept += " The new one was tried in an empty HOME. If it cannot start without its data, add --with-home."
    fixes = for_saved_server(error.fixes, preview.name)
    return error.worded(error.message, f"{kept} {error.advice}".strip(), fixes=fixes, phase=error.phase, log=error.log)
