"""Reads a command line to find what must be installed for it, and what to run once that is installed.

`uvx`, `uv run` and `npx` install packages as they start. boxd installs in one sandbox and runs in another, so it takes
such a command apart.
"""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from boxd.errors import InvalidSpecError

Ecosystem = Literal["python", "node"]

_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".sh")
_SCRIPT_OBJECT = re.compile(r"(?<=\.py):[\w.]+$")
_SHELLS = ("sh", "bash")
_PYTHON = re.compile(r"python(?P<release>3(?P<minor>\.\d+)?)?")
_VENV_PROGRAM = re.compile(r"(?:(?P<project>.*)/)?\.?v?env/bin/[^/]+")
# `--with a,b` names two packages, while the commas of `a[x,y]>=1,<2` are part of one.
_COMMA_BETWEEN_PACKAGES = re.compile(r",(?=\s*[A-Za-z])(?![^\[]*\])")
# This is how uvx takes a version: `name@1.2` or `name[extra]@latest`.
_TOOL_AT_VERSION = re.compile(r"(?P<name>[\w.-]+(?:\[.*\])?)@(?P<version>[\w.!+]+)")

# In the names below, a "valued" option takes a value, and a flag takes none.
_UV_ALIASES = {"-w": "--with", "-p": "--python", "-i": "--index-url", "-f": "--find-links", "-m": "--module"}
# These are passed on to the installer as they are.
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
_NODE_INLINE = {"-e", "--eval", "-p", "--print"}
_NODE_VALUED = {"-r", "--require", "--import", "--loader", "--experimental-loader", "--env-file", "-C", "--conditions"}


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
    def local_tool(self) -> str | None:
        """The tool's path, if it is a directory or an archive rather than a package in an index."""
        if self.tool and self.tool.startswith(("/", ".")):
            return self.tool.partition("[")[0]
        return None


def parse_command(argv: Sequence[str]) -> Command:
    """Take a command line apart. Raises InvalidSpecError for a launcher's option that boxd cannot apply."""
    program, *args = argv
    name = posixpath.basename(program)
    match name, args:
        case "uvx", _:
            return _parse_uvx(args)
        case "uv", _:
            return _parse_uv(args)
        case "poetry" | "pdm", ["run", *inner] if inner:
            return replace(parse_command(inner), ecosystem="python", project=".")
        case "npx", _:
            return _parse_npx(args)
        case "npm", _:
            return _parse_npm(args)
        case "node" | "nodejs", _:
            return _parse_interpreter(("node", *args), "node", valued=_NODE_VALUED, inline=_NODE_INLINE)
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
        command = _parse_interpreter(("python3", *args), "python", valued={"-W", "-X"}, inline={"-m", "-c"})
        # Only a bare name like `python3.12` asks for a release here. A path is kept in `interpreter`.
        release = python["release"] if python["minor"] and name == program else None
        return replace(command, python=release, interpreter=program, project=project)

    if venv:
        argv = (name, *args)
        return Command(argv, "python", script_index=_find_script(argv), interpreter=program, project=project)
    if name in _SHELLS:
        return _parse_interpreter((name, *args), None, valued={"-o"}, inline={"-c", "-lc", "-ec"})

    argv = (program, *args)
    if "/" in program:  # The program is itself the file to run.
        return Command(argv, script_index=0)
    return Command(argv, script_index=_find_script(argv))


def _parse_interpreter(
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


def _find_script(argv: Sequence[str]) -> int | None:
    """Return the position of the script that a runner such as `tsx FILE` or `mcp run FILE` is given.

    The search stops at the first option or URL, since a file after that is data for the server.
    """
    for index, word in enumerate(argv[1:], 1):
        if word.startswith("-") or "://" in word:
            return None
        if word.endswith(_SCRIPT_SUFFIXES) or _SCRIPT_OBJECT.search(word):
            return index
    return None


class _LauncherOption(NamedTuple):
    """One option of a launcher, under its long name. A flag has no value."""

    name: str
    value: str | None = None

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value}"


class _LauncherOptions(NamedTuple):
    """The options that a launcher such as uvx is given, and the words that follow them."""

    given: list[_LauncherOption]
    rest: list[str]

    def has(self, *names: str) -> bool:
        return any(option.name in names for option in self.given)

    def values(self, name: str) -> tuple[str, ...]:
        return tuple(option.value or "" for option in self.given if option.name == name)

    def last_value(self, name: str) -> str | None:
        values = self.values(name)
        return values[-1] if values else None

    def words(self, names: set[str]) -> tuple[str, ...]:
        """Return the options with these names, each as one word of a command line."""
        return tuple(str(option) for option in self.given if option.name in names)


