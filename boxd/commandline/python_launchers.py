"""Reads the command lines of the programs that install and start a Python server."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from boxd.commandline import pipx_options, uv_options
from boxd.commandline.command import Command, find_script, parse_interpreter
from boxd.commandline.launcher_options import LauncherOption, LauncherOptions
from boxd.commandline.uv_options import read_uv_options
from boxd.errors import InvalidSpecError

ParseCommand = Callable[[Sequence[str]], Command]

# `--with a,b` names two packages, while the commas of `a[x,y]>=1,<2` are part of one.
_COMMA_BETWEEN_PACKAGES = re.compile(r",(?=\s*[A-Za-z])(?![^\[]*\])")
# This is how uvx takes a version: `name@1.2` or `name[extra]@latest`.
_TOOL_AT_VERSION = re.compile(r"(?P<name>[\w.-]+(?:\[.*\])?)@(?P<version>[\w.!+]+)")
# `uvx python`, `uvx python3.12` and `uvx python@3.12` start an interpreter, and not a package of that name.
_PYTHON_AS_TOOL = re.compile(r"python(?:3|@?(?P<version>3\.[\d.]+)|@3|@latest)?")

# The options of Poetry, PDM and Pipenv. All but --directory, --project and --python have no effect here.
_MANAGER_ALIASES = {
    "poetry": {"-C": "--directory", "-P": "--project"},
    "pdm": {"-p": "--project"},
    "pipenv": {},
}
_MANAGER_VALUED = {"--directory", "--project", "--python"}
_MANAGER_FLAGS = {
    *("-q", "--quiet", "-v", "--verbose", "--ansi", "--no-ansi", "-n", "--no-interaction", "--non-interactive"),
    *("--no-plugins", "--no-cache", "-I", "--ignore-python", "-s", "--site-packages", "--bare"),
}


def parse_uv(args: list[str], parse_inner: ParseCommand) -> Command:
    """Read the arguments of `uv`. `parse_inner` reads the command that `uv run` starts."""
    options = read_uv_options("uv", args, valued=uv_options.COMMON_VALUED, flags=uv_options.COMMON_FLAGS)
    # An option means the same before the subcommand as after it.
    global_options = [str(option) for option in options.given]
    match options.rest:
        case ["run", *rest]:
            return _parse_uv_run(global_options + rest, parse_inner)
        case ["tool", "run" | "uvx", *rest]:
            return parse_uvx(global_options + rest)
    raise InvalidSpecError(f"args: `uv {options.rest[0]}` does not start a server.", "Use `uv run` or `uvx`.")


def parse_uvx(args: list[str]) -> Command:
    """Read the arguments of `uvx`, or those of `pipx run`, which is read as that."""
    options = read_uv_options(
        "uvx",
        args,
        valued=uv_options.COMMON_VALUED | pipx_options.VALUED | {"--from"},
        flags=uv_options.COMMON_FLAGS | pipx_options.FLAGS,
        aliases=uv_options.ALIASES | pipx_options.ALIASES,
    )
    options = pipx_options.translate_for_uv(options)
    command = _with_uv_options(_parse_tool(options), options, file_options=uv_options.FILES)

    # A local package must be in the server's project.
    if command.editables and not (command.project or command.directory or command.local_tool or command.script):
        return replace(command, project=command.editables[0])
    return command


def parse_manager(name: str, args: list[str], parse_inner: ParseCommand) -> Command:
    """Read the arguments of `poetry`, `pdm` or `pipenv`. Their options may stand before `run`, or after it."""

    def read(words: list[str]) -> LauncherOptions:
        aliases = _MANAGER_ALIASES[name]
        return read_uv_options(name, words, valued=_MANAGER_VALUED, flags=_MANAGER_FLAGS, aliases=aliases)

    before = read(args)
    subcommand, *rest = before.rest
    if subcommand != "run":
        raise InvalidSpecError(f"args: `{name} {subcommand}` does not start a server.", f"Use `{name} run`.")

    options = read([*map(str, before.given), *rest])
    argv = options.rest
    if name == "pdm" and argv[0].endswith(".py"):
        argv = ["python3", *argv]

    command = parse_inner(argv)
    return replace(
        command,
        ecosystem="python",
        manager=name,
        python=options.last_value("--python") or command.python,
        directory=options.last_value("--directory") or command.directory,
        project=options.last_value("--project") or ".",
    )


def _parse_tool(options: LauncherOptions) -> Command:
    """Read what `uvx` is to run: a package's executable, an interpreter or, for pipx, a script."""
    first, *rest = options.rest
    python_args = pipx_options.split_arguments("--python-args", options.last_value("--python-args") or "")
    source = options.last_value("--from")

    if not source and (options.has("--path") or first.endswith(".py")):
        _refuse_remote_script(first)
        argv = ("python3", *python_args, first, *rest)
        return Command(argv, script_index=len(python_args) + 1, skip_project=True)
    if python_args:
        raise InvalidSpecError(
            "args: boxd applies --python-args only to a script.",
            "Use Python's variables in `env`, like PYTHONWARNINGS.",
        )

    python = _PYTHON_AS_TOOL.fullmatch(first)
    if python and not source:
        command = parse_interpreter(("python3", *rest), "python", valued={"-W", "-X"}, inline={"-m", "-c"})
        return replace(command, python=python["version"], skip_project=True)

    # Without --from, the program is the package's name, without its extras and its version.
    program = first if source else re.split(r"[^\w.-]", first)[0]
    argv = (program, *rest)
    return Command(argv, script_index=find_script(argv), tool=_as_requirement(source or first), guessed=not source)


