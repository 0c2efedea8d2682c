"""What every format has, and MCP's own."""

import json
from dataclasses import dataclass
from typing import ClassVar

from boxd.catalog.catalog import CatalogEntry
from boxd.catalog.formats.content import TOO_DEEP
from boxd.catalog.formats.schemas import Keys, portable, substitutes
from boxd.errors import InvalidArgumentsError, InvalidRequestError
from boxd.protocol.messages import Message, get_object


@dataclass(frozen=True)
class ToolCall:
    name: str
    # An object, or one as JSON, if the model wrote it well.
    arguments: object
    id: str | None = None


class Format:
    example: ClassVar[str]
    # How many tools the provider takes in one request.
    most_tools: ClassVar[int | None] = None
    # Its rule for the names of arguments.
    keys: ClassVar[Keys | None] = None

    def tool(self, entry: CatalogEntry) -> Message:
        raise NotImplementedError

    def tools(self, joined: str) -> str:
        """The JSON of the whole list, from that of its tools with commas between."""
        return f"[{joined}]"

    def call(self, body: Message) -> ToolCall:
        raise NotImplementedError

    def result(self, call: ToolCall, result: Message) -> Message:
        """It blocks while it examines the result's files, so call it in a thread if there are any."""
        raise NotImplementedError

    def arguments(self, call: ToolCall, entry: CatalogEntry) -> Message:
        """Under the names that the server knows."""
        given = {} if call.arguments in (None, "") else call.arguments
        try:
            given = json.loads(given) if isinstance(given, str) else given
            json.dumps(given, allow_nan=False)
        except (ValueError, RecursionError) as error:
            raise InvalidArgumentsError(f"The arguments are not valid JSON: {error}.") from None
        if not isinstance(given, dict):
            raise InvalidArgumentsError("The arguments are not a JSON object.")
        names = substitutes(portable(entry.definition.get("inputSchema")), self.keys) if self.keys else {}
        originals = {new: old for old, new in names.items()}
        return {originals.get(key, str(key)): value for key, value in given.items()}

    def _schema(self, entry: CatalogEntry) -> Message:
        return portable(entry.definition.get("inputSchema"), self.keys)

    def _about(self, entry: CatalogEntry) -> Message:
        texts = (entry.definition.get(key) for key in ("description", "title", "name"))
        return {
            "name": entry.name,
            "description": next((t for t in texts if isinstance(t, str) and t.strip()), "A tool."),
        }

    def _checked(self, name: object, arguments: object, number: object, *, needs_id: bool = True) -> ToolCall:
        if not isinstance(name, str) or not (isinstance(number, str) or (number is None and not needs_id)):
            raise InvalidRequestError("That is not a tool call in this format.", f"Send one like {self.example}.")
        return ToolCall(name, arguments, number)


class Mcp(Format):
    example = '{"name": "mcp__time__now", "arguments": {}}, or name its format with ?format='

    def tool(self, entry: CatalogEntry) -> Message:
        origin = {"boxd/server": entry.server, "boxd/tool": entry.definition["name"], "boxd/trusted": entry.trusted}
        schema = get_object(entry.definition, "inputSchema") | {"type": "object"}
        return {key: value for key, value in entry.definition.items() if key != "execution"} | {
            "name": entry.name,
            "inputSchema": schema,
            "_meta": get_object(entry.definition, "_meta") | origin,
        }

    def call(self, body: Message) -> ToolCall:
        # A provider's call has a name too, and would run with no arguments.
        is_plain = body.keys() <= {"name", "arguments", "_meta"}
        return self._checked(body.get("name") if is_plain else None, body.get("arguments"), None, needs_id=False)

    def result(self, call: ToolCall, result: Message) -> Message:
        try:
            return _with_finite_numbers(result)
        except RecursionError:
            return {"content": [{"type": "text", "text": TOO_DEEP}], "isError": True}


def _with_finite_numbers(result: Message) -> Message:
    """JSON has no NaN or Infinity, though some servers write them. They become null."""
    try:
        json.dumps(result, allow_nan=False)
    except ValueError:
        return dict(json.loads(json.dumps(result), parse_constant=lambda name: None))
    return result