def _read_options(
    launcher: str, args: Sequence[str], *, valued: set[str], flags: set[str], aliases: dict[str, str]
) -> _LauncherOptions:
    """Read a launcher's options, up to its first other word. An unknown option is refused rather than dropped."""
    given = []
    rest = list(args)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break

        written_name, equals, value = word.partition("=")
        name = aliases.get(written_name, written_name)
        if name in flags:
            given.append(_LauncherOption(name))
        elif name in valued and equals:
            given.append(_LauncherOption(name, value))
        elif name in valued and rest:
            given.append(_LauncherOption(name, rest.pop(0)))
        else:
            raise InvalidSpecError(
                f"args: boxd installs for `{launcher}` itself, and cannot apply the option {name}.",
                f"Remove it. The options that take a value are {', '.join(sorted(valued))}.",
            )

    if not rest:
        raise InvalidSpecError(f"args: `{launcher}` is given nothing to run.", "Add the package or the program.")
    return _LauncherOptions(given, rest)


def _parse_uv(args: list[str]) -> Command:
    options = _read_options("uv", args, valued=_UV_VALUED, flags=_UV_IGNORED, aliases=_UV_ALIASES)
    # An option means the same before the subcommand as after it.
    global_options = list(options.words(_UV_VALUED))
    match options.rest:
        case ["run", *rest]:
            return _parse_uv_run(global_options + rest)
        case ["tool", "run", *rest]:
            return _parse_uvx(global_options + rest)
    raise InvalidSpecError(f"args: `uv {options.rest[0]}` does not start a server.", "Use `uv run` or `uvx`.")


def _with_uv_options(command: Command, options: _LauncherOptions) -> Command:
    """Add to a command the options that `uvx` and `uv run` have in common."""
    packages = []
    for value in options.values("--with"):
        packages += [name.strip() for name in _COMMA_BETWEEN_PACKAGES.split(value)]

    return replace(
        command,
        ecosystem="python",
        packages=tuple(packages),
        installer_options=options.words(_UV_RESOLVER),
        python=options.last_value("--python"),
        directory=options.last_value("--directory"),
        project=options.last_value("--project"),
    )


def _parse_uvx(args: list[str]) -> Command:
    aliases = _UV_ALIASES | {"--spec": "--from"}  # `pipx run` is read as uvx, and it calls this option --spec.
    options = _read_options("uvx", args, valued=_UV_VALUED | {"--from"}, flags=_UV_IGNORED, aliases=aliases)
    first, *rest = options.rest

    source = options.last_value("--from")
    if source:
        tool = source
        program = first
    else:
        tool = first
        program = re.split(r"[^\w.-]", first)[0]  # The package's name, without its extras and its version.

    argv = (program, *rest)
    command = Command(argv, script_index=_find_script(argv), tool=_as_requirement(tool), guessed=source is None)
    return _with_uv_options(command, options)


def _as_requirement(tool: str) -> str:
    """Turn uvx's `name@1.2` into the `name==1.2` that an installer takes."""
    found = _TOOL_AT_VERSION.fullmatch(tool)
    if not found:
        return tool
    if found["version"] == "latest":
        return found["name"]
    return f"{found['name']}=={found['version']}"


def _parse_uv_run(args: list[str]) -> Command:
    options = _read_options("uv run", args, valued=_UV_RUN_VALUED, flags=_UV_RUN_FLAGS, aliases=_UV_ALIASES)
    argv = options.rest
    if options.has("--module"):
        argv = ["python3", "-m", *argv]
    elif argv[0].endswith(".py") or options.has("--script", "-s"):
        argv = ["python3", *argv]

    return replace(
        _with_uv_options(parse_command(argv), options),
        requirement_files=options.values("--with-requirements"),
        uv_run=options.words(_UV_SYNC_VALUED | _UV_SYNC_FLAGS),
        skip_project=options.has("--no-project"),
    )


def _parse_npx(args: list[str]) -> Command:
    aliases = {"-p": "--package"}
    options = _read_options("npx", args, valued={"--package", "--registry"}, flags=_NPX_IGNORED, aliases=aliases)
    first, *rest = options.rest

    packages = options.values("--package")
    if packages:
        tool = packages[0]
        program = first
    else:
        tool = first
        program = npm_name(first).rpartition("/")[2]  # The package's name, without its scope and its version.

    argv = (program, *rest)
    return Command(
        argv,
        "node",
        script_index=_find_script(argv),
        tool=tool,
        guessed=not packages,
        packages=packages[1:],
        installer_options=options.words({"--registry"}),
    )


def _parse_npm(args: list[str]) -> Command:
    if args and args[0] in ("exec", "x"):
        npx_args = args[1:]
        if "--" in npx_args:  # `npm exec` needs this before the server's options, and npx does not.
            npx_args.remove("--")
        return _parse_npx(npx_args)

    if "--prefix" in args[:-1]:
        index = args.index("--prefix")
        other_args = args[:index] + args[index + 2 :]
        return Command(("npm", *other_args), "node", directory=args[index + 1])
    return Command(("npm", *args), "node")


def npm_name(package: str) -> str:
    """Return an npm package's name without its version: `@scope/name` for `@scope/name@1.2`."""
    # The first character is skipped, since an `@` there starts the scope.
    return package[:1] + package[1:].partition("@")[0]
