"""Finds the Python indexes that a project's manifests name. This module does no I/O."""

import posixpath
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeGuard

from boxd.provision.install.manifests import as_strings, as_tables, get_table
from boxd.provision.install.requirements import decode_manifest

# The manifest that boxd makes from a script's `# /// script` header.
HEADER_FILE = "boxd-script-header.py"

# A line of a requirements file that names an index.
_INDEX_LINE = re.compile(
    r"""^(?P<option>-i|--index-url|--extra-index-url)[= \t]*["']?(?P<url>https?://[^\s"']+)""", re.MULTILINE
)
# The names that uv accepts for an index.
_INDEX_NAME = re.compile(r"[\w.-]+", re.ASCII)

# How a manifest names an index:
#   "table"        in one of uv's [[index]] tables
#   "option"       in an option like pip's, such as index-url
#   "pip section"  in such an option under uv's [pip]
#   "source"       in a source of Poetry or PDM
IndexForm = Literal["table", "option", "pip section", "source"]


@dataclass(frozen=True)
class ProjectIndex:
    """An index that one of the project's manifests names."""

    url: str
    # The path of that manifest in the project.
    path: str
    form: IndexForm
    # Whether it replaces the public index. If not, it is an extra one.
    is_default: bool
    # uv finds an index's login by its name.
    name: str | None = None
    # Whether it is one page of links to files, with no page for each package.
    is_flat: bool = False
    # Whether it is meant to serve only some of the packages.
    is_partial: bool = False

    @property
    def is_unknown_to_pip(self) -> bool:
        """Whether pip would miss this index, because it reads indexes only from requirements files."""
        return self.path.endswith((".toml", ".py"))


def project_indexes(manifests: Mapping[str, bytes]) -> list[ProjectIndex]:
    """Return every index that these manifests name. The key of a manifest is its path in the project."""
    indexes: list[ProjectIndex] = []
    for path, content in manifests.items():
        name = posixpath.basename(path)
        if name == HEADER_FILE:
            indexes += _indexes_in_toml(_toml_in_header(decode_manifest(content)), path)
        elif name in ("pyproject.toml", "uv.toml"):
            indexes += _indexes_in_toml(decode_manifest(content), path)
        elif name.endswith((".toml", ".txt", ".in")):
            indexes += _indexes_in_requirements(decode_manifest(content), path)
    return indexes


def indexes_for_uv(settings: dict[str, Any], path: str) -> Iterator[ProjectIndex]:
    """Yield the indexes in uv's settings, which are a whole uv.toml or the table [tool.uv]."""
    for entry in as_tables(settings.get("index")):
        yield ProjectIndex(
            str(entry.get("url")),
            path,
            form="table",
            is_default=entry.get("default") is True,
            name=_index_name(entry),
            is_flat=entry.get("format") == "flat",
        )
    yield from _indexes_in_options(settings, path, form="option")
    yield from _indexes_in_options(get_table(settings, "pip"), path, form="pip section")


def index_settings_in(pyproject: bytes) -> dict[str, Any]:
    """Return what [tool.uv] says about indexes, in the shape of a uv.toml.

    Explicit indexes are left out, since they serve only the project's own dependencies.
    """
    try:
        document = tomllib.loads(decode_manifest(pyproject))
    except (tomllib.TOMLDecodeError, RecursionError):
        return {}

    uv_settings = get_table(document, "tool", "uv")
    settings = {key: uv_settings.get(key) for key in ("index-url", "extra-index-url", "index-strategy")}
    settings["index"] = [entry for entry in as_tables(uv_settings.get("index")) if not entry.get("explicit")]
    return {key: value for key, value in settings.items() if value}


def comparable_url(url: str) -> str:
    """Return an address without its login and its last slash, for telling whether two name the same index."""
    return re.sub(r"://[^/]*@", "://", url).rstrip("/")


def is_index_name(name: object) -> TypeGuard[str]:
    """Tell whether uv would accept this as the name of an index."""
    return isinstance(name, str) and bool(_INDEX_NAME.fullmatch(name))


def _toml_in_header(header: str) -> str:
    """Return the TOML between the first and the last line of a script's header."""
    inner_lines = header.splitlines()[1:-1]
    return "\n".join(line.removeprefix("# ") for line in inner_lines)


def _indexes_in_requirements(text: str, path: str) -> Iterator[ProjectIndex]:
    for line in _INDEX_LINE.finditer(text):
        yield ProjectIndex(line["url"], path, form="option", is_default=line["option"] != "--extra-index-url")


def _indexes_in_toml(text: str, path: str) -> Iterator[ProjectIndex]:
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        # uv would take no index from this file either.
        return

    is_uv_toml = posixpath.basename(path) == "uv.toml"
    uv_settings = document if is_uv_toml else get_table(document, "tool", "uv")
    yield from indexes_for_uv(uv_settings, path)
    yield from _poetry_sources(get_table(document, "tool", "poetry"), path)
    yield from _pdm_sources(get_table(document, "tool", "pdm"), path)


def _indexes_in_options(section: dict[str, Any], path: str, form: IndexForm) -> Iterator[ProjectIndex]:
    for url in as_strings(section.get("index-url")):
        yield ProjectIndex(url, path, form, is_default=True)
    for url in as_strings(section.get("extra-index-url")):
        yield ProjectIndex(url, path, form, is_default=False)


def _poetry_sources(settings: dict[str, Any], path: str) -> Iterator[ProjectIndex]:
    """Yield the sources that Poetry asks before the public index: the primary ones, and those a dependency names."""
    named_by_dependencies = []
    for dependency in get_table(settings, "dependencies").values():
        # A dependency is a list of tables where it differs between platforms.
        for variant in (get_table(dependency), *as_tables(dependency)):
            named_by_dependencies.append(variant.get("source"))

    for entry in as_tables(settings.get("source")):
        if "url" not in entry:
            continue
        is_primary = entry.get("priority", "primary") in ("primary", "default")
        if is_primary or entry.get("name") in named_by_dependencies:
            yield ProjectIndex(
                str(entry["url"]),
                path,
                form="source",
                is_default=False,
                name=_index_name(entry),
                is_partial=not is_primary,
            )


def _pdm_sources(settings: dict[str, Any], path: str) -> Iterator[ProjectIndex]:
    for entry in as_tables(settings.get("source")):
        if "url" not in entry or entry.get("type", "index") != "index":
            continue
        yield ProjectIndex(
            str(entry["url"]),
            path,
            form="source",
            # PDM lets a source of this name replace the public index.
            is_default=entry.get("name") == "pypi",
            name=_index_name(entry),
            is_partial=bool(entry.get("include_packages") or entry.get("exclude_packages")),
        )


def _index_name(entry: dict[str, Any]) -> str | None:
    """Return the name in an index's table, or None if it has none that uv would accept."""
    name = entry.get("name")
    return name if is_index_name(name) else None
