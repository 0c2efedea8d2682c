"""What a lock file is read into, and the choice of which of its packages to install."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from packaging.markers import Marker
from packaging.utils import canonicalize_name

# What Python says of itself, under the names that environment markers use.
MarkerValues = Mapping[str, str]

# Both installers check these. Some lock files have only MD5, which proves nothing.
STRONG_HASH = re.compile(r"sha(?:256|384|512):[0-9a-fA-F]+")
_CONDITION_ON_AN_EXTRA = re.compile(r"""\bextra\s*(?P<operator>[=!]=)\s*["'](?P<name>[^"']*)["']""")


class StaleLockError(Exception):
    """A lock file no longer matches the manifest that it was made from."""


@dataclass(frozen=True)
class LockedPackage:
    """One package to install. It comes from its `path` or its `url` if it has one, and otherwise from an index."""

    name: str
    version: str | None = None
    # The address of the index. None stands for the usual ones.
    index: str | None = None
    # What the project calls that index. uv finds a login by this name.
    index_name: str | None = None
    # An archive, or a repository like "git+https://host/name@commit".
    url: str | None = None
    # A directory or an archive, relative to the lock file.
    path: str | None = None
    # Each is like "sha256:DIGITS", and is that of one of its files.
    hashes: tuple[str, ...] = ()


@dataclass(frozen=True)
class GroupChoice:
    """The groups and the extras to install. They are written as the options of `uv sync`, like "--extra=cli"."""

    options: tuple[str, ...]

    def extras(self, available: Iterable[str]) -> set[str]:
        """Return those to install of a project's extras."""
        known = normal_names(available)
        chosen = known if "--all-extras" in self.options else self._named("--extra", known)
        return chosen - self._named("--no-extra", known)

    def groups(self, available: Iterable[str], usual: Iterable[str]) -> set[str]:
        """Return those to install of a project's groups. `usual` are the ones that its own tool installs unasked."""
        known = normal_names(available)
        chosen = self._named("--group", known) | self._named("--only-group", known)
        if "--all-groups" in self.options:
            chosen |= known
        if self.has_main_dependencies and "--no-default-groups" not in self.options:
            chosen |= normal_names(usual)
        if "--dev" in self.options or "--only-dev" in self.options:
            chosen |= known & {"dev"}
        if "--no-dev" in self.options:
            chosen.discard("dev")
        return chosen - self._named("--no-group", known)

    @property
    def has_main_dependencies(self) -> bool:
        """Whether the project's own dependencies are wanted, and not only some groups."""
        return not any(option.startswith("--only-") for option in self.options)

    def _named(self, option: str, known: Collection[str]) -> set[str]:
        values = [word.partition("=")[2] for word in self.options if word.startswith(f"{option}=")]
        names = normal_names(name for value in values for name in value.split(","))
        unknown = names.difference(known)
        if unknown:
            raise ValueError(f"it has no {min(unknown)!r}, which {option} names")
        return names


def normal_names(names: Iterable[str]) -> set[str]:
    """Return the names of packages, groups or extras in the form in which they are compared."""
    return {canonicalize_name(name) for name in names}


def marker_holds(marker: str | None, values: MarkerValues, extras: Collection[str] = ()) -> bool:
    """Tell whether an environment marker is true with these extras. A missing marker is always true."""
    if not marker:
        return True

    # A marker may ask for several extras at once, while the library knows only one at a time. So each condition on an
    # extra is replaced by one that has the same truth everywhere.
    def settle(condition: re.Match[str]) -> str:
        is_chosen = canonicalize_name(condition["name"]) in extras
        is_true = is_chosen == (condition["operator"] == "==")
        return 'os_name != ""' if is_true else 'os_name == ""'

    return Marker(_CONDITION_ON_AN_EXTRA.sub(settle, marker)).evaluate(dict(values))


def git_url(repository: str, commit: str, subdirectory: str | None) -> str:
    """Return the address of one commit, as an installer takes it."""
    if "://" not in repository:
        # This is git's short form, like git@example.com:owner/name.
        repository = "ssh://" + repository.replace(":", "/", 1)
    return with_subdirectory(f"git+{repository.removeprefix('git+')}@{commit}", subdirectory)


def with_subdirectory(url: str, subdirectory: str | None) -> str:
    """Return the address of a package that may lie below the top of its archive or repository."""
    return f"{url}#subdirectory={subdirectory}" if subdirectory else url
