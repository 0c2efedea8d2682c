"""A command line taken apart into what to install and what to run. `parsing` makes one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from boxd.commandline.launcher_options import LauncherOption

Ecosystem = Literal["python", "node"]

_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".sh")
_SCRIPT_OBJECT = re.compile(r"(?<=\.py):[\w.]+$")


@dataclass(frozen=True)
class Command:
    """A command line taken apart into what to install and what to run."""

    # What to run after the install, without any launcher such as uvx.
    argv: tuple[str, ...]
    # Which of a project's manifests are installed. It is None for an unknown program, which gets all of them.
    ecosystem: Ecosystem | None = None
    # The position in `argv` of the file to run, if there is one.
    script_index: int | None = None
    # The package that provides argv[0], for uvx and npx.
    tool: str | None = None
    # Whether argv[0] is only a guess at the name of the tool's executable.
    guessed: bool = False
    # The other packages to install, as `--with` or a second `--package` names them.
    packages: tuple[str, ...] = ()
    requirement_files: tuple[str, ...] = ()
    # The local packages that `--with-editable` names.
    editables: tuple[str, ...] = ()
    # The options that name a file for the installer, such as `--constraints`. It need not be in a project.
    file_options: tuple[LauncherOption, ...] = ()
    # The files of variables for the server, as `--env-file` names them.
    env_files: tuple[str, ...] = ()
    # "poetry", "pdm" or "pipenv", if the command is that program's `run`. "pnpm" or "yarn", if it is its `dlx`.
    manager: str | None = None
    # The launcher's options that are passed on to the installer, such as an index.
    installer_options: tuple[str, ...] = ()
    # The Python that the command asks for, such as "3.12".
    python: str | None = None
    # The Python, or the program of a virtual environment, as the command wrote it.
    interpreter: str | None = None
    # The options of `uv run` that choose what to install from a project. It is None for any other command.
    uv_run: tuple[str, ...] | None = None
    # Whether the command has `uv run --no-project`.
    skip_project: bool = False
    # The directory that the command says to work in.
    directory: str | None = None
    # The directory that the command says its project is in.
    project: str | None = None

    @property
    def script(self) -> str | None:
        """The path of the file to run, if there is one."""
        if self.script_index is None:
            return None
        return self.argv[self.script_index].removesuffix(self.script_object)

    @property
    def script_object(self) -> str:
        """The `:app` of `mcp run server.py:app`. It is empty for most commands."""
        if self.script_index is None:
            return ""
        found = _SCRIPT_OBJECT.search(self.argv[self.script_index])
        return found[0] if found else ""

    @property
    def paths_in_options(self) -> tuple[str, ...]:
        """The paths that `editables`, `file_options` and `env_files` name, as they are written."""
        files = (option.value for option in self.file_options if option.value)
        return *self.editables, *files, *self.env_files

    @property
    def local_tool(self) -> str | None:
        """The tool's path, if it is a directory or an archive rather than a package in an index."""
        if self.tool and self.tool.startswith(("/", ".")):
            return self.tool.partition("[")[0]
        return None


def parse_interpreter(
    argv: tuple[str, ...], ecosystem: Ecosystem | None, *, valued: set[str], inline: set[str]
) -> Command:
    """Find the script after an interpreter's options. An `inline` option, such as `-c`, means that there is none."""
    index = 1
    while index < len(argv):
        word = argv[index]
        if word in inline:
            break
        if not word.startswith("-"):
            return Command(argv, ecosystem, script_index=index)
        index += 2 if word in valued else 1
    return Command(argv, ecosystem)


def find_script(argv: Sequence[str]) -> int | None:
    """Return the position of the script that a runner such as `tsx FILE` or `mcp run FILE` is given.

    The search stops at the first option or URL, since a file after that is data for the server.
    """
    for index, word in enumerate(argv[1:], 1):
        if word.startswith("-") or "://" in word:
            return None
        if word.endswith(_SCRIPT_SUFFIXES) or _SCRIPT_OBJECT.search(word):
            return index
    return None
