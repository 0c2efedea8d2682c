"""Carries MCP messages between clients and processes.

Every route gets its connection from the `Connector`. An `ExclusiveConnection` joins one client to one process, and its
`Exchange` applies the rules: size limits, disabled and held tools, masking and the call history.

When clients share a process, only a `SharedProcess` talks to it, through an exclusive connection of its own. So the
rules are applied once there too. Each of its clients has a `SharedClient`, and one that stays connected has a
`SharedConnection` on top of that. The `SharedRouter` decides which client each message is for.

The words "modern" and "legacy", for versions of MCP, are defined in `boxd.protocol.versions`.
"""
