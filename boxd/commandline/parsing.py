"""Reads a command line to find what must be installed for it, and what to run once that is installed.

`uvx`, `uv run` and `npx` install packages as they start. boxd installs in one sandbox and runs in another, so it takes
such a command apart.
"""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace

from boxd.commandline import node_launchers, python_launchers
from boxd.commandline.command import Command, find_script, parse_interpreter

_SHELLS = ("sh", "bash")
_PYTHON = re.compile(r"python(?P<release>3(?P<minor>\.\d+)?)?")
_VENV_PROGRAM = re.compile(r"(?:(?P<project>.*)/)?\.?v?env/bin/[^/]+")


def parse_command(argv: Sequence[str]) -> Command:
    """Take a command line apart. Raises InvalidSpecError for a launcher's option that boxd cannot apply."""
    program, *args = argv
    name = posixpath.basename(program)
    match name, args:
        case "uvx", _:
            return python_launchers.parse_uvx(args)
        case "uv", _:
            return python_launchers.parse_uv(args, parse_command)
        case "poetry" | "pdm" | "pipenv", _:
            return python_launchers.parse_manager(name, args, parse_command)
        case "npx", _:
            return node_launchers.parse_npx(args)
        case "npm" | "pnpm" | "yarn", _:
            return node_launchers.parse_manager(name, args)
        case "node" | "nodejs", _:
            return node_launchers.parse_node(args)
    return _parse_other_program(program, args)


def _parse_other_program(program: str, args: list[str]) -> Command:
    """Read a command that starts Python, a program in a virtual environment, a shell or an unknown program."""
    name = posixpath.basename(program)
    venv = _VENV_PROGRAM.fullmatch(program)
    project = None
    if venv:
        project = venv["project"] or "."

    python = _PYTHON.fullmatch(name)
    if python:
        command = parse_interpreter(("python3", *args), "python", valued={"-W", "-X"}, inline={"-m", "-c"})
        # Only a bare name like `python3.12` asks for a release here. A path is kept in `interpreter`.
        release = python["release"] if python["minor"] and name == program else None
        return replace(command, python=release, interpreter=program, project=project)

    if venv:
        argv = (name, *args)
        return Command(argv, "python", script_index=find_script(argv), interpreter=program, project=project)
    if name in _SHELLS:
        return parse_interpreter((name, *args), None, valued={"-o"}, inline={"-c", "-lc", "-ec"})

    argv = (program, *args)
    if "/" in program:  # The program is itself the file to run.
        return Command(argv, script_index=0)
    return Command(argv, script_index=find_script(argv))
