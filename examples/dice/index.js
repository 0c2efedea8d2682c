import { randomInt } from "node:crypto";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StdioServerTransport } from "@modelcontextprotocol/sdk/server/stdio.js";
import { z } from "zod";

const server = new McpServer({ name: "dice", version: "1.0.0" });

server.registerTool(
  "roll",
  { description: "Roll a die.", inputSchema: { sides: z.number().int().min(1).max(1000) } },
  ({ sides }) => ({ content: [{ type: "text", text: String(randomInt(sides) + 1) }] }),
);

await server.connect(new StdioServerTransport());
