"""The four lists that an MCP server can have."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class ListKind:
    """One of a server's lists, and the words that MCP uses for it. There are only the instances below."""

    # The key of the items in a result.
    key: str
    # The method that asks for a page of it.
    method: str
    # The capability that a server declares if it has the list, and that its change notification is named after.
    capability: str
    # The key that tells its items apart.
    identity: str


TOOLS = ListKind(key="tools", method="tools/list", capability="tools", identity="name")
PROMPTS = ListKind(key="prompts", method="prompts/list", capability="prompts", identity="name")
RESOURCES = ListKind(key="resources", method="resources/list", capability="resources", identity="uri")
TEMPLATES = ListKind(
    key="resourceTemplates", method="resources/templates/list", capability="resources", identity="uriTemplate"
)

KINDS = (TOOLS, RESOURCES, TEMPLATES, PROMPTS)
# A server's instructions are fetched and kept like a list. It has one item, or none, and comes with the handshake.
INSTRUCTIONS = ListKind(key="instructions", method="initialize", capability="instructions", identity="text")
KEPT_KINDS = (*KINDS, INSTRUCTIONS)

CAPABILITIES = (TOOLS.capability, RESOURCES.capability, PROMPTS.capability)
