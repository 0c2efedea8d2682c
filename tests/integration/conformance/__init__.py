"""Runs the authorization scenarios of MCP's conformance suite against a real daemon. It is too long for pytest."""
