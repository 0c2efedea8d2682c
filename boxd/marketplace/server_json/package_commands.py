"""Makes the command line that runs an npm or a PyPI package of a `server.json`, at exactly its version.

The line is built from checked names. No word of the entry stands before the package unless it was read here.
"""

import re
import sys
from dataclasses import dataclass, field

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from boxd.commandline.node_launchers import npm_name
from boxd.commandline.parsing import parse_command
from boxd.errors import InvalidSpecError
from boxd.marketplace.entries.checks import quoted, refusal
from boxd.marketplace.server_json.fields import PackageFields, SettingFields
from boxd.marketplace.server_json.runtime_arguments import RuntimeArguments, fixed_word

_NPM_NAME = re.compile(r"(?:@[A-Za-z0-9][\w.-]{0,100}/[\w][\w.-]{0,100}|[A-Za-z0-9][\w.-]{0,213})", re.ASCII)
_NPM_VERSION = re.compile(
    r"\d{1,15}\.\d{1,15}\.\d{1,15}(?:-[0-9A-Za-z.-]{1,100})?(?:\+[0-9A-Za-z.-]{1,100})?", re.ASCII
)
# Installers take a word with such an ending for a file.
_FILE_ENDING = re.compile(r"(?i)\.(?:tgz|tar|gz|bz2|xz|zst|zip|whl)$")
_PROGRAM_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,100}", re.ASCII)
# A sandbox has these whatever is installed, and each runs the code that its arguments hold.
_INTERPRETER = re.compile(r"(?:a|ba|da|k|z)?sh|env|node(?:js)?|np[mx]|python[\d.]*|pip\d?|uvx?|perl|m?awk|git|find|sed")
_PYTHON_RELEASE = re.compile(r"3\.\d{1,2}", re.ASCII)
_RELATIVE_SCRIPT = re.compile(r"[\w.][\w./-]*\.[cm]?js")
_MAX_REQUIREMENT_CHARS = 200


@dataclass
class PackageCommand:
    """How a package is started."""

    launcher: str
    name: str
    version: str
    # The launcher's arguments, up to and with the package or its program.
    words: list[str] = field(default_factory=list)
    # What follows those, for the server itself.
    arguments: list[SettingFields] = field(default_factory=list)


def read_npm_command(package: PackageFields) -> PackageCommand:
    """Return the `npx` line of a package. Raises InvalidSpecError if boxd does not run it."""
    name = package.identifier
    if not _NPM_NAME.fullmatch(name):
        raise refusal(f"{quoted(name)} is not the name of an npm package.")
    version = package.version.removeprefix("v")
    if not _NPM_VERSION.fullmatch(version) or _FILE_ENDING.search(version):
        raise inexact_version_error(package.version)

    command = PackageCommand("npx", name, version)
    given = RuntimeArguments(package.runtime_arguments)
    names_program = False
    program = None
    while given:
        word = given.next_word
        if word in ("-p", "--package"):
            _check_is_the_package(npm_name(given.take_fixed_value()) == name, word)
            names_program = True
        elif names_program and not program and _is_plain_word(word) and npm_name(word) != name:
            program = _checked_program(fixed_word(given.take()), name)
        else:
            _read_other_argument(command, given)

    command.arguments += _without_repeated_package(command, package.package_arguments)
    # That is the file for `node` to run, and the package's executable runs it already.
    if package.runtime_hint in ("node", "bun") and _RELATIVE_SCRIPT.fullmatch(_first_word(command.arguments)):
        del command.arguments[0]
    pinned = f"{name}@{version}"
    command.words = ["-y", "--package", pinned, program] if program else ["-y", pinned]
    return command


def read_pypi_command(package: PackageFields) -> PackageCommand:
    """Return the `uvx` line of a package. Raises InvalidSpecError if boxd does not run it."""
    named = _plain_requirement(package.identifier)
    if named.specifier:
        raise refusal(f"{quoted(package.identifier)} is not the name of a Python package.")

    command = PackageCommand("uvx", named.name, _exact_python_version(package.version))
    given = RuntimeArguments(package.runtime_arguments)
    extras = set(named.extras)
    names_program = False
    program: list[str] = []
    while given:
        word = given.next_word
        if word in ("--from", "--spec"):
            source = _plain_requirement(re.sub(r"@[\w.]+$", "", given.take_fixed_value()))
            _check_is_the_package(canonicalize_name(source.name) == canonicalize_name(named.name), word)
            extras |= source.extras
            names_program = True
        elif word in ("--with", "-w"):
            command.words += ["--with", str(_plain_requirement(given.take_fixed_value()))]
        elif word in ("--python", "-p"):
            command.words += ["--python", _checked_python(given.take_fixed_value())]
        elif word == "-m":
            program = ["python", "-m", _checked_program(given.take_fixed_value(), named.name)]
        elif names_program and not program and _is_plain_word(word) and word not in ("python", "python3"):
            program = [_checked_program(fixed_word(given.take()), named.name)]
        else:
            _read_other_argument(command, given)

    arguments = package.package_arguments
    if package.runtime_hint.startswith("python") and _first_word(arguments) == "-m":
        rest = RuntimeArguments(arguments)
        program = ["python", "-m", _checked_program(rest.take_fixed_value(), named.name)]
        arguments = rest.take_all()
    command.arguments += _without_repeated_package(command, arguments)

    listed_extras = f"[{','.join(sorted(extras))}]" if extras else ""
    pinned = f"{named.name}{listed_extras}=={command.version}"
    # Without --from, boxd finds the package's executable even if it has another name.
    command.words += [pinned] if program in ([], [named.name]) else ["--from", pinned, *program]
    return command


