"""The commands, one file to a group."""
