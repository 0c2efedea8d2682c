"""Spells `boxd run` for an editor's config, so that it finds this boxd and this daemon with no PATH or variables."""

import os
import sys
from collections.abc import Iterable

from boxd.cli.commands.run import DAEMON_VARIABLES


def run_words(variables: Iterable[str] = ()) -> list[str]:
    """Return the words of the command. `variables` are the names of those that the editor will set for it."""
    return [*_program(variables), "run", *_daemon_options()]


def _program(variables: Iterable[str]) -> list[str]:
    if os.path.basename(sys.argv[0]) == "boxd":
        script = os.path.abspath(sys.argv[0])
    else:
        script = os.path.join(os.path.dirname(sys.executable), "boxd")

    # With a server's PYTHONPATH, boxd could import that server's code outside the sandbox. -E makes Python ignore it.
    steers_python = any(name.startswith("PYTHON") for name in variables)
    if steers_python or not os.path.isfile(script):
        return [sys.executable, "-EP", "-m", "boxd"]
    return [script]


def _daemon_options() -> list[str]:
    # Where BOXD_HOME is set, the other variables have no say.
    if os.environ.get("BOXD_HOME"):
        return ["--home", os.path.abspath(os.environ["BOXD_HOME"])]

    options = []
    for option, variable in DAEMON_VARIABLES.items():
        if os.environ.get(variable):
            options += [option, os.path.abspath(os.environ[variable])]
    return options
