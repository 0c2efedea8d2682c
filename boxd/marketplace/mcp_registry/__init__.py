"""The client of an MCP Registry. `client` is the place to start."""
