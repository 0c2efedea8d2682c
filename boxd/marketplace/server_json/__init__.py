"""Reads a `server.json` into an entry. `reading` is the place to start. No I/O."""
