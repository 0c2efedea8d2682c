"""Writes the reply of `GET /v1/tools`: the catalog's tools in a provider's format, and what is known about them.

A platform may ask for thousands of tools before every turn of a model. So each server's part is written as JSON once,
and kept in its `Offer`, and a reply is joined together from those texts.
"""

from collections.abc import Collection, Iterator, Mapping

from boxd.catalog.catalog import Offer
from boxd.catalog.formats import FORMATS
from boxd.diagnostics import Notice, NoticeCode
from boxd.protocol.messages import Message, dump

# The key in `Offer.rendered` of the origins, which are the same in every format.
_ORIGINS = "origins"


def render(
    offers: Mapping[str, Offer], trusted: Mapping[str, bool], asked_for: Collection[str], format_name: str
) -> str:
    """Write the reply. `trusted` says which servers are, and `asked_for` has those that the request named."""
    tool_format = FORMATS[format_name]
    with_tools = [offer for offer in offers.values() if offer.entries]
    tools = ",".join(_tools_json(offer, format_name) for offer in with_tools)
    origins = ",".join(_origins_json(offer) for offer in with_tools)

    servers = [_describe_server(name, offer, trusted=trusted[name]) for name, offer in offers.items()]
    notices = list(_notices(offers, asked_for, tool_format.max_tools))
    members = [
        f'"tools":{tool_format.tool_list_json(tools)}',
        f'"origins":{{{origins}}}',
        f'"servers":{dump(servers)}',
        f'"warnings":{dump([notice.text for notice in notices])}',
        f'"notices":{dump([notice.as_json() for notice in notices])}',
    ]
    return f"{{{','.join(members)}}}"


def _tools_json(offer: Offer, format_name: str) -> str:
    """An offer's tools as the elements of a JSON array, without its brackets."""
    if format_name not in offer.rendered:
        tool_format = FORMATS[format_name]
        offer.rendered[format_name] = ",".join(
            dump(tool_format.tool_definition(entry)) for entry in offer.entries.values()
        )
    return offer.rendered[format_name]


def _origins_json(offer: Offer) -> str:
    """What each of an offer's names stands for, as the members of a JSON object, without its braces."""
    if _ORIGINS not in offer.rendered:
        origins = {}
        for name, entry in offer.entries.items():
            origins[name] = {"server": entry.server, "tool": entry.definition["name"], "trusted": entry.trusted}
        offer.rendered[_ORIGINS] = dump(origins).removeprefix("{").removesuffix("}")
    return offer.rendered[_ORIGINS]


def _describe_server(name: str, offer: Offer, *, trusted: bool) -> Message:
    return {
        "name": name,
        "trusted": trusted,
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
