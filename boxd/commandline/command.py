"""Reads a command line: what must be installed for it, and what to run once it is.

`uvx`, `uv run` and `npx` install as they start. boxd installs apart from running, so it takes them apart.
"""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from boxd.errors import InvalidSpecError

Ecosystem = Literal["python", "node"]

_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".sh")
_OBJECT = re.compile(r"(?<=\.py):[\w.]+$")
_SHELLS = ("sh", "bash")

_UV_ALIASES = {"-w": "--with", "-p": "--python", "-i": "--index-url", "-f": "--find-links", "-m": "--module"}
# Passed on to the installer as they are.
_UV_RESOLVER = {
    *("--index", "--default-index", "--index-url", "--extra-index-url", "--find-links", "--index-strategy"),
    *("--prerelease", "--resolution", "--exclude-newer", "--allow-insecure-host"),
}
_UV_VALUED = _UV_RESOLVER | {"--with", "--python", "--directory", "--project"}
# These steer uv's output and caches, which have no counterpart here.
_UV_IGNORED = {
    *("-q", "--quiet", "-v", "--verbose", "--no-progress", "--isolated", "--refresh", "-n", "--no-cache", "--active"),
    *("--native-tls", "--system-certs", "--offline", "--no-config", "--no-sync", "--compile-bytecode", "--no-env-file"),
}
_UV_SYNC_VALUED = {"--extra", "--group", "--package"}
_UV_SYNC_FLAGS = {"--all-extras", "--all-groups", "--all-packages", "--no-dev", "--frozen", "--locked"}
_UV_RUN_VALUED = _UV_VALUED | _UV_SYNC_VALUED | {"--with-requirements"}
_UV_RUN_FLAGS = _UV_IGNORED | _UV_SYNC_FLAGS | {"--no-project", "--module", "--script", "-s"}
_NPX_IGNORED = {"-y", "--yes", "-q", "--quiet", "-s", "--silent", "--prefer-online", "--prefer-offline", "--no-install"}
_NPX_IGNORED |= {"--bun"}  # From `bunx`.
_NODE_VALUED = {"-r", "--require", "--import", "--loader", "--experimental-loader", "--env-file", "-C", "--conditions"}


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    # Whose manifests apply. None is an unknown program, for which all that the project has are installed.
    ecosystem: Ecosystem | None = None
    # Where in argv the file to run stands, if there is one.
    script_index: int | None = None
    # The package that provides argv[0], for uvx and npx.
    tool: str | None = None
    # Whether argv[0] is only a guess at the tool's executable.
    guessed: bool = False
    packages: tuple[str, ...] = ()
    requirement_files: tuple[str, ...] = ()
    installer_options: tuple[str, ...] = ()
    python: str | None = None
    # The Python, or the program of a virtual environment, as the command wrote it.
    interpreter: str | None = None
    # The options of `uv run` that choose from a project, or None for any other command.
    uv_run: tuple[str, ...] | None = None
    skip_project: bool = False
    # Where the command says to work, and where it says its project is.
    directory: str | None = None
    project: str | None = None

    @property
    def script(self) -> str | None:
        return None if self.script_index is None else self.argv[self.script_index].removesuffix(self.script_object)

    @property
    def script_object(self) -> str:
        """The `:app` of `mcp run server.py:app`."""
        found = self.script_index is not None and _OBJECT.search(self.argv[self.script_index])
        return found[0] if found else ""

    @property
    def local_tool(self) -> str | None:
        """The tool's path, if it is a directory or an archive rather than a package in an index."""
        return self.tool.partition("[")[0] if self.tool and self.tool.startswith(("/", ".")) else None


def parse_command(argv: Sequence[str]) -> Command:
    program, *args = argv
    name = posixpath.basename(program)
    if name == "uvx":
        return _uvx(args)
    if name == "uv":
        return _uv(args)
    if name in ("poetry", "pdm") and args[:1] == ["run"] and args[1:]:
        return replace(parse_command(args[1:]), ecosystem="python", project=".")
    if name == "npx":
        return _npx(args)
    if name == "npm":
        return _npm(args)
    if name in ("node", "nodejs"):
        return _interpreted(("node", *args), "node", valued=_NODE_VALUED, inline={"-e", "--eval", "-p", "--print"})
    venv = re.fullmatch(r"(?:(.*)/)?\.?v?env/bin/[^/]+", program)
    project = (venv[1] or ".") if venv else None
    if python := re.fullmatch(r"python(3(\.\d+)?)?", name):
        command = _interpreted(("python3", *args), "python", valued={"-W", "-X"}, inline={"-m", "-c"})
        release = python[1] if python[2] and name == program else None
        return replace(command, python=release, interpreter=program, project=project)
    if venv:
        return Command((name, *args), "python", _first_script((name, *args)), interpreter=program, project=project)
    if name in _SHELLS:
        return _interpreted((name, *args), None, valued={"-o"}, inline={"-c", "-lc", "-ec"})
    return Command(tuple(argv), None, 0 if "/" in program else _first_script(argv))


def _interpreted(argv: tuple[str, ...], ecosystem: Ecosystem | None, *, valued: set[str], inline: set[str]) -> Command:
    index = 1
    while index < len(argv) and argv[index].startswith("-"):
        if argv[index] in inline:
            return Command(argv, ecosystem)
        index += 2 if argv[index] in valued else 1
    return Command(argv, ecosystem, index if index < len(argv) else None)


