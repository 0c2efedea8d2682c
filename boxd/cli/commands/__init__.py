"""The commands, with one file for each group. A command's docstring is its help text."""
