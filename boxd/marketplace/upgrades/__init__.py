"""Finds the newer version of an installed server, and switches to it. `upgrading` is the place to start."""
