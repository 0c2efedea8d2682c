"""The settings of a Python install, and the variables and files that pass them on to uv and pip."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import tomlkit

from boxd.errors import BoxdError
from boxd.provision.install.sources import SettingsSource

# In a list of packages, this stands for every package. It is pip's spelling.
ALL_PACKAGES = ":all:"


@dataclass(frozen=True)
class Index:
    """A place that Python packages come from."""

    url: str = field(repr=False)
    # uv finds an index's login by this name.
    name: str | None
    # The variable or the file that names the index, as a message should call it.
    named_by: str
    source: SettingsSource
    # Whether it is written as for pip. pip prefers no index to another, while uv takes the first that has a package.
    is_pip_style: bool
    # Those of its keys in a uv.toml that no variable can express.
    options: Mapping[str, object] = field(default_factory=dict)
    # For an extra index. uv puts a project's indexes after those in variables, and before those in the user's files.
    ranks_below_the_project: bool = False

    @property
    def for_uv(self) -> str:
        """The index as uv's variables write it: an address, or NAME=ADDRESS."""
        return f"{self.name}={self.url}" if self.name else self.url

    @property
    def must_win(self) -> bool:
        """Whether, as an extra index, its packages must come before the default index's."""
        return self.source.is_from_spec or not self.is_pip_style

    @property
    def is_remote(self) -> bool:
        """Whether it is reached over the network, and is not a directory on the host."""
        return self.url.lower().startswith(("http://", "https://"))


@dataclass
class PythonSettings:
    """The settings of one Python install, from all sources. What was set for uv or for pip holds for both."""

    # The index that replaces the public one, if any does.
    default: Index | None
    # The indexes that are asked before the default one, in order.
    extras: list[Index]
    # Pages of links to files, as --find-links names them.
    links: list[Index]
    # The hosts whose certificates are not checked.
    insecure_hosts: list[str]
    no_index: bool
    require_hashes: bool
    # The cutoff of each source that has one. The earliest applies.
    cutoffs: list[str]
    # Entries like NAME=DATE, which replace the cutoff for one package.
    package_cutoffs: list[str]
    # The packages that must not be built, and those that must be. Each list holds names, or ALL_PACKAGES.
    only_binary: list[str]
    no_binary: list[str]
    # The text of each constraints file.
    constraints: list[str]
    # The variables that uv gets as they were written, which include the logins of named indexes.
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    # The text of the installer's .netrc.
    netrc: str = field(default="", repr=False)
    # The passwords in `netrc`, which are masked in the installer's output.
    secrets: set[str] = field(default_factory=set, repr=False)
    # Lines for the install's log.
    notes: list[str] = field(default_factory=list)
    # Why the settings cannot be followed. These are raised only if something is to be installed for Python.
    problems: list[BoxdError] = field(default_factory=list)

    @property
    def indexes(self) -> list[Index]:
        """Every index: the default one, the extra ones and the pages of links."""
        default = [self.default] if self.default else []
        return default + self.extras + self.links

    def variables_without_files(self) -> dict[str, str]:
        """Return the variables that name the indexes, for code that does not get `files`."""
        return self._index_variables(uv_extras=[index for index in self.extras if not index.options])

    def variables_with_files(self) -> dict[str, str]:
        """Return the variables that name the indexes, for an installer that also gets `files`."""
        return self._index_variables(uv_extras=[index for index in self.extras if not self._needs_uv_toml(index)])

    def files(self) -> dict[str, str]:
        """Return the files for the installer's HOME, by their paths in it."""
        files = {}
        if self.netrc:
            files[".netrc"] = self.netrc

        tables = [self._uv_toml_table(index) for index in self.indexes if self._needs_uv_toml(index)]
        if tables:
            files[".config/uv/uv.toml"] = tomlkit.dumps({"index": tables})
        return files

    def _index_variables(self, uv_extras: Sequence[Index]) -> dict[str, str]:
        env = {}
        if self.default:
            if not self.default.options:
                env["UV_DEFAULT_INDEX"] = self.default.for_uv
            env["PIP_INDEX_URL"] = self.default.url

        env["UV_INDEX"] = " ".join(index.for_uv for index in uv_extras)
        env["PIP_EXTRA_INDEX_URL"] = " ".join(index.url for index in self.extras)
        env["UV_FIND_LINKS"] = ",".join(index.url for index in self.links)
        env["PIP_FIND_LINKS"] = " ".join(index.url for index in self.links)
        env["UV_INSECURE_HOST"] = " ".join(self.insecure_hosts)
        env["PIP_TRUSTED_HOST"] = " ".join(self.insecure_hosts)
        return {name: value for name, value in env.items() if value}

    def _needs_uv_toml(self, index: Index) -> bool:
        """Tell whether uv must get this index in a file.

        A variable cannot hold an index's options, and would rank the index above those of the project.
        """
        if index.options:
            return True
        return index.ranks_below_the_project and index in self.extras

    def _uv_toml_table(self, index: Index) -> dict[str, object]:
        table: dict[str, object] = {}
        if index.name:
            table["name"] = index.name
        table["url"] = index.url
        table["default"] = index is self.default
        table.update(index.options)
        return table
