"""The options of `uv run` and `uvx`, sorted by what boxd does with them, and a reader for uv's way to write them.

In the names here, a "valued" option takes a value, and a flag takes none.
"""

from collections.abc import Mapping, Sequence

from boxd.commandline.launcher_options import LauncherOptions, read_options
from boxd.errors import InvalidSpecError

ALIASES = {
    "-w": "--with",
    "-p": "--python",
    "-i": "--index-url",
    "-f": "--find-links",
    "-m": "--module",
    "-c": "--constraints",
    "--constraint": "--constraints",
    "--override": "--overrides",
    "-b": "--build-constraints",
    "--build-constraint": "--build-constraints",
    "-C": "--config-setting",
    "--config-settings": "--config-setting",
    "--trusted-host": "--allow-insecure-host",
    "-U": "--upgrade",
    "-P": "--upgrade-package",
    "-s": "--script",
    "--gui-script": "--script",
    "--no-workspace": "--no-project",
    "--no_workspace": "--no-project",
}

# These are passed on to the installer.
_INSTALLER_VALUED = {
    *("--index", "--default-index", "--index-url", "--extra-index-url", "--find-links", "--index-strategy"),
    *("--prerelease", "--prerelease-package", "--resolution", "--fork-strategy", "--allow-insecure-host"),
    *("--exclude-newer", "--exclude-newer-package", "--no-sources-package", "--torch-backend"),
    *("--config-setting", "--config-settings-package", "--no-build-isolation-package"),
    *("--no-build-package", "--no-binary-package"),
}
_INSTALLER_FLAGS = {
    *("--pre", "--no-index", "--no-sources", "--no-build-isolation", "--no-build", "--no-binary"),
    *("--require-build-hashes", "--no-require-build-hashes"),
}
FOR_THE_INSTALLER = _INSTALLER_VALUED | _INSTALLER_FLAGS
# Each of these names a file for the installer.
FILES = {"--constraints", "--build-constraints", "--overrides", "--with-requirements", "--config-file"}

# These choose what `uv run` installs from a project. `uvx` has no lock file, so upgrading means nothing to it.
_UPGRADE_VALUED = {"--upgrade-package", "--upgrade-group"}
_SYNC_VALUED = {"--extra", "--no-extra", "--group", "--no-group", "--only-group", "--package"}
_SYNC_FLAGS = {
    *("--all-extras", "--no-all-extras", "--all-groups", "--no-default-groups", "--all-packages"),
    *("--dev", "--no-dev", "--only-dev", "--frozen", "--locked"),
}
FOR_THE_SYNC = _SYNC_VALUED | _SYNC_FLAGS | _UPGRADE_VALUED | {"--upgrade"}

# These steer uv's output, its caches, its own downloads of Python, or an environment that exists already. boxd installs
# into a new one, with no cache.
_IGNORED_VALUED = {
    *("--color", "--cache-dir", "--link-mode", "--refresh-package", "--reinstall-package", "--no-editable-package"),
    *("--python-preference", "--preview-features", "--preview-feature"),
}
_IGNORED_FLAGS = {
    *("-q", "--quiet", "-v", "--verbose", "--no-progress", "--no-color", "--show-resolution"),
    *("-n", "--no-cache", "--no-cache-dir", "--refresh", "--no-refresh", "--offline", "--no-offline"),
    *("--isolated", "--active", "--no-active", "--no-sync", "--exact", "--inexact", "--no-upgrade"),
    *("--reinstall", "--force-reinstall", "--no-reinstall", "--editable", "--no-editable"),
    *("--compile-bytecode", "--compile", "--no-compile-bytecode", "--no-compile"),
    *("--native-tls", "--no-native-tls", "--system-certs", "--no-system-certs", "--no-config"),
    *("--managed-python", "--no-managed-python", "--no-python-downloads", "--preview", "--no-preview"),
}

# Why each of these cannot be applied, and what to do instead.
_REFUSED = {
    "--python-platform": "A server runs on the sandbox's own platform. Remove the option.",
    "--keyring-provider": "An install has no keyring. Put the login in the index's address, or in ~/.netrc.",
    "--lfs": 'Set UV_GIT_LFS = "1" in `env` under [install] in boxd.toml, and add the package git-lfs.',
    "--help": "It starts no server. Remove the option.",
    "--version": "It starts no server. Remove the option.",
}

COMMON_VALUED = {
    *(_INSTALLER_VALUED | _UPGRADE_VALUED | _IGNORED_VALUED | FILES),
    *("--with", "--with-editable", "--env-file", "--python", "--directory", "--project"),
    *("--python-platform", "--keyring-provider"),
}
COMMON_FLAGS = _INSTALLER_FLAGS | _IGNORED_FLAGS | {"--upgrade", "--no-env-file", "--lfs", "--help", "--version"}
RUN_VALUED = (COMMON_VALUED | _SYNC_VALUED) - {"--constraints", "--build-constraints", "--overrides", "--torch-backend"}
RUN_FLAGS = COMMON_FLAGS | _SYNC_FLAGS | {"--no-project", "--module", "--script"}


def read_uv_options(
    launcher: str, args: Sequence[str], *, valued: set[str], flags: set[str], aliases: dict[str, str] = ALIASES
) -> LauncherOptions:
    """Read the options of uv, or of a launcher that writes them as uv does. Raise for one that cannot be applied."""
    words = _split_short_options(args, valued, aliases)
    options = read_options(launcher, words, valued=valued, flags=flags, aliases=aliases)
    for option in options.given:
        if option.name in _REFUSED and str(option) != "--keyring-provider=disabled":
            raise InvalidSpecError(f"args: boxd cannot apply `{launcher} {option.name}`.", _REFUSED[option.name])
    return options


def _split_short_options(args: Sequence[str], valued: set[str], aliases: Mapping[str, str]) -> list[str]:
    """Give each short option a word of its own, so that `-qp3.12` becomes `-q -p=3.12`. The program's words stay."""
    words = []
    rest = list(args)
    while rest and rest[0].startswith("-") and rest[0] not in ("-", "--"):
        word = rest.pop(0)
        if not word.startswith("--") and len(word) > len("-x"):
            word, tail = word[:2], word[2:]
            if aliases.get(word, word) in valued:
                word += "=" + tail.removeprefix("=")
            else:
                rest.insert(0, f"-{tail}")

        words.append(word)
        if aliases.get(word, word) in valued and rest:
            words.append(rest.pop(0))
    return words + rest
