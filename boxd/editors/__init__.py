"""Other MCP clients' config files: reading their servers, and pointing them at boxd."""