def inexact_version_error(version: str) -> InvalidSpecError:
    """Return the error for a version that could mean other code tomorrow, or that is no version at all."""
    if not version:
        return refusal("It names no version, and boxd installs only an exact one.")
    return refusal(f"Its version {quoted(version)} is not an exact one, and boxd installs only that.")


def _read_other_argument(command: PackageCommand, given: RuntimeArguments) -> None:
    """Read a runtime argument that does not choose what is installed.

    Entries put the server's own arguments there too. Those go after the package, where the launcher does not read them.
    """
    word = given.next_word
    launcher = command.launcher
    is_first = not command.arguments
    if is_first and (word in ("--", launcher, "python", "python3") or _is_the_package(command, word)):
        given.take()
    elif not is_first or not word.startswith("-"):
        command.arguments.append(given.take())
    elif _has_no_effect(launcher, word):
        given.take()
    elif _has_no_effect(launcher, word, "value"):
        given.take_value()
    elif _is_option_of(launcher, word):
        raise refusal(f"It gives {launcher} the option {quoted(word)}, which only you may give.")
    else:
        command.arguments.append(given.take())


def _has_no_effect(launcher: str, *option: str) -> bool:
    """Tell whether the launcher has this option, and installs and runs the same with it as without it."""
    try:
        return parse_command([launcher, *option, "server"]) == parse_command([launcher, "server"])
    except InvalidSpecError:
        return False


def _is_option_of(launcher: str, option: str) -> bool:
    try:
        parse_command([launcher, option, "value", "server"])
    except InvalidSpecError:
        return False
    return True


def _without_repeated_package(command: PackageCommand, arguments: list[SettingFields]) -> list[SettingFields]:
    """Remove the start of a whole command line, such as `-y NAME`, from the arguments for the server."""
    for index, setting in enumerate(arguments):
        word = fixed_word(setting)
        if _is_the_package(command, word):
            return arguments[index + 1 :]
        if word not in (command.launcher, "-y", "--yes"):
            break
    return arguments


def _is_the_package(command: PackageCommand, word: str) -> bool:
    name = npm_name(word) if command.launcher == "npx" else re.split(r"[@=]", word)[0]
    return name == command.name


def _first_word(arguments: list[SettingFields]) -> str:
    return fixed_word(arguments[0]) if arguments else ""


def _is_plain_word(word: str) -> bool:
    return bool(word) and not word.startswith("-")


def _check_is_the_package(is_the_same: bool, option: str) -> None:
    if not is_the_same:
        raise refusal(f"Its {option} installs another package than the one that it names.")


def _checked_program(program: str, package: str) -> str:
    """Return the name of an executable or a module, if it may be the package's own.

    What a package has is known only once it is installed, and by then any program of the sandbox would be found too.
    """
    # Only whole words count, or `timeout` would pass for a program of mcp-server-time, and run any other.
    shares_a_word = not set(_words_of(program)).isdisjoint(_words_of(package))
    is_run_together = _words_of(program) == ["".join(_words_of(package))]
    is_related = shares_a_word or is_run_together or re.search("(?i)mcp|server", program)
    is_always_there = _INTERPRETER.fullmatch(program) or program.partition(".")[0] in sys.stdlib_module_names
    if not _PROGRAM_NAME.fullmatch(program) or is_always_there or not is_related:
        raise refusal(f"It runs {quoted(program)}, which does not look like a program of its package.")
    return program


def _words_of(name: str) -> list[str]:
    return re.findall("[a-z0-9]+", name.lower())


def _checked_python(release: str) -> str:
    if not _PYTHON_RELEASE.fullmatch(release):
        raise refusal(f"It asks for the Python {quoted(release)}, which is not a release like '3.12'.")
    return release


def _plain_requirement(text: str) -> Requirement:
    """Read a requirement that only an index can meet."""
    error = refusal(
        f"{quoted(text)} is not the name of a Python package. An entry cannot install from a URL or a path."
    )
    if len(text) > _MAX_REQUIREMENT_CHARS or not re.fullmatch(r"[\w.,<>=!~*\[\] -]+", text, re.ASCII):
        raise error
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        raise error from None
    if _FILE_ENDING.search(requirement.name) or _FILE_ENDING.search(text.strip()):
        raise error
    return requirement


def _exact_python_version(text: str) -> str:
    try:
        version = Version(text[:_MAX_REQUIREMENT_CHARS])
    except InvalidVersion:
        raise inexact_version_error(text) from None
    if len(text) > _MAX_REQUIREMENT_CHARS or _FILE_ENDING.search(str(version)) or str(version).endswith(".py"):
        raise inexact_version_error(text)
    return str(version)
