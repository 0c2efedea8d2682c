"""The types of the `box` options that ask for software: versions of runtimes, system packages and install commands.

Versions and package names end up in commands and in addresses, so each is held to a strict form here.
"""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidatorFunctionWrapHandler, WrapValidator

from boxd.model.base import Text

_MAX_PACKAGES = 100
_MAX_COMMAND_WORDS = 1000
_PYTHON_VERSION = re.compile(r"3\.(0|[1-9][0-9]?)(\.(0|[1-9][0-9]?))?")
_NODE_VERSION = re.compile(r"[1-9][0-9]{0,2}(\.(0|[1-9][0-9]{0,2})){0,2}")
# Debian's rule for names, except that none may end with `-`, which would tell apt to remove that package.
_PACKAGE_NAME = re.compile(r"[a-z0-9][a-z0-9+.-]{0,98}[a-z0-9+]")


def _check_python_version(value: Any) -> str:
    if isinstance(value, float):
        raise ValueError('write the version in quotes, like "3.12", since 3.10 and 3.1 are the same number')
    if not (isinstance(value, str) and _PYTHON_VERSION.fullmatch(value)):
        raise ValueError(f"{value!r} is not a version of Python like '3.12' or '3.12.4'")
    return value


def _check_node_version(value: Any) -> str:
    if isinstance(value, float):
        raise ValueError('write the version in quotes, like "22.11", since 22.10 and 22.1 are the same number')
    # Node itself prints its version with a leading `v`.
    version = str(value).removeprefix("v")
    if not _NODE_VERSION.fullmatch(version):
        raise ValueError(f"{value!r} is not a version of Node like '22' or '22.11.0'")
    return version


def _check_package_name(name: str) -> str:
    if not _PACKAGE_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not the name of a Debian package, like 'pandoc' or 'libpq5'")
    return name


def _check_install_command(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    words = [value] if isinstance(value, str) else value
    is_well_formed = isinstance(words, list) and all(isinstance(word, str) for word in words)
    if not (is_well_formed and words and words[0].strip()):
        raise ValueError("must be a shell line like 'npm run build', or a list of words like ['make', 'all']")
    if len(words) > _MAX_COMMAND_WORDS:
        raise ValueError(f"may have up to {_MAX_COMMAND_WORDS} words")
    return validate(value)


PythonVersion = Annotated[str, BeforeValidator(_check_python_version)]
NodeVersion = Annotated[str, BeforeValidator(_check_node_version)]
PackageNames = Annotated[list[Annotated[str, AfterValidator(_check_package_name)]], Field(max_length=_MAX_PACKAGES)]
# A line for the sandbox's `sh`, or a program and its arguments.
InstallCommand = Annotated[Text | list[Text], WrapValidator(_check_install_command)]


def command_words(command: str | list[str] | None) -> tuple[str, ...] | None:
    """Return the program and the arguments that run an `InstallCommand`, or None if there is no command."""
    if command is None:
        return None
    if isinstance(command, str):
        return "sh", "-c", command
    return tuple(command)
