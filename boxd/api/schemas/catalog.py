"""The shapes of the catalog's lists, of the results of calls, and of MCP's own messages.

What a server has written is passed on as it is, so those objects are not described any further.
"""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import with_config
from typing_extensions import TypedDict

from boxd.api.schemas import about
from boxd.api.schemas.diagnostics import ErrorJson, NoticeJson

# An object whose keys are defined by MCP or by a model's provider.
ForeignJson = dict[str, Any]


class ToolOriginJson(TypedDict):
    """Where a tool of the catalog comes from."""

    server: Annotated[str, about("The server that has it.")]
    tool: Annotated[str, about("The server's own name for it.")]
    trusted: Annotated[bool, about("Whether the server is trusted.")]
    annotations: Annotated[ForeignJson, about("The hints that the server gives it, such as `destructiveHint`.")]


class CatalogServerJson(TypedDict):
    """One server's part in the catalog."""

    name: Annotated[str, about("The server's name.")]
    trusted: Annotated[bool, about("Whether its tools may change without an operator's approval.")]
    tools: Annotated[int, about("How many of the listed tools are its own.")]
    held: Annotated[list[str], about("The names of its tools that are held back.")]
    error: Annotated[ErrorJson | None, about("Why its tools could not be listed, if they could not.")]


class ToolsReply(TypedDict):
    """The tools of the caller's servers."""

    tools: Annotated[list[ForeignJson], about("The tools in the chosen format, ready to be sent to the provider.")]
    origins: Annotated[dict[str, ToolOriginJson], about("Where each tool comes from, by its name in the catalog.")]
    servers: Annotated[list[CatalogServerJson], about("The servers that were asked.")]
    warnings: Annotated[list[str], about("What is missing from the list or wrong with it.")]
    notices: Annotated[list[NoticeJson], about("The same warnings as data.")]


@with_config(extra="allow")
class McpResultReply(TypedDict):
    """A tool's result in the format `mcp`. It also has whatever other keys the server gave it."""

    content: Annotated[list[Any], about("The blocks of content, as the server wrote them.")]
    isError: Annotated[bool, about("Whether the tool failed.")]


class ChatResultReply(TypedDict):
    """A tool's result in the format `openai`, which is a message for Chat Completions."""

    role: Annotated[Literal["tool"], about("Always `tool`.")]
    tool_call_id: Annotated[str, about("The id of the call.")]
    content: Annotated[str, about("The result as text.")]


class ResponsesResultReply(TypedDict):
    """A tool's result in the format `openai-responses`, which is an item of input."""

    type: Annotated[Literal["function_call_output"], about("Always `function_call_output`.")]
    call_id: Annotated[str, about("The id of the call.")]
    output: Annotated[str | list[ForeignJson], about("The result as text, or as a list if it has files.")]


class AnthropicResultReply(TypedDict):
    """A tool's result in the format `anthropic`, which is a block of content."""

    type: Annotated[Literal["tool_result"], about("Always `tool_result`.")]
    tool_use_id: Annotated[str, about("The id of the call.")]
    content: Annotated[list[ForeignJson], about("The result's text, images and documents.")]
    is_error: Annotated[bool, about("Whether the tool failed.")]


class GeminiResponseJson(TypedDict):
    """What a function gave, as Gemini takes it."""

    id: NotRequired[Annotated[str, about("The id of the call, if it had one.")]]
    name: Annotated[str, about("The tool's name in the catalog.")]
    response: Annotated[ForeignJson, about("The result under `output`, or under `error` if the tool failed.")]
    parts: NotRequired[Annotated[list[ForeignJson], about("The result's files, if it has any.")]]


class GeminiResultReply(TypedDict):
    """A tool's result in the formats `gemini` and `gemini-parameters`, which is a part of a message."""

    functionResponse: Annotated[GeminiResponseJson, about("The result.")]


ToolResultReply = McpResultReply | ChatResultReply | ResponsesResultReply | AnthropicResultReply | GeminiResultReply


class DiscoveryJson(TypedDict):
    """What a server offers, under its own names."""

    tools: Annotated[list[ForeignJson], about("Its enabled tools. Only an admin sees those that are held back.")]
    resources: Annotated[list[ForeignJson], about("Its resources.")]
    resourceTemplates: Annotated[list[ForeignJson], about("Its resource templates.")]
    prompts: Annotated[list[ForeignJson], about("Its prompts.")]
    held: Annotated[list[str], about("The names of the tools that are held back.")]
    disabled: Annotated[list[ForeignJson], about("The tools that its spec disables. Only an admin sees any.")]


class ToolChangeJson(TypedDict):
    """A tool that is new or has changed."""

    tool: Annotated[str, about("The server's own name for it.")]
    pinned: Annotated[ForeignJson | None, about("The definition that was accepted before, or null if it is new.")]
    offered: Annotated[ForeignJson, about("The definition that the server offers now.")]
    agent: Annotated[str | None, about("The agent for whose own keys or HOME it is offered, if any.")]


class ToolChangesReply(TypedDict):
    """The tools that are held back, or that have just been accepted."""

    changes: Annotated[list[ToolChangeJson], about("One entry for each definition.")]
    digest: Annotated[str, about("Send this with an approval, to accept exactly these definitions.")]


class CallJson(TypedDict):
    """One call of a tool."""

    time: Annotated[float, about("When the daemon received it, in seconds since 1970.")]
    server: Annotated[str | None, about("The tool's server, or null if no server has that tool.")]
    tool: Annotated[str, about("The tool's name.")]
    agent: Annotated[str | None, about("The agent that called, if any.")]
    token: NotRequired[Annotated[str, about("The name of the caller's token, if it called for no agent.")]]
    duration_ms: Annotated[float, about("How long it took, including any wait for the server to start.")]
    outcome: Annotated[str, about("`ok`, `error`, `cancelled`, `input_required`, or the code of an error of boxd's.")]
    arguments: NotRequired[Annotated[Any, about("Its arguments, if `history.contents` is on.")]]
    result: NotRequired[Annotated[Any, about("Its result, if `history.contents` is on.")]]


class CallsReply(TypedDict):
    """The end of the call history."""

    calls: Annotated[list[CallJson], about("The calls, in the order in which they ended.")]


class JsonRpcReply(TypedDict):
    """The JSON-RPC reply to an MCP request. It has either a `result` or an `error`."""

    jsonrpc: Annotated[Literal["2.0"], about("The version of JSON-RPC.")]
    id: Annotated[str | int | None, about("The id of the request.")]
    result: NotRequired[Annotated[ForeignJson, about("The result, as MCP defines it for the request's method.")]]
    error: NotRequired[Annotated[ForeignJson, about("The error. If it is boxd's, its `data` is boxd's error object.")]]
