"""Reads the command lines of the programs that install and start a Python server."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from boxd.commandline.command import Command, find_script
from boxd.commandline.launcher_options import LauncherOptions, read_options
from boxd.errors import InvalidSpecError

ParseCommand = Callable[[Sequence[str]], Command]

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


def parse_uv(args: list[str], parse_inner: ParseCommand) -> Command:
    """Read the arguments of `uv`. `parse_inner` reads the command that `uv run` starts."""
    options = read_options("uv", args, valued=_UV_VALUED, flags=_UV_IGNORED, aliases=_UV_ALIASES)
    # An option means the same before the subcommand as after it.
    global_options = list(options.words(_UV_VALUED))
    match options.rest:
        case ["run", *rest]:
            return _parse_uv_run(global_options + rest, parse_inner)
        case ["tool", "run", *rest]:
            return parse_uvx(global_options + rest)
    raise InvalidSpecError(f"args: `uv {options.rest[0]}` does not start a server.", "Use `uv run` or `uvx`.")


def _with_uv_options(command: Command, options: LauncherOptions) -> Command:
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


def parse_uvx(args: list[str]) -> Command:
    """Read the arguments of `uvx`."""
    aliases = _UV_ALIASES | {"--spec": "--from"}  # `pipx run` is read as uvx, and it calls this option --spec.
    options = read_options("uvx", args, valued=_UV_VALUED | {"--from"}, flags=_UV_IGNORED, aliases=aliases)
    first, *rest = options.rest

    source = options.last_value("--from")
    if source:
        tool = source
        program = first
    else:
        tool = first
        program = re.split(r"[^\w.-]", first)[0]  # The package's name, without its extras and its version.

    argv = (program, *rest)
    command = Command(argv, script_index=find_script(argv), tool=_as_requirement(tool), guessed=source is None)
    return _with_uv_options(command, options)


def _as_requirement(tool: str) -> str:
    """Turn uvx's `name@1.2` into the `name==1.2` that an installer takes."""
    found = _TOOL_AT_VERSION.fullmatch(tool)
    if not found:
        return tool
    if found["version"] == "latest":
        return found["name"]
    return f"{found['name']}=={found['version']}"


def _parse_uv_run(args: list[str], parse_inner: ParseCommand) -> Command:
    options = read_options("uv run", args, valued=_UV_RUN_VALUED, flags=_UV_RUN_FLAGS, aliases=_UV_ALIASES)
    argv = options.rest
    if options.has("--module"):
        argv = ["python3", "-m", *argv]
    elif argv[0].endswith(".py") or options.has("--script", "-s"):
        argv = ["python3", *argv]

    return replace(
        _with_uv_options(parse_inner(argv), options),
        requirement_files=options.values("--with-requirements"),
        uv_run=options.words(_UV_SYNC_VALUED | _UV_SYNC_FLAGS),
        skip_project=options.has("--no-project"),
    )
