"""The catalog's tools as the JSON that a platform gets. Each server's part is written once, and kept."""

from collections.abc import Collection, Iterator, Mapping

from boxd.catalog.catalog import Offer
from boxd.catalog.formats import FORMATS
from boxd.diagnostics import Notice, NoticeCode
from boxd.protocol.messages import dump

_ORIGINS = "origins"


def render(
    offers: Mapping[str, Offer], trusted: Mapping[str, bool], asked_for: Collection[str], format_name: str
) -> str:
    shape = FORMATS[format_name]
    for offer in offers.values():
        if format_name not in offer.rendered:
            offer.rendered[format_name] = ",".join(dump(shape.tool(entry)) for entry in offer.entries.values())
        if _ORIGINS not in offer.rendered:
            origins = {
                name: {"server": entry.server, "tool": entry.definition["name"], "trusted": entry.trusted}
                for name, entry in offer.entries.items()
            }
            offer.rendered[_ORIGINS] = dump(origins)[1:-1]

    def joined(key: str) -> str:
        return ",".join(offer.rendered[key] for offer in offers.values() if offer.entries)

    servers = [
        {"name": name, "trusted": trusted[name], "tools": len(offer.entries), "held": offer.held}
        | {"error": offer.error and offer.error.as_json()}
        for name, offer in offers.items()
    ]
    notices = list(_notices(offers, asked_for, shape.most_tools))
    warnings = [notice.text for notice in notices]
    return (
        f'{{"tools":{shape.tools(joined(format_name))},"origins":{{{joined(_ORIGINS)}}},'
        f'"servers":{dump(servers)},"warnings":{dump(warnings)},'
        f'"notices":{dump([notice.as_json() for notice in notices])}}}'
    )


def _notices(offers: Mapping[str, Offer], asked_for: Collection[str], most_tools: int | None) -> Iterator[Notice]:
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
    for name in sorted({*asked_for} - offers.keys()):
        yield Notice(NoticeCode.SERVER_NOT_OFFERED, f"{name}: it is not among these enabled servers.")
    count = sum(len(offer.entries) for offer in offers.values())
    if most_tools and count > most_tools:
        message = f"These are {count} tools, and that provider takes {most_tools}. Use an agent, or `servers`."
        yield Notice(NoticeCode.TOO_MANY_TOOLS, message)