def _first_script(argv: Sequence[str]) -> int | None:
    """The script that a runner such as `tsx FILE` or `mcp run FILE` is given. An option's value is data."""
    for index, word in enumerate(argv[1:], 1):
        if word.startswith("-") or "://" in word:
            return None
        if word.endswith(_SCRIPT_SUFFIXES) or _OBJECT.search(word):
            return index
    return None


class _Options:
    """A launcher's options, up to its first other word. One that boxd does not know is refused, not dropped."""

    def __init__(
        self, launcher: str, args: Sequence[str], *, valued: set[str], flags: set[str], aliases: dict[str, str]
    ) -> None:
        self.given: list[tuple[str, str | None]] = []
        self.rest = list(args)
        while self.rest and self.rest[0].startswith("-") and (word := self.rest.pop(0)) != "--":
            option, equals, value = word.partition("=")
            option = aliases.get(option, option)
            if option in flags:
                self.given.append((option, None))
            elif option in valued and (equals or self.rest):
                self.given.append((option, value if equals else self.rest.pop(0)))
            else:
                raise InvalidSpecError(
                    f"args: boxd installs for `{launcher}` itself, and cannot apply the option {option}.",
                    f"Remove it. The options that take a value are {', '.join(sorted(valued))}.",
                )
        if not self.rest:
            raise InvalidSpecError(f"args: `{launcher}` is given nothing to run.", "Add the package or the program.")

    def values(self, option: str) -> tuple[str, ...]:
        return tuple(value or "" for name, value in self.given if name == option)

    def last(self, option: str) -> str | None:
        return next(reversed(self.values(option)), None)

    def words(self, options: set[str]) -> tuple[str, ...]:
        return tuple(name if value is None else f"{name}={value}" for name, value in self.given if name in options)


def _uv(args: list[str]) -> Command:
    outer = _Options("uv", args, valued=_UV_VALUED, flags=_UV_IGNORED, aliases=_UV_ALIASES)
    before = list(outer.words(_UV_VALUED))
    match outer.rest:
        case ["run", *rest]:
            return _uv_run(before + rest)
        case ["tool", "run", *rest]:
            return _uvx(before + rest)
    raise InvalidSpecError(f"args: `uv {outer.rest[0]}` does not start a server.", "Use `uv run` or `uvx`.")


def _with_uv_options(command: Command, options: _Options) -> Command:
    # `--with a,b` names two packages, while the commas of `a[x,y]>=1,<2` are part of one.
    extra = [name for value in options.values("--with") for name in re.split(r",(?=\s*[A-Za-z])(?![^\[]*\])", value)]
    return replace(
        command,
        ecosystem="python",
        packages=tuple(name.strip() for name in extra),
        installer_options=options.words(_UV_RESOLVER),
        python=options.last("--python"),
        directory=options.last("--directory"),
        project=options.last("--project"),
    )


def _uvx(args: list[str]) -> Command:
    aliases = _UV_ALIASES | {"--spec": "--from"}  # pipx's word for it.
    options = _Options("uvx", args, valued=_UV_VALUED | {"--from"}, flags=_UV_IGNORED, aliases=aliases)
    first, *rest = options.rest
    source = options.last("--from")
    tool = source or first
    if pinned := re.fullmatch(r"([\w.-]+(?:\[.*\])?)@([\w.!+]+)", tool):
        tool = pinned[1] if pinned[2] == "latest" else f"{pinned[1]}=={pinned[2]}"
    argv = (first if source else re.split(r"[^\w.-]", first)[0], *rest)
    command = Command(argv, script_index=_first_script(argv), tool=tool, guessed=source is None)
    return _with_uv_options(command, options)


def _uv_run(args: list[str]) -> Command:
    options = _Options("uv run", args, valued=_UV_RUN_VALUED, flags=_UV_RUN_FLAGS, aliases=_UV_ALIASES)
    argv = options.rest
    if options.values("--module"):
        argv = ["python3", "-m", *argv]
    elif argv[0].endswith(".py") or options.words({"--script", "-s"}):
        argv = ["python3", *argv]
    return replace(
        _with_uv_options(parse_command(argv), options),
        requirement_files=options.values("--with-requirements"),
        uv_run=options.words(_UV_SYNC_VALUED | _UV_SYNC_FLAGS),
        skip_project=bool(options.values("--no-project")),
    )


def _npx(args: list[str]) -> Command:
    options = _Options("npx", args, valued={"--package", "--registry"}, flags=_NPX_IGNORED, aliases={"-p": "--package"})
    first, *rest = options.rest
    named = options.values("--package")
    argv = (first if named else npm_name(first).rpartition("/")[2], *rest)
    return Command(
        argv,
        "node",
        _first_script(argv),
        tool=named[0] if named else first,
        guessed=not named,
        packages=named[1:],
        installer_options=options.words({"--registry"}),
    )


def _npm(args: list[str]) -> Command:
    if args[:1] in (["exec"], ["x"]):
        end = args.index("--") if "--" in args else len(args)
        return _npx(args[1:end] + args[end + 1 :])
    if "--prefix" in args[:-1]:
        at = args.index("--prefix")
        return Command(("npm", *args[:at], *args[at + 2 :]), "node", directory=args[at + 1])
    return Command(("npm", *args), "node")


def npm_name(package: str) -> str:
    """`@scope/name` of `@scope/name@1.2`."""
    return package[:1] + package[1:].partition("@")[0]
