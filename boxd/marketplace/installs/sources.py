"""Finds the entry that a request names, whether in the registry, in a server.json or in a bundle."""

import hashlib
from dataclasses import dataclass, replace

from boxd.diagnostics import Notice, NoticeCode
from boxd.errors import ConflictError, DisabledError, InvalidRequestError, NotFoundError
from boxd.marketplace.bundles.storage import Bundles
from boxd.marketplace.entries.records import InstallOption, ServerEntry
from boxd.marketplace.installs.requests import EntrySource
from boxd.marketplace.mcp_registry.client import LATEST, FoundRecord, RegistryClient
from boxd.marketplace.mcp_registry.records import is_entry_name
from boxd.marketplace.server_json.reading import read_server_json
from boxd.model.origin import OriginSource
from boxd.tasks import in_thread

_MAX_CANDIDATES = 10


@dataclass(frozen=True)
class FoundEntry:
    """An entry that may be installed, and what is known of it beside its own text."""

    entry: ServerEntry
    source: OriginSource
    is_deprecated: bool = False
    notices: tuple[Notice, ...] = ()

    def digest(self, option: InstallOption) -> str:
        """Compute the digest with which a user agrees to exactly the option that was shown."""
        text = ascii((self.entry.name, self.entry.version, option))
        return hashlib.sha256(text.encode()).hexdigest()

    def check_digest(self, option: InstallOption, shown: str | None) -> None:
        if shown is not None and shown != self.digest(option):
            raise ConflictError("The entry has changed since it was shown.", "Nothing was changed. Look at it again.")


class EntrySources:
    """Reads entries from wherever they are published."""

    def __init__(self, registry: RegistryClient, bundles: Bundles) -> None:
        self._registry = registry
        self._bundles = bundles

    @property
    def registry_url(self) -> str:
        return self._registry.url

    async def find(self, source: EntrySource, version: str | None, *, refresh: bool = False) -> FoundEntry:
        """Return the entry, in that version if one is given. Raises if the registry has deleted it."""
        version = None if version == LATEST else version
        if source.registry is not None:
            return await self._from_registry(source.registry, version, refresh=refresh)

        if source.server_json is not None:
            content = source.server_json.encode(errors="surrogatepass")
            found = FoundEntry(await in_thread(read_server_json, content), "file")
        else:
            found = FoundEntry(await self._bundles.entry(source.bundle or ""), "bundle")
        if version not in (None, found.entry.version):
            raise InvalidRequestError(
                f"The file has version {found.entry.version!r}, and not {version!r}.", "Name its own version, or none."
            )
        return found

    async def fetch(self, option: InstallOption) -> InstallOption:
        """Return an option from which a spec can be made. For the address of a bundle, that takes its download."""
        if option.kind != "mcpb":
            return option
        bundle = await self._bundles.entry(await self._bundles.download(option.identifier, option.sha256))
        return replace(bundle.options[0], wishes=option.wishes + bundle.options[0].wishes)

    async def _from_registry(self, name: str, version: str | None, *, refresh: bool) -> FoundEntry:
        found = await self._get_exactly(name, version, refresh=refresh)
        record = found.record
        reason = f" The registry says: {record.status_message!r}" if record.status_message else ""
        if record.status == "deleted":
            raise DisabledError(
                f"{record.name} {record.version} was deleted from the registry, so boxd does not install it.{reason}",
                f"`boxd info {record.name} --versions` lists its versions.",
            )

        notices = []
        is_deprecated = record.status == "deprecated"
        if is_deprecated:
            notices.append(Notice(NoticeCode.DEPRECATED, f"{record.name} {record.version} is deprecated.{reason}"))
        if found.stale:
            message = f"{found.stale.reason} This is what it said {found.stale.age_sec // 60} min ago."
            notices.append(Notice(NoticeCode.REGISTRY_STALE, message))
        entry = await in_thread(read_server_json, record.document)
        return FoundEntry(entry, "registry", is_deprecated, tuple(notices))

    async def _get_exactly(self, name: str, version: str | None, *, refresh: bool) -> FoundRecord:
        """Anyone can publish a server whose name is much like another's, so a short name is never completed."""
        if "/" in name or not is_entry_name(name):
            return await self._registry.get(name, version, refresh=refresh)

        # Some companies' registries have names without a publisher.
        candidates = [record.name for record in (await self._registry.search(name)).records]
        if name in candidates:
            return await self._registry.get(name, version, refresh=refresh)
        if not candidates:
            raise NotFoundError(f"{self._registry.url} has no server like {name}.", "Try `boxd search WORDS`.")
        lines = "".join(f"\n  {candidate}" for candidate in candidates[:_MAX_CANDIDATES])
        raise NotFoundError(
            f"{name} is not the full name of a server. These are like it:{lines}",
            f"Give the full name. `boxd search {name}` says more about them.",
        )
