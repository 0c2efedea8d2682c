"""The options that only `pipx run` has. That command is read as `uvx`, so they are translated into uv's."""

import shlex

from boxd.commandline.launcher_options import LauncherOption, LauncherOptions, read_options
from boxd.errors import InvalidSpecError

ALIASES = {"--spec": "--from", "-e": "--editable"}
# Apart from --pip-args, --cooldown, --python-args and --path, these have no effect here.
VALUED = {"--pip-args", "--cooldown", "--python-args", "--backend", "--fetch-python"}
FLAGS = {
    *("--path", "--system-site-packages", "--skip-maintenance", "--global", "--no-path-check"),
    "--fetch-missing-python",
}

_PIP_ALIASES = {
    "-i": "--index-url",
    "-f": "--find-links",
    "--trusted-host": "--allow-insecure-host",
    "-c": "--constraints",
    "--constraint": "--constraints",
    "-U": "--upgrade",
    "--only-binary": "--no-build-package",
    "--no-binary": "--no-binary-package",
}
_PIP_VALUED = {
    *("--index-url", "--extra-index-url", "--find-links", "--allow-insecure-host", "--constraints"),
    *("--no-build-package", "--no-binary-package"),
}
_PIP_FLAGS = {"--pre", "--no-index", "--no-build-isolation", "--upgrade", "--no-cache-dir", "-q", "--quiet"}


def translate_for_uv(options: LauncherOptions) -> LauncherOptions:
    """Return the same options, with uv's in the place of those of pipx that decide what is installed."""
    translated = []
    for option in options.given:
        if option.name == "--pip-args":
            translated += _read_pip_args(option.value or "")
        elif option.name == "--cooldown":
            translated += _cutoff_for(option.value or "")
        else:
            translated.append(option)
    return LauncherOptions(translated, options.rest)


def split_arguments(option: str, text: str) -> list[str]:
    """Split the value of an option that holds the arguments of another program."""
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InvalidSpecError(f"args: {option} cannot be split: {str(error).lower()}.", "Correct it.") from None


def _read_pip_args(text: str) -> list[LauncherOption]:
    # The reader expects a program after the options, for which the empty word stands.
    words = [*split_arguments("--pip-args", text), ""]
    options = read_options("pipx run --pip-args", words, valued=_PIP_VALUED, flags=_PIP_FLAGS, aliases=_PIP_ALIASES)
    if options.rest != [""]:
        raise InvalidSpecError("args: --pip-args may hold only options of pip.", "Name further packages with --with.")
    return options.given


def _cutoff_for(days: str) -> list[LauncherOption]:
    if not (days.isascii() and days.isdigit()):
        raise InvalidSpecError("args: --cooldown takes a number of days.", "Correct it.")
    return [LauncherOption("--exclude-newer", f"{days} days")] if days.strip("0") else []
