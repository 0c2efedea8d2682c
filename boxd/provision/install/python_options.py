"""Merges the restrictions that a command's options make with those of the settings. A command can lift none."""

from collections.abc import Sequence
from dataclasses import replace

from boxd.errors import InstallFailedError
from boxd.provision.install.python_settings import ALL_PACKAGES, PythonSettings

# uv's two installers and pip each spell these differently, so they reach an installer by way of the settings.
RESTRICTION_OPTIONS = ("--no-index", "--no-build", "--no-build-package", "--no-binary", "--no-binary-package")


def add_command_restrictions(settings: PythonSettings, options: Sequence[str]) -> PythonSettings:
    """Return the settings with the command's restrictions. Each of `options` is like "--no-build-package=NAME"."""
    only_binary = _packages_of("--no-build", options)
    no_binary = _packages_of("--no-binary", options)
    if no_binary and settings.only_binary:
        raise _would_lift_error("--no-binary", "forbid building packages")
    if settings.cutoffs and any(option.startswith("--exclude-newer-package=") for option in options):
        raise _would_lift_error("--exclude-newer-package", "have a cutoff date for all packages")

    return replace(
        settings,
        no_index=settings.no_index or "--no-index" in options,
        only_binary=settings.only_binary + only_binary,
        no_binary=settings.no_binary + no_binary,
    )


def _packages_of(flag: str, options: Sequence[str]) -> list[str]:
    """Return the packages that a flag applies to: all of them, or those that its form for one package names."""
    if flag in options:
        return [ALL_PACKAGES]
    prefix = f"{flag}-package="
    values = [option.removeprefix(prefix) for option in options if option.startswith(prefix)]
    # pip's :none: would empty the list, and so cancel what the settings have put there.
    return [name for name in " ".join(values).replace(",", " ").split() if name != ":none:"]


def _would_lift_error(option: str, restriction: str) -> InstallFailedError:
    return InstallFailedError(
        f"The command has {option}, but the installer's settings {restriction}, and a server cannot lift that.",
        "Remove the option, or change those settings.",
    )
