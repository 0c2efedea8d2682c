"""Short ways to ask a rig's catalog."""

from boxd.catalog.catalog import Selection
from boxd.catalog.kinds import TOOLS
from boxd.registry.agents import Caller


def everything_of(agent=None):
    return Selection(Caller(agent=agent))


async def offers(rig, agent=None, *, kind=TOOLS, wait=None):
    return await rig.services.catalog.offers(everything_of(agent), kind, wait)


async def tool_names(rig, agent=None):
    return [name for offer in (await offers(rig, agent)).values() for name in offer.entries]


async def error_codes(rig, *, wait=None):
    found = await offers(rig, wait=wait)
    return {server: offer.error and offer.error.code for server, offer in found.items()}


async def call(rig, name, agent=None, **arguments):
    answer = await rig.services.calls.call_tool(everything_of(agent), name, lambda _: {"arguments": arguments})
    return answer.reply["result"]
