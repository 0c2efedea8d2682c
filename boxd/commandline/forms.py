"""Reduces the many ways in which people write a command to one plain Linux command line.

It removes wrappers such as `cmd /c` and `env`, replaces Windows names, and splits a line that is given as one word.
"""

import itertools
import ntpath
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from boxd.commandline.node_launchers import count_npx_options
from boxd.errors import InvalidSpecError

# The well-known programs that start a server.
_LAUNCHERS = re.compile(
    r"npx|npm|node|uvx?|python[\d.]*|py|pipx|pnpm|pnpx|yarn|bunx?|deno|java|docker|podman|env|cmd|wsl|(ba)?sh"
    r"|poetry|pdm|pipenv"
)
# The start of a Windows path, alone or as an option's value.
DRIVE = re.compile(r"(?:-[\w-]+=)?[A-Za-z]:(?:\\|/(?!/))")
_ASSIGNMENT = re.compile(r"[A-Za-z_][A-Za-z0-9_]*=")
_SHELL = re.compile(r"(a|ba|da|k|z)?sh")
_SHELL_COMMAND_OPTION = re.compile(r"-[A-Za-z]*c[A-Za-z]*")
_NPM_CLI_SCRIPT = re.compile(r"(?P<launcher>np[mx])-cli\.js")
_WINDOWS_VENV_PROGRAM = re.compile(r"(?P<parent>.*[/\\])?(?P<venv>\.?v?env)[/\\]Scripts[/\\][^/\\]+")
_SHELL_OPERATORS = {"&&", "||", "|", ";", "&", ">", ">>", "<", "2>", "2>&1"}
# Other tools' ways to fetch a package and run it, and the launcher that boxd installs it as.
_EQUIVALENTS = {
    ("bun", "x"): "npx",
    ("bunx",): "npx",
    ("pnpx",): "npx",
    ("pnx",): "npx",
    ("pipx", "run"): "uvx",
    ("py", "-3"): "python3",
    ("py",): "python3",
}
# The manager behind each program that has a `dlx`, or is short for one.
_DLX_MANAGERS = {"pnpm": "pnpm", "pnpx": "pnpm", "pnx": "pnpm", "yarn": "yarn"}
_MAX_WRAPPERS = 10
# `/c` is looked for among this many arguments of cmd, since switches like `/d /s` may come before it.
_MAX_CMD_SWITCHES = 4


@dataclass(frozen=True)
class Line:
    """A command line with its wrappers removed."""

    argv: list[str]
    # What `env NAME=VALUE` in front of the command sets.
    env: dict[str, str]
    # "pnpm" or "yarn", if `npx` in `argv` stands for that manager's `dlx`.
    dlx_of: str | None = None


def program_name(program: str) -> str:
    """Return a program's bare name, such as `npx` for `/usr/bin/npx` and for `C:\\nodejs\\npx.cmd`."""
    return re.sub(r"(?i)\.(exe|cmd|bat)$", "", ntpath.basename(program))


def plain_line(words: Sequence[str]) -> Line:
    """Remove every wrapper from a command. Raises InvalidSpecError if it needs a shell or a Windows path."""
    argv = list(words)
    env: dict[str, str] = {}
    for _ in range(_MAX_WRAPPERS):
        if not argv or not argv[0].strip():
            raise InvalidSpecError("command: it names no program.", "Add the one that starts the server.")
        inner = _remove_wrapper(argv, env)
        if inner is None:
            plain = _without_node_options(_translate_for_linux(argv), env)
            dlx_of = _DLX_MANAGERS.get(program_name(argv[0])) if plain[0] == "npx" else None
            return Line(plain, env, dlx_of)
        argv = inner
    raise InvalidSpecError("command: it is wrapped too many times.", "Give the server's own command.")


def shell_scripts(argv: Sequence[str]) -> list[str]:
    """Return the words that are given to a shell's `-c`, wherever on the line that shell stands."""
    for index, word in enumerate(argv):
        if _SHELL.fullmatch(program_name(word)):
            pairs = itertools.pairwise(argv[index:])
            return [script for option, script in pairs if _SHELL_COMMAND_OPTION.fullmatch(option)]
    return []


def _remove_wrapper(argv: list[str], env: dict[str, str]) -> list[str] | None:
    """Return the command inside the outermost wrapper, or None if there is no wrapper.

    The variables that the wrapper sets are added to `env`.
    """
    first, *rest = argv
    if _is_a_whole_line(first):
        return [*_split_line(first), *rest]
    if _ASSIGNMENT.match(first):
        return _after_assignments(argv, env)

    name = program_name(first)
    if name == "env":
        return _after_env(rest)
    if name.lower() == "cmd":
        return _after_cmd(rest)
    if name == "wsl" and rest:
        return _after_wsl(rest)
    if name == "node" and rest:
        npm_script = _NPM_CLI_SCRIPT.fullmatch(ntpath.basename(rest[0]))
        if npm_script:
            return [npm_script["launcher"], *rest[1:]]
    return None


