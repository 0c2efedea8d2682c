"""Makes sure that the package or the image which a server gets is the one that its entry means."""

from dataclasses import dataclass

from boxd.backends import Images
from boxd.errors import BoxdError, InstallFailedError
from boxd.marketplace.entries.records import InstallOption
from boxd.marketplace.installs.choosing import identity_of
from boxd.marketplace.installs.previews import EntryPreview, UnusedIndex
from boxd.marketplace.server_json.index_addresses import index_location
from boxd.model.config import RegistryConfig
from boxd.policy.plan import Plan
from boxd.provision.package_lookup import PackageLookup
from boxd.provision.releases import PublishedPackage
from boxd.registry.secrets import Secrets
from boxd.registry.servers import Servers

# None of these has a say in which packages are installed, and the mounts may not have been granted yet.
_NOT_FOR_A_LOOKUP = dict.fromkeys(("mounts", "packages", "browser", "build", "setup"))


@dataclass(frozen=True, kw_only=True)
class PackageChecks:
    """Checks a package's index and hash, and pins an image. Each method takes a preview that has its `spec`."""

    servers: Servers
    secrets: Secrets
    lookup: PackageLookup
    images: Images

    async def check_index(self, preview: EntryPreview, registry_url: str) -> None:
        """Have the user accept a package that would not come from the entry's index, since it may be a stranger's.

        An entry never chooses the index. A machine's own index stands in for the public one, as a mirror does.
        """
        option = preview.option
        # The official registry admits only packages of the public indexes.
        is_official = preview.found.source == "registry" and registry_url == RegistryConfig().url
        if option.index_url is None or is_official:
            return

        plan = await self._plan_with_secrets(preview)
        for find_index in (self.lookup.first_index, self.lookup.public_index):
            if _is_the_entrys(await find_index(plan, _package_of(option)), option):
                return

        # In an upgrade, one `accept` then agrees to both.
        if preview.must_accept:
            preview.notes.append("This is also another package than the installed one.")
        preview.unused_index = UnusedIndex(option.index_url, _how_to_set_up(option))
        preview.must_accept = identity_of(option)

    async def check_file(self, preview: EntryPreview) -> None:
        """Download an npm or a PyPI package's file, if the entry says something of it that only this can show.

        Raises if it has another hash, or if the entry's index lacks it, so that uv would go on to the next index.
        """
        option = preview.option
        if option.kind not in ("npm", "pypi") or not (option.sha256 or option.index_url):
            return
        plan = await self._plan_with_secrets(preview)
        extra = await self.lookup.first_extra_index(plan) if option.kind == "pypi" else None
        is_from_an_extra = _is_the_entrys(extra, option)
        if not (option.sha256 or is_from_an_extra):
            return

        assert option.version
        release = f"{option.identifier} {option.version}"
        secrets = self._secret_values(preview).values()
        try:
            actual = await self.lookup.file_hash(
                plan, _package_of(option), option.version, secrets, only_first_extra=is_from_an_extra
            )
        except BoxdError as error:
            index = option.index_url if is_from_an_extra else "the index"
            message = f"Could not get {release} from {index} to check it, so nothing was changed. {error.message}"
            raise error.worded(message, error.advice, fixes=error.fixes, phase=error.phase, log=error.log) from None
        if option.sha256 not in (None, actual):
            raise InstallFailedError(
                f"The file of {release} has the SHA-256 {actual}, and the entry says {option.sha256}.",
                "None of it was run, and nothing was changed. Your index has another file than the publisher's, or "
                "the entry is wrong. Tell its publisher.",
            )

    async def pin_image(self, preview: EntryPreview) -> None:
        """Add the digest that the image's tag has now to the preview's spec, since a tag can be moved."""
        spec = preview.spec
        assert spec and spec.origin
        name = preview.option.identifier
        if preview.option.kind != "oci":
            return

        # No registry is asked about an image that the policy refuses.
        await self.servers.plan(preview.name, spec, advise=False)
        # A digest of the entry's own is kept, and the question only shows that the registry has it.
        digest = await self.images.digest_in_registry(name)
        pinned = name if "@" in name else f"{name}@{digest}"
        box = spec.box.model_copy(update={"image": pinned})
        # Otherwise an upgrade would take the digest for an edit of the user's.
        origin = spec.origin.model_copy(update={"layout": spec.origin.layout | {"box.image": pinned}})
        preview.spec = spec.model_copy(update={"box": box, "origin": origin})

    async def plan_for_a_lookup(self, preview: EntryPreview, secrets: dict[str, str] | None = None) -> Plan:
        """Plan a local server without what only its start needs."""
        assert preview.spec
        spec = preview.spec.model_copy(update={"box": preview.spec.box.model_copy(update=_NOT_FOR_A_LOOKUP)})
        plan = await self.servers.plan("lookup", spec, secrets, advise=False)
        assert isinstance(plan, Plan)
        return plan

    async def _plan_with_secrets(self, preview: EntryPreview) -> Plan:
        """The server's own `env` may name an index, with its login in a secret."""
        return await self.plan_for_a_lookup(preview, self._secret_values(preview))

    def _secret_values(self, preview: EntryPreview) -> dict[str, str]:
        assert preview.spec
        stored = preview.spec.secret_names() - preview.new_secrets.keys()
        return {name: self.secrets.value_of(name) for name in stored} | preview.new_secrets


def _is_the_entrys(index: str | None, option: InstallOption) -> bool:
    return bool(index and option.index_url and index_location(index) == index_location(option.index_url))


def _package_of(option: InstallOption) -> PublishedPackage:
    return PublishedPackage("node" if option.kind == "npm" else "python", option.identifier)


def _how_to_set_up(option: InstallOption) -> str:
    if option.kind == "pypi":
        simple = f"{option.index_url}".removesuffix("/").removesuffix("/simple") + "/simple"
        setting = f"make {simple} the first of UV_INDEX, in `env` under [install] in boxd.toml"
    else:
        scope, slash, _ = option.identifier.partition("/")
        key = f"{scope}:registry" if slash else "registry"
        setting = f"put {key}={option.index_url} into the .npmrc of the daemon's user"
    return f"If you trust that index, {setting}."
