"""Follows what Python manifests refer to: included files, local packages, workspace members, script headers."""

import copy
import json
import posixpath
import re
import tomllib
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

import tomlkit

from boxd.errors import InstallFailedError
from boxd.provision.install.manifests import Manifests, field, strings

_OPTION = re.compile(r"(-[rcfe]|--requirement|--constraint|--find-links|--editable)[=\s]*+(.+)")
_LOCAL = re.compile(
    r"(?:[\w.-]++(?P<named_extras>\[[^\]]*+\])?\s*+@\s*+(?=file:|[./]))?(?:file:(?://)?)?"
    r"(?P<path>[./][^;#\[]*+|[\w .-]++/[^;#\[]*+|[\w.+-]+\.(?:whl|tar\.gz|zip))"
    r"(?P<extras>\[[^\]]*+\])?(?:#\S*+)?\s*+(?P<marker>;.*)?"
)
_INDEX_ON_DISK = re.compile(r"""--(index|extra-index-url)[=\s]+["']?([\w.-]+=)?(file:|[./~])""")


def check_index_option(option: str, where: str) -> None:
    """An installer skips an extra index that its sandbox lacks, and would take the public package of the same name."""
    if _INDEX_ON_DISK.match(option):
        raise InstallFailedError(
            f"{where} names an extra index on the host's disk, which the installer's sandbox cannot reach.",
            "Serve it over HTTP and name that address, or put its wheels in the project and use --find-links.",
        )


def text_of(content: bytes) -> str:
    # Installers take a requirements file in UTF-16 too, which is how PowerShell saves `pip freeze`.
    return "\n".join(content.decode(json.detect_encoding(content), "replace").splitlines())


class Requirements:
    """Reads manifests for an installer that runs in `directory`."""

    def __init__(self, manifests: Manifests, directory: str) -> None:
        self._manifests = manifests
        self._directory = directory
        self._seen: set[str] = set()
        # Local packages that pyproject.toml files refer to.
        self.sources: list[str] = []

    def file(self, path: str, where: str) -> str:
        """Take in a requirements file and those it includes. Gives its path as the installer must write it."""
        if path not in self._seen:
            self._seen.add(path)
            content = self._manifests.read(".", path)
            if content is None:
                raise self._manifests.invalid(path, f"does not exist, and {where} names it")
            lines = text_of(content).replace("\\\n", "").split("\n")
            lines = [self._line(re.sub(r"(^|\s)#.*", "", line).strip(), path) for line in lines]
            self._manifests.replace(".", path, "\n".join(lines) + "\n")
        return self._from_installer(path)

    def _line(self, line: str, path: str) -> str:
        check_index_option(line, path)
        option = _OPTION.fullmatch(line)
        if not option:
            return " ".join(self.requirement(line, path))
        kind, value = option[1].lstrip("-")[0], option[2].strip("'\"")
        if kind == "e":
            return " ".join(self.requirement(value if "/" in value or value[:1] == "." else f"./{value}", path))
        if "://" in value:
            return line
        folder = posixpath.dirname(path) or "."
        target = self._manifests.path(folder, value, path)
        if kind == "f":
            for archive in self._manifests.matches(target, "*"):
                self._manifests.note_archive(archive)
            return line
        self.file(target, path)
        return line if not value.startswith("/") else f"-{kind} {posixpath.relpath(target, folder)}"

    def requirement(self, text: str, where: str) -> list[str]:
        """The installer's arguments for one requirement. A local package is editable, so that edits show."""
        local = _LOCAL.fullmatch(text)
        if not local:
            return [text]
        written = unquote(local["path"]) if "file:" in text else local["path"]
        path = self._manifests.path(self._directory, written.strip(), where)
        spelled = self._from_installer(path) + (local["extras"] or local["named_extras"] or "")
        spelled += f" {local['marker']}" if local["marker"] else ""
        if not self._manifests.is_directory(path):
            self._manifests.note_archive(path)
            return [spelled]
        self.package(path)
        return ["-e", spelled]

    def package(self, directory: str) -> None:
        """Take in a directory that is to be built."""
        self._manifests.sees_project = True
        if directory in self._seen:
            return
        self._seen.add(directory)
        pyproject = self._manifests.toml(directory, "pyproject.toml")
        setup = [self._manifests.read(directory, name) for name in ("setup.py", "setup.cfg")]
        if setup[1] and not setup[0] and not pyproject:
            build_system = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'
            self._manifests.replace(directory, "pyproject.toml", build_system)
        # Build code commonly reads its dependencies from these.
        dynamic = field(pyproject, "tool", "setuptools", "dynamic", "dependencies").get("file")
        patterns = ["requirements*.txt", "requirements*.in", "requirements/*.txt"]
        if setup != [None, None] or "dependencies" in strings(field(pyproject, "project").get("dynamic")):
            for pattern in patterns + strings(dynamic):
                for path in self._manifests.matches(directory, pattern):
                    self._manifests.read(".", path)
        self.pyproject(directory, pyproject)

    def pyproject(self, directory: str, content: dict[str, Any]) -> None:
        before = copy.deepcopy(content)
        self.references(directory, content)
        # A change would put uv.lock out of date, and a sync makes local packages editable anyway.
        if content != before and not self._manifests.exists(directory, "uv.lock"):
            self._manifests.replace(directory, "pyproject.toml", tomlkit.dumps(content))

    def references(self, directory: str, pyproject: dict[str, Any]) -> None:
        """Take in the local packages that a pyproject.toml or a script header refers to, and make them editable."""
        uv = field(pyproject, "tool", "uv")
        for index in map(field, uv["index"] if isinstance(uv.get("index"), list) else []):
            url = str(index.get("url"))
            if url.startswith(("file:", "/")) and not index.get("explicit"):
                check_index_option(f"--index={url}", posixpath.normpath(f"{directory}/pyproject.toml"))
        for pattern in strings(field(uv, "workspace").get("members")):
            for member in self._manifests.matches(directory, pattern):
                if self._manifests.is_directory(member):
                    self.package(member)
        for choices in field(uv, "sources").values():
            for source in choices if isinstance(choices, list) else [choices]:
                for written in strings(field(source).get("path")):
                    path = self._manifests.path(directory, written, posixpath.join(directory, "pyproject.toml"))
                    if self._manifests.is_directory(path):
                        self.package(path)
                        self.sources.append(self._from_installer(path))
                        source["editable"] = True
                    else:
                        self._manifests.note_archive(path)

    def _from_installer(self, path: str) -> str:
        relative = posixpath.relpath(f"/{path}", f"/{self._directory}")
        return relative if relative == "." or relative.startswith("..") else f"./{relative}"


def script_header(manifests: Manifests, script: str) -> dict[str, Any] | None:
    """A script's inline metadata (PEP 723)."""
    lines = [line.rstrip() for line in text_of(manifests.peek(script) or b"").split("\n")]
    if "# /// script" not in lines:
        return None
    block = list(takewhile(lambda line: line[:2] in ("#", "# "), lines[lines.index("# /// script") + 1 :]))
    if "# ///" not in block:
        return None
    try:
        return tomllib.loads("\n".join(line[2:] for line in block[: block.index("# ///")]))
    except tomllib.TOMLDecodeError as error:
        raise manifests.invalid(script, f"has a `# /// script` header that is not valid TOML: {error}") from None
