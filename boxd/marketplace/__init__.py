"""Finds servers in the MCP Registry, and turns a `server.json` or a bundle into a saved server.

All that is read here is a stranger's text. It becomes a spec, which the policy then checks like any other.
"""
