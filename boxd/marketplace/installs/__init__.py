"""Previews the install of an entry, and carries it out. `installing` is the place to start."""