def _as_requirement(tool: str) -> str:
    """Turn uvx's `name@1.2` into the `name==1.2` that an installer takes."""
    found = _TOOL_AT_VERSION.fullmatch(tool)
    if not found:
        return tool
    if found["version"] == "latest":
        return found["name"]
    return f"{found['name']}=={found['version']}"


def _parse_uv_run(args: list[str], parse_inner: ParseCommand) -> Command:
    options = read_uv_options("uv run", args, valued=uv_options.RUN_VALUED, flags=uv_options.RUN_FLAGS)
    argv = options.rest
    if options.has("--module"):
        argv = ["python3", "-m", *argv]
    elif argv[0].endswith((".py", ".pyw")) or options.has("--script"):
        _refuse_remote_script(argv[0])
        argv = ["python3", *argv]

    # Only uv's own --python chooses the version here.
    inner = replace(parse_inner(argv), python=None)
    return replace(
        _with_uv_options(inner, options, file_options={"--config-file"}),
        requirement_files=options.values("--with-requirements"),
        uv_run=options.words(uv_options.FOR_THE_SYNC),
        skip_project=options.has("--no-project"),
    )


def _with_uv_options(command: Command, options: LauncherOptions, file_options: set[str]) -> Command:
    """Add to a command the options that `uvx` and `uv run` have in common."""
    return replace(
        command,
        ecosystem="python",
        packages=_listed_in(options, "--with"),
        editables=_listed_in(options, "--with-editable"),
        installer_options=options.words(uv_options.FOR_THE_INSTALLER),
        file_options=tuple(_check_is_local(option) for option in options.given if option.name in file_options),
        env_files=() if options.has("--no-env-file") else options.values("--env-file"),
        python=options.last_value("--python") or command.python,
        directory=options.last_value("--directory"),
        project=options.last_value("--project"),
    )


def _listed_in(options: LauncherOptions, name: str) -> tuple[str, ...]:
    """Return the packages that an option names. It may be repeated, and may list several."""
    packages = []
    for value in options.values(name):
        packages += [package.strip() for package in _COMMA_BETWEEN_PACKAGES.split(value)]
    return tuple(packages)


def _check_is_local(option: LauncherOption) -> LauncherOption:
    if not option.value or "://" in option.value:
        raise InvalidSpecError(
            f"args: {option.name} must name a file on this machine.", "Save the file, and give its path."
        )
    return option


def _refuse_remote_script(script: str) -> None:
    if "://" in script:
        raise InvalidSpecError("args: boxd does not run a script from an address.", "Save the script, and run that.")
