"""Finds the Python indexes that a project's own files name. Free of I/O."""

import contextlib
import posixpath
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from boxd.provision.install.manifests import field as table
from boxd.provision.install.manifests import strings, tables
from boxd.provision.install.requirements import text_of

# The manifest that holds a script's header.
HEADER_FILE = "boxd-script-header.py"
_OPTION = re.compile(r"""^(?P<option>-i|--index-url|--extra-index-url)[= \t]*["']?(?P<url>https?://[^\s"']+)""", re.M)

# Where an index is written: in one of uv's [[index]] tables, in an option like pip's, in such an option under [pip],
# or in a source of Poetry or PDM.
Form = Literal["table", "option", "pip section", "source"]


@dataclass(frozen=True)
class ProjectIndex:
    """An index, and the manifest that names it."""

    url: str
    path: str
    form: Form
    is_default: bool
    # uv finds an index's login by its name.
    name: str | None = None
    # A page of links to files, with no page for each package.
    is_flat: bool = False
    # Whether it is meant to serve some of the packages alone.
    is_partial: bool = False

    @property
    def is_unknown_to_pip(self) -> bool:
        return self.path.endswith((".toml", ".py"))


def project_indexes(manifests: Mapping[str, bytes]) -> list[ProjectIndex]:
    found: list[ProjectIndex] = []
    for path, content in manifests.items():
        name = posixpath.basename(path)
        text = text_of(content) if name.endswith((".toml", ".txt", ".in", HEADER_FILE)) else ""
        if name == HEADER_FILE:
            text = "\n".join(line.removeprefix("# ") for line in text.splitlines()[1:-1])
        if name in ("pyproject.toml", "uv.toml", HEADER_FILE):
            with contextlib.suppress(tomllib.TOMLDecodeError):  # uv would take no index from it either.
                document = tomllib.loads(text)
                found += indexes_for_uv(document if name == "uv.toml" else table(document, "tool", "uv"), path)
                found += _sources_of_poetry(table(document, "tool", "poetry"), path)
                found += _sources_of_pdm(table(document, "tool", "pdm"), path)
        else:
            for line in _OPTION.finditer(text):
                is_default = line["option"] != "--extra-index-url"
                found.append(ProjectIndex(line["url"], path, "option", is_default))
    return found


def indexes_for_uv(settings: dict[str, Any], path: str) -> Iterator[ProjectIndex]:
    for entry in tables(settings.get("index")):
        is_default = entry.get("default") is True
        is_flat = entry.get("format") == "flat"
        yield ProjectIndex(str(entry.get("url")), path, "table", is_default, _name_of(entry), is_flat)
    sections: dict[Form, dict[str, Any]] = {"option": settings, "pip section": table(settings, "pip")}
    for form, section in sections.items():
        for url in strings(section.get("index-url")):
            yield ProjectIndex(url, path, form, is_default=True)
        for url in strings(section.get("extra-index-url")):
            yield ProjectIndex(url, path, form, is_default=False)


def index_settings_in(pyproject: bytes) -> dict[str, Any]:
    """What [tool.uv] says of indexes, less the explicit ones, which serve only the project's own dependencies."""
    try:
        settings = table(tomllib.loads(text_of(pyproject)), "tool", "uv")
    except (tomllib.TOMLDecodeError, RecursionError):
        return {}
    found = {key: settings.get(key) for key in ("index-url", "extra-index-url", "index-strategy")}
    found["index"] = [entry for entry in tables(settings.get("index")) if not entry.get("explicit")]
    return {key: value for key, value in found.items() if value}


def _sources_of_poetry(settings: dict[str, Any], path: str) -> Iterator[ProjectIndex]:
    """Those that Poetry would ask before the public index: the primary ones, and those that a dependency names."""
    named = []
    for dependency in table(settings, "dependencies").values():
        # A dependency is a list of tables where it differs between platforms.
        named += [variant.get("source") for variant in (table(dependency), *tables(dependency))]
    for entry in tables(settings.get("source")):
        is_primary = entry.get("priority", "primary") in ("primary", "default")
        if "url" in entry and (is_primary or entry.get("name") in named):
            yield ProjectIndex(
                str(entry["url"]), path, "source", is_default=False, name=_name_of(entry), is_partial=not is_primary
            )


def _sources_of_pdm(settings: dict[str, Any], path: str) -> Iterator[ProjectIndex]:
    for entry in tables(settings.get("source")):
        if "url" in entry and entry.get("type", "index") == "index":
            # PDM lets a source of this name replace the public index.
            is_default = entry.get("name") == "pypi"
            is_partial = bool(entry.get("include_packages") or entry.get("exclude_packages"))
            yield ProjectIndex(str(entry["url"]), path, "source", is_default, _name_of(entry), is_partial=is_partial)


def _name_of(entry: dict[str, Any]) -> str | None:
    """None for a name that uv would not take."""
    name = entry.get("name")
    return name if isinstance(name, str) and re.fullmatch(r"[\w.-]+", name, re.ASCII) else None


def place_of(url: str) -> str:
    """The address without its login, for telling whether two are the same index."""
    return re.sub(r"://[^/]*@", "://", url).rstrip("/")
