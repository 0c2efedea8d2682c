"""Writes the reply of `GET /v1/tools`: the catalog's tools in a provider's format, and what is known about them."""

from collections.abc import AsyncIterator, Collection, Iterator, Mapping

from boxd.catalog.entry_texts import EntryForm, EntryTexts
from boxd.catalog.formats import FORMATS
from boxd.catalog.offers import CatalogEntry, Offer
from boxd.catalog.pacing import Pace, json_array, json_elements
from boxd.diagnostics import Notice, NoticeCode
from boxd.protocol.messages import Message, dump, get_object


async def render(
    texts: EntryTexts,
    offers: Mapping[str, Offer],
    asked_for: Collection[str],
    format_name: str,
    more_notices: Collection[Notice] = (),
) -> AsyncIterator[bytes]:
    """Yield the reply in pieces. `asked_for` has the servers that the request named."""
    pace = Pace()
    tool_format = FORMATS[format_name]
    tool_form = EntryForm(format_name, lambda entry: dump(tool_format.tool_definition(entry)).encode())

    async def texts_by_server(form: EntryForm) -> AsyncIterator[list[bytes]]:
        for offer in offers.values():
            await pace.step()
            yield await texts.get(offer, offer.entries, form, pace)

    has_tools = any(offer.entries for offer in offers.values())
    opening, closing = tool_format.list_brackets if has_tools else ("[", "]")
    yield f'{{"tools":{opening}'.encode()
    async for piece in json_elements(texts_by_server(tool_form)):
        yield piece

    yield f'{closing},"origins":{{'.encode()
    async for piece in json_elements(texts_by_server(EntryForm("origins", _write_origin))):
        yield piece
    yield b"}"

    notices = [*_notices(offers, asked_for, tool_format.max_tools), *more_notices]
    arrays: dict[str, Iterator[object]] = {
        "servers": map(_describe_server, offers.values()),
        "warnings": (notice.text for notice in notices),
        "notices": (notice.as_json() for notice in notices),
    }
    for key, values in arrays.items():
        yield f',"{key}":'.encode()
        async for piece in json_array(values, pace):
            yield piece
    yield b"}"


def _write_origin(entry: CatalogEntry) -> bytes:
    """What a name stands for, as a member of a JSON object."""
    origin = {
        "server": entry.server,
        "tool": entry.definition["name"],
        "trusted": entry.trusted,
        "annotations": get_object(entry.definition, "annotations"),
    }
    return f"{dump(entry.name)}:{dump(origin)}".encode()


def _describe_server(offer: Offer) -> Message:
    return {
        "name": offer.server,
        "trusted": offer.trusted,
        "tools": len(offer.entries),
        "held": offer.held,
        "error": offer.error.as_json() if offer.error else None,
    }


def _notices(offers: Mapping[str, Offer], asked_for: Collection[str], max_tools: int | None) -> Iterator[Notice]:
    """Yield the reasons why a tool may be missing or unusable, with those of one kind together."""
    for name, offer in offers.items():
        if offer.error:
            message = f"{name}: {offer.error.message} {offer.error.advice}".strip()
            yield Notice(NoticeCode.SERVER_FAILED, message, offer.error.fixes)

    for name, offer in offers.items():
        if offer.held:
            message = f"{len(offer.held)} of its tools are new or changed, and wait for `boxd trust {name}`."
            yield Notice(NoticeCode.TOOLS_HELD, f"{name}: {message}")

    for name, offer in offers.items():
        if offer.need_tasks:
            message = f"{len(offer.need_tasks)} of its tools can only be run as tasks, which the catalog does not do."
            yield Notice(NoticeCode.NEEDS_TASKS, f"{name}: {message}")

    for name in sorted(set(asked_for) - offers.keys()):
        yield Notice(NoticeCode.SERVER_NOT_OFFERED, f"{name}: it is not among these enabled servers.")

    count = sum(len(offer.entries) for offer in offers.values())
    if max_tools and count > max_tools:
        message = f"These are {count} tools, and that provider takes {max_tools}. Use an agent, or `servers`."
        yield Notice(NoticeCode.TOO_MANY_TOOLS, message)