def _is_a_whole_line(command: str) -> bool:
    """Tell whether the first word of a command has to be split or unquoted, as a shell would do.

    A real path may have spaces too, so a path is split only if the part before the first space is a program.
    """
    first = command.split()[0]
    if first == command or os.path.exists(command):
        return command[0] in "\"'" and command[-1] == command[0]

    is_path = "/" in first or "\\" in first
    if not is_path or command[0] in "\"'" or _ASSIGNMENT.match(first):
        return True
    return os.path.isfile(first) or bool(_LAUNCHERS.fullmatch(program_name(first)))


def _split_line(line: str) -> list[str]:
    # A backslash before a letter or a dot belongs to a Windows path, and shlex would remove it as an escape.
    if re.search(r"\\[\w.]", line):
        line = line.replace("\\", "\\\\")
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise InvalidSpecError(
            f"command: it holds a whole line, which cannot be split: {str(error).lower()}.",
            "Put the program alone in `command`, and its arguments in `args`.",
        ) from None

    operators = _SHELL_OPERATORS.intersection(words)
    if operators:
        raise InvalidSpecError(
            f"command: it is a shell line (it has `{min(operators)}`), and boxd passes nothing through a shell.",
            "Use `cwd` in place of `cd`, and `env` for variables. Or put the line in a script, and run that with sh.",
        )
    return words


def _after_assignments(argv: list[str], env: dict[str, str]) -> list[str]:
    """Add the leading NAME=VALUE words to `env`, and return the words after them."""
    assignments = list(itertools.takewhile(_ASSIGNMENT.match, argv))
    for assignment in assignments:
        name, _, value = assignment.partition("=")
        env[name] = value
    return argv[len(assignments) :]


def _after_env(args: list[str]) -> list[str]:
    """Return the words after the options of the program `env`."""
    while args and args[0].startswith("-"):
        option, *args = args
        if option in ("-S", "--split-string") and args:
            return [*_split_line(args[0]), *args[1:]]
        if option.startswith(("-S", "--split-string=")):
            line = re.sub("^(-S|--split-string=)", "", option)
            return [*_split_line(line), *args]
        if option not in ("-", "--", "-i", "--ignore-environment"):
            raise InvalidSpecError(
                f"args: boxd cannot apply `env {option}`.", "Use the spec's `env` and `cwd` instead."
            )
    return args


def _after_cmd(args: list[str]) -> list[str] | None:
    for index, word in enumerate(args[:_MAX_CMD_SWITCHES]):
        if word.lower() == "/c":
            return args[index + 1 :]
    return None


def _after_wsl(args: list[str]) -> list[str] | None:
    if args[0] in ("-e", "--exec", "--"):
        return args[1:]
    if args[0].startswith("-"):
        return None
    return args


def _translate_for_linux(argv: list[str]) -> list[str]:
    """Replace a Windows program, or a launcher that boxd does not have, with its equivalent in a sandbox."""
    name = program_name(argv[0])
    args = argv[1:]
    program = _linux_program(argv[0], name)

    words = (name, *args)
    for spelling, launcher in _EQUIVALENTS.items():
        if words[: len(spelling)] == spelling:
            program = launcher
            args = list(words[len(spelling) :])
            break
    if name in ("pnpm", "yarn"):
        option_count = count_npx_options(args)
        if args[option_count : option_count + 1] == ["dlx"]:
            program = "npx"
            del args[option_count]

    _refuse_windows_path("command", program)
    for word in args:
        _refuse_windows_path("args", word)
    return [program, *args]


def _without_node_options(argv: list[str], env: dict[str, str]) -> list[str]:
    """Move the value of `npx --node-options` into `env`, as npx does for the program that it starts."""
    program, *args = argv
    if program_name(program) != "npx" and (program_name(program), *args[:1]) != ("npm", "exec"):
        return argv

    first = 0 if program_name(program) == "npx" else 1
    for index in range(first, first + count_npx_options(args[first:])):
        name, equals, value = args[index].partition("=")
        if name == "--node-options" and (equals or args[index + 1 :]):
            env["NODE_OPTIONS"] = value if equals else args.pop(index + 1)
            del args[index]
            break
    return [program, *args]


def _linux_program(program: str, name: str) -> str:
    venv = _WINDOWS_VENV_PROGRAM.fullmatch(program)
    if venv:
        parent = venv["parent"] or ""
        program = f"{parent}{venv['venv']}/bin/{name}".replace("\\", "/")

    has_windows_suffix = not program.endswith(name)
    is_windows_program = has_windows_suffix or DRIVE.match(program) or "\\" in program
    if is_windows_program and _LAUNCHERS.fullmatch(name):
        return name
    return program


def _refuse_windows_path(field: str, word: str) -> None:
    if DRIVE.match(word):
        raise InvalidSpecError(
            f"{field}: {word} is a Windows path, and boxd runs on Linux.",
            "Write the path that it has here. Under WSL, C:\\ is /mnt/c/.",
        )
