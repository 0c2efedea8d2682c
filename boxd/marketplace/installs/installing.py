"""Previews the install of a published server, and carries it out."""

from dataclasses import dataclass, field
from typing import Any

from boxd.errors import InvalidRequestError, InvalidSpecError
from boxd.marketplace.entries.answers import check_keys, missing_inputs
from boxd.marketplace.entries.records import Answers, InstallOption
from boxd.marketplace.installs.access import NamedByUser, describe_wishes, grants_of, own_data_directory, propose_access
from boxd.marketplace.installs.choosing import choose_option
from boxd.marketplace.installs.drafting import draft_spec, kept_secrets, make_origin, read_answers, suggest_name
from boxd.marketplace.installs.package_checks import PackageChecks
from boxd.marketplace.installs.previews import EntryPreview
from boxd.marketplace.installs.remote_hosts import examine_remote
from boxd.marketplace.installs.requests import InstallRequest
from boxd.marketplace.installs.saving import InstallSaver
from boxd.marketplace.installs.sources import EntrySources
from boxd.model.raw import check_name, merge_patch
from boxd.model.server import parse_spec
from boxd.policy.plan import Plan, RemotePlan
from boxd.provision.lookup import DependencyLookup
from boxd.registry.proposals import NOT_LOOKED_UP
from boxd.registry.secrets import Secrets
from boxd.registry.servers import Servers
from boxd.tasks import in_thread

# What the server is comes from the entry alone.
_ENTRYS_OWN_KEYS = ("command", "args", "url", "origin")


@dataclass(kw_only=True)
class InstallPreview(EntryPreview):
    """What an install would save, and what it proposes to grant."""

    is_name_taken: bool
    # By the keys of the inputs. One is used only if an answer names it, since it may have been another entry's.
    kept_secrets: dict[str, str]
    # The proposal as a merge patch of the spec.
    grants: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _AnsweredOption:
    """The option of an install once it is fetched, with the user's answers to it."""

    option: InstallOption
    answers: Answers


@dataclass(frozen=True, kw_only=True)
class Installs:
    """Turns published entries into saved servers.

    Nothing is kept between a preview and its install. The install reads the entry again, and compares its digest.
    """

    sources: EntrySources
    servers: Servers
    secrets: Secrets
    saver: InstallSaver
    lookup: DependencyLookup
    checks: PackageChecks

    async def preview(self, request: InstallRequest) -> InstallPreview:
        """Say what the entry asks for, and once that is answered, what would be saved. No server is started."""
        preview, answered = await self._begin(request)
        if preview.missing:
            return preview

        await self._draft(preview, answered, request, [request.options])
        assert preview.spec
        if preview.remote:
            await self.servers.plan(preview.name, preview.spec)
        else:
            await self._propose(preview, answered, request)
        return preview

    async def install(self, request: InstallRequest) -> Plan | RemotePlan:
        """Save the server with its secrets, and return its plan. It gets only the request's `options` and `grants`."""
        preview, answered = await self._begin(request)
        check_keys(answered.option, answered.answers)
        await self._draft(preview, answered, request, [request.options, request.grants])
        preview.check_acceptance(request.accept)
        await self.checks.check_file(preview)
        await self.checks.pin_image(preview)
        assert preview.spec
        return await self.saver.save(preview.name, preview.spec, preview.new_secrets)

    async def _begin(self, request: InstallRequest) -> tuple[InstallPreview, _AnsweredOption]:
        found = await self.sources.find(request.source, request.version)
        listed = choose_option(found.entry, request.use, has_images=self.servers.previewer().capabilities.images)
        found.check_digest(listed, request.digest)
        name = suggest_name(found.entry.name) if request.name is None else check_name(request.name)

        option = await self.sources.fetch(listed)
        for patch in (request.options, request.grants):
            _check_patch(patch, option)
        answers = read_answers(option, request.answers)
        preview = InstallPreview(
            name=name,
            is_name_taken=self.saver.is_taken(name),
            kept_secrets=kept_secrets(name, option, self.secrets),
            found=found,
            option=listed,
            inputs=option.inputs,
            missing=missing_inputs(option, answers),
            notes=describe_wishes(option),
        )
        return preview, _AnsweredOption(option, answers)

    async def _draft(
        self, preview: InstallPreview, answered: _AnsweredOption, request: InstallRequest, patches: list[dict[str, Any]]
    ) -> None:
        made = draft_spec(preview.name, answered.option, answered.answers, self.secrets)
        origin = await in_thread(make_origin, preview.found, preview.option, answered.option, answered.answers)
        fields: object = made.spec | {"origin": origin}
        for patch in patches:
            fields = merge_patch(fields, patch)
        preview.spec = await in_thread(parse_spec, fields)
        preview.new_secrets = made.secrets
        for secret in sorted(set(preview.kept_secrets.values()) - preview.spec.secret_names()):
            preview.notes.append(f"It does not use the secret {secret}, which stays until `boxd secret rm {secret}`.")
        if not preview.spec.url:
            await self.checks.check_index(preview, self.sources.registry_url)
            return

        remote = preview.remote = await examine_remote(preview.spec.url)
        registry_url = self.sources.registry_url if preview.found.source == "registry" else None
        named = NamedByUser.in_answers(answered.answers)
        if remote.may_be_internal and not remote.is_chosen_by_the_user(named, registry_url):
            preview.must_accept = remote.origin

    async def _propose(self, preview: InstallPreview, answered: _AnsweredOption, request: InstallRequest) -> None:
        previewer = self.servers.previewer()
        named = NamedByUser.in_answers(answered.answers)
        # The mounts stay as they were written, since a folder that is yet to be made is known by that form.
        spec = preview.with_secrets_written_out()
        spec["box"] |= {key: value for key, value in request.options.get("box", {}).items() if key == "mounts"}

        def propose(dependencies: set[str]) -> None:
            is_named = request.name is not None
            directory = own_data_directory(request.data_directory, preview.name, is_named_by_user=is_named)
            preview.proposal = propose_access(
                previewer,
                preview.name,
                spec,
                named,
                data_directory=directory,
                dependencies=dependencies,
                has_own_network="network" in spec["box"],
            )

        await in_thread(propose, set())
        assert preview.proposal
        if request.look_up and preview.proposal.needs_lookup:
            dependencies = await self._dependencies_of(preview)
            if dependencies:
                await in_thread(propose, dependencies)
            else:
                preview.proposal.notes.append(NOT_LOOKED_UP)
        preview.grants = grants_of(preview.proposal, spec)

    async def _dependencies_of(self, preview: InstallPreview) -> set[str]:
        # A lookup may build the package, and so run its code.
        if preview.unused_index:
            return set()
        await self.checks.check_file(preview)
        return await self.lookup.find(await self.checks.plan_for_a_lookup(preview), None)


def _check_patch(patch: dict[str, Any], option: InstallOption) -> None:
    """Refuse an option that would make the server another than its `origin` says."""
    if not isinstance(patch.get("box", {}), dict):
        raise InvalidSpecError("box: must be an object.", "Correct it.")
    keys = [key for key in _ENTRYS_OWN_KEYS if key in patch]
    own_options = ("bundle", "image") if option.kind == "oci" else ("bundle",)
    keys += [f"box.{key}" for key in own_options if key in patch.get("box", {})]
    if keys:
        raise InvalidRequestError(
            f"{keys[0]}: the entry says what that is.", "Leave it out, or save a server of your own with `boxd add`."
        )
