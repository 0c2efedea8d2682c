"""The base class of all formats, and the tool call that a format reads from a request."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from boxd.catalog.formats.schemas import ArgumentNameRule, portable_schema, substitute_names
from boxd.catalog.offers import CatalogEntry
from boxd.errors import InvalidArgumentsError, InvalidRequestError
from boxd.protocol.messages import Message


@dataclass(frozen=True)
class ToolCall:
    """A model's request to run a tool, in the same form whichever provider it came from."""

    name: str
    # This should be an object or the JSON text of one. A model wrote it, so it can be anything.
    arguments: object
    # The provider uses this id to match the result with the call.
    id: str | None = None


class Format(ABC):
    """The way in which one provider's API writes tools, calls and results."""

    # A valid call, which is shown to a client that has sent an invalid one.
    example_call: ClassVar[str]
    # How many tools the provider accepts in one request, if it has a limit.
    max_tools: ClassVar[int | None] = None
    # What stands before and after the JSON texts of the tools, in a list that has any.
    list_brackets: ClassVar[tuple[str, str]] = ("[", "]")
    # The provider's rule for the names of arguments, if it has one.
    argument_name_rule: ClassVar[ArgumentNameRule | None] = None

    @abstractmethod
    def tool_definition(self, entry: CatalogEntry) -> Message:
        """Return the definition of a tool as the provider expects it."""

    @abstractmethod
    def parse_call(self, body: Message) -> ToolCall:
        """Read a tool call from the body of a request, or raise InvalidRequestError if it is not in this format."""

    @abstractmethod
    def convert_result(self, call: ToolCall, result: Message) -> Message:
        """Convert an MCP result into the provider's answer to `call`.

        This blocks while it examines the result's files, so call it in a thread if there are any.
        """

    def arguments(self, call: ToolCall, entry: CatalogEntry) -> Message:
        """Return the arguments of a call under the names that the server knows.

        Raises InvalidArgumentsError if they are not a JSON object.
        """
        arguments = _parse_arguments(call.arguments)

        original_names = {}
        if self.argument_name_rule:
            schema = portable_schema(entry.definition.get("inputSchema"))
            substitutes = substitute_names(schema, self.argument_name_rule)
            original_names = {substitute: original for original, substitute in substitutes.items()}

        return {original_names.get(name, name): value for name, value in arguments.items()}

    def _input_schema(self, entry: CatalogEntry) -> Message:
        """Return the schema of a tool's arguments, rewritten so that the provider accepts it."""
        return portable_schema(entry.definition.get("inputSchema"), self.argument_name_rule)

    def _name_and_description(self, entry: CatalogEntry) -> Message:
        """Return the two fields that a tool has at every provider. The description is never blank."""
        for key in ("description", "title", "name"):
            text = entry.definition.get(key)
            if isinstance(text, str) and text.strip():
                return {"name": entry.name, "description": text}
        return {"name": entry.name, "description": "A tool."}

    def _build_call(self, name: object, arguments: object, call_id: object, *, needs_id: bool = True) -> ToolCall:
        """Make a ToolCall from the fields of a request, after checking their types."""
        if not isinstance(name, str):
            raise self._invalid_call_error()
        if call_id is None and not needs_id:
            return ToolCall(name, arguments)
        if not isinstance(call_id, str):
            raise self._invalid_call_error()
        return ToolCall(name, arguments, call_id)

    def _invalid_call_error(self) -> InvalidRequestError:
        return InvalidRequestError("That is not a tool call in this format.", f"Send one like {self.example_call}.")


def _parse_arguments(arguments: object) -> Message:
    if arguments in (None, ""):
        return {}

    try:
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        # Python reads NaN and Infinity, which are not JSON. Writing the value out again finds them.
        json.dumps(arguments, allow_nan=False, default=repr)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentsError(f"The arguments are not valid JSON: {error}.") from None

    if not isinstance(arguments, dict):
        raise InvalidArgumentsError("The arguments are not a JSON object.")
    return arguments
