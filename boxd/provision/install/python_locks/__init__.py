"""Follows the lock files that uv does not read: Poetry's, PDM's, Pipenv's and the standard pylock.toml.

Which packages of a lock file apply depends on the sandbox's Python. So the recipe only names the file, and the install
reads it once it has asked that Python about itself. The installer is then given the exact packages, and resolves
nothing.

    finding       chooses the lock file that a recipe follows
    packages      what a lock file is read into
    poetry        reads poetry.lock
    poetry_graph  finds the packages that apply in a poetry.lock of Poetry 1, which does not mark them
    others        reads the other three
    steps         turns the packages into the installer's commands
"""
