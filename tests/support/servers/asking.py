"""A server on mcp 1.x whose tool asks the client for roots, a sample and an answer."""

from mcp.server.fastmcp import Context, FastMCP
from mcp.types import SamplingMessage, TextContent
from pydantic import BaseModel

server = FastMCP("asking")


class Answer(BaseModel):
    name: str


@server.tool()
async def ask(context: Context) -> str:
    roots = await context.session.list_roots()
    question = SamplingMessage(role="user", content=TextContent(type="text", text="Hello?"))
    sample = await context.session.create_message([question], max_tokens=5)
    answer = await context.elicit("Your name?", Answer)
    return f"{roots.roots[0].uri} {sample.content.text} {answer.data.name}"


server.run()
