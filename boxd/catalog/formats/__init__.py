"""Converts tools, calls and results between MCP and the APIs of the model providers.

Each provider has a subclass of `Format`. They share two conversions: `schemas.py` rewrites the schema of a tool's
arguments, and `content.py` turns a tool's result into the text and media that a provider accepts.
"""

from boxd.catalog.formats.anthropic import AnthropicFormat
from boxd.catalog.formats.base import Format
from boxd.catalog.formats.gemini import GeminiFormat, GeminiParametersFormat
from boxd.catalog.formats.mcp import McpFormat
from boxd.catalog.formats.openai import ChatCompletionsFormat, ResponsesFormat

# The keys are the values of the `format` parameter in the API.
FORMATS: dict[str, Format] = {
    "mcp": McpFormat(),
    "openai": ChatCompletionsFormat(),
    "openai-responses": ResponsesFormat(),
    "anthropic": AnthropicFormat(),
    "gemini": GeminiFormat(),
    "gemini-parameters": GeminiParametersFormat(),
}
