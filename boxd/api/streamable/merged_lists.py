"""Writes the merged server's lists, from the texts that the catalog keeps of each entry."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

from mcp_types.methods import serialize_server_result

from boxd.catalog import apps
from boxd.catalog.entry_texts import EntryForm, EntryTexts, work_on_entry
from boxd.catalog.formats import FORMATS
from boxd.catalog.kinds import TOOLS, ListKind
from boxd.catalog.offers import CatalogEntry, Offer
from boxd.catalog.pacing import Pace, json_elements
from boxd.catalog.resources import Addresses
from boxd.protocol import versions
from boxd.protocol.messages import Message, dump, get_object

UNCACHED = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}


@dataclass(frozen=True, kw_only=True)
class MergedList:
    """One list for one client."""

    texts: EntryTexts
    kind: ListKind
    offers: Mapping[str, Offer]
    # Two servers may have the same URI, so each is replaced by an address. None if the list has no URIs.
    addresses: Addresses | None
    protocol_version: str
    hosts_apps: bool

    async def pieces(self) -> AsyncIterator[bytes]:
        """Yield the list as the member of a result, with its key."""
        yield f'"{self.kind.key}":['.encode()
        async for piece in json_elements(self._texts_by_server()):
            yield piece
        yield b"]"

    async def _texts_by_server(self) -> AsyncIterator[list[bytes]]:
        pace = Pace()
        form = EntryForm(f"merged {self.protocol_version}", self._write)
        for offer in self.offers.values():
            await pace.step()
            names = offer.entries | offer.for_apps if self.hosts_apps else offer.entries
            texts = await self.texts.get(offer, names, form, pace)
            if self.addresses and (offer.pages or self.kind is not TOOLS):
                for index, name in enumerate(names):
                    await pace.step()
                    texts[index] = await self._readdressed(offer, name, self.addresses) or texts[index]
            yield texts

    async def _readdressed(self, offer: Offer, name: str, addresses: Addresses) -> bytes | None:
        """Write an entry anew if it has a URI whose address is different. That depends on the caller's servers."""
        uri = offer.pages.get(name) if self.kind is TOOLS else name
        if uri is None:
            return None
        address = addresses.address(offer.server, uri)
        if address == uri:
            return None
        return await work_on_entry(offer, name, lambda entry: self._write(entry, address))

    def _write(self, entry: CatalogEntry, address: str | None = None) -> bytes:
        """Give no bytes for an entry that is not valid MCP. A client's SDK would reject the whole list for it."""
        page = UNCACHED | {self.kind.key: [self._definition(entry, address)]}
        if self.protocol_version != versions.MODERN:
            page = versions.for_legacy(page)
        try:
            (item,) = serialize_server_result(self.kind.method, self.protocol_version, page)[self.kind.key]
        except ValueError:
            return b""
        return dump(item).encode()

    def _definition(self, entry: CatalogEntry, address: str | None) -> Message:
        """An entry under the catalog's name, and with its server in `_meta`."""
        if self.kind is TOOLS:
            tool = FORMATS["mcp"].tool_definition(entry)
            return apps.with_page(tool, address) if address else tool
        meta = get_object(entry.definition, "_meta") | {"boxd/server": entry.server}
        return entry.definition | {self.kind.identity: address or entry.name, "_meta": meta}
