"""Takes off what people write around a command: `cmd /c`, `env`, Windows names, a whole line in one word."""

import itertools
import ntpath
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from boxd.errors import InvalidSpecError

_LAUNCHERS = re.compile(
    r"npx|npm|node|uvx?|python[\d.]*|py|pipx|pnpm|pnpx|yarn|bunx?|deno|java|docker|podman|env|cmd|wsl|(ba)?sh|poetry|pdm"
)
DRIVE = re.compile(r"(?:-[\w-]+=)?[A-Za-z]:(?:\\|/(?!/))")
_ASSIGNMENT = re.compile(r"[A-Za-z_][A-Za-z0-9_]*=")
_SHELL_OPERATORS = {"&&", "||", "|", ";", "&", ">", ">>", "<", "2>", "2>&1"}
# Other tools' ways to fetch a package and run it, and the launcher that boxd installs it as.
_EQUIVALENTS = {
    ("pnpm", "dlx"): "npx",
    ("yarn", "dlx"): "npx",
    ("bun", "x"): "npx",
    ("bunx",): "npx",
    ("pnpx",): "npx",
    ("pipx", "run"): "uvx",
    ("py", "-3"): "python3",
    ("py",): "python3",
}
_MAX_WRAPPERS = 10


@dataclass(frozen=True)
class Line:
    argv: list[str]
    # What `env NAME=VALUE` in front of the command sets.
    env: dict[str, str]


def program_name(program: str) -> str:
    """`npx` for `/usr/bin/npx` and for `C:\\nodejs\\npx.cmd`."""
    return re.sub(r"(?i)\.(exe|cmd|bat)$", "", ntpath.basename(program))


def plain_line(words: Sequence[str]) -> Line:
    argv, env = list(words), {}
    for _ in range(_MAX_WRAPPERS):
        if not argv or not argv[0].strip():
            raise InvalidSpecError("command: it names no program.", "Add the one that starts the server.")
        first, *rest = argv
        name = program_name(first)
        if _is_a_whole_line(first):
            argv = [*_split(first), *rest]
        elif _ASSIGNMENT.match(first):
            while argv and _ASSIGNMENT.match(argv[0]):
                variable, _, env[variable] = argv.pop(0).partition("=")
        elif name == "env":
            argv = _after_env(rest)
        elif name.lower() == "cmd" and (run := [word.lower() for word in rest[:4]]).count("/c"):
            argv = rest[run.index("/c") + 1 :]
        elif name == "wsl" and rest and (rest[0] in ("-e", "--exec", "--") or not rest[0].startswith("-")):
            argv = rest[rest[0].startswith("-") :]
        elif name == "node" and rest and (cli := re.fullmatch(r"(np[mx])-cli\.js", ntpath.basename(rest[0]))):
            argv = [cli[1], *rest[1:]]
        else:
            return Line(_for_linux(name, argv), env)
    raise InvalidSpecError("command: it is wrapped too many times.", "Give the server's own command.")


def shell_scripts(argv: Sequence[str]) -> list[str]:
    """The words that are given to a shell's -c, wherever on the line that shell stands."""
    shells = (at for at, word in enumerate(argv) if re.fullmatch(r"(a|ba|da|k|z)?sh", program_name(word)))
    after = argv[next(shells, len(argv)) :]
    return [script for option, script in itertools.pairwise(after) if re.fullmatch(r"-[a-z]*c[a-z]*", option)]


def _is_a_whole_line(command: str) -> bool:
    """A real path may have spaces too, so a path is split only after a part of it that is a program."""
    first = command.split()[0]
    if first == command or os.path.exists(command):
        return command[0] + command[-1] in ('""', "''")
    is_path = "/" in first or "\\" in first
    if not is_path or command[0] in "\"'" or _ASSIGNMENT.match(first):
        return True
    return os.path.isfile(first) or bool(_LAUNCHERS.fullmatch(program_name(first)))


def _split(line: str) -> list[str]:
    try:
        words = shlex.split(line.replace("\\", "\\\\") if re.search(r"\\[\w.]", line) else line)
    except ValueError as error:
        raise InvalidSpecError(
            f"command: it holds a whole line, which cannot be split: {str(error).lower()}.",
            "Put the program alone in `command`, and its arguments in `args`.",
        ) from None
    if operators := _SHELL_OPERATORS.intersection(words):
        raise InvalidSpecError(
            f"command: it is a shell line (it has `{min(operators)}`), and boxd passes nothing through a shell.",
            "Use `cwd` in place of `cd`, and `env` for variables. Or put the line in a script, and run that with sh.",
        )
    return words


def _after_env(args: list[str]) -> list[str]:
    while args and args[0].startswith("-"):
        option, *args = args
        if option in ("-S", "--split-string") and args:
            return [*_split(args[0]), *args[1:]]
        if option.startswith(("-S", "--split-string=")):
            return [*_split(re.sub("^(-S|--split-string=)", "", option)), *args]
        if option not in ("-", "--", "-i", "--ignore-environment"):
            raise InvalidSpecError(
                f"args: boxd cannot apply `env {option}`.", "Use the spec's `env` and `cwd` instead."
            )
    return args


def _for_linux(name: str, argv: list[str]) -> list[str]:
    program, *args = argv
    if venv := re.fullmatch(r"(.*[/\\])?(\.?v?env)[/\\]Scripts[/\\][^/\\]+", program):
        program = f"{venv[1] or ''}{venv[2]}/bin/{name}".replace("\\", "/")
    if _LAUNCHERS.fullmatch(name) and (DRIVE.match(program) or not program.endswith(name) or "\\" in program):
        program = name
    for spelling, launcher in _EQUIVALENTS.items():
        if (name, *args[: len(spelling) - 1]) == spelling:
            program, args = launcher, args[len(spelling) - 1 :]
            break
    for word in (program, *args):
        if DRIVE.match(word):
            raise InvalidSpecError(
                f"{'command' if word is program else 'args'}: {word} is a Windows path, and boxd runs on Linux.",
                "Write the path that it has here. Under WSL, C:\\ is /mnt/c/.",
            )
    return [program, *args]
