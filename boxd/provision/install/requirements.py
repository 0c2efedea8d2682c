"""Reads Python manifests, and follows what they refer to: included files, local packages and workspace members."""

import copy
import json
import posixpath
import re
import tomllib
from typing import Any
from urllib.parse import unquote

import tomlkit

from boxd.errors import InstallFailedError
from boxd.provision.install.manifests import Manifests, as_strings, as_tables, get_table

_COMMENT = re.compile(r"(^|\s)#.*")
# A line of a requirements file whose option may name something in the project.
_PATH_OPTION = re.compile(r"(?P<option>-[rcfe]|--requirement|--constraint|--find-links|--editable)[=\s]*+(?P<value>.+)")
_SHORT_OPTIONS = {"--requirement": "-r", "--constraint": "-c", "--find-links": "-f", "--editable": "-e"}
# A requirement that is a path, like "./lib[cli]" or "name[cli] @ file:///lib ; os_name == 'posix'".
_LOCAL_REQUIREMENT = re.compile(
    # An optional "name[extras] @", and an optional "file:".
    r"(?:[\w.-]++(?P<named_extras>\[[^\]]*+\])?\s*+@\s*+(?=file:|[./]))?(?:file:(?://)?)?"
    # A path starts with a dot or a slash, or has a slash in it, or is the name of an archive.
    r"(?P<path>[./][^;#\[]*+|[\w .-]++/[^;#\[]*+|[\w.+-]+\.(?:whl|tar\.gz|zip))"
    # Optional extras, a fragment like "#egg=name", and an environment marker.
    r"(?P<extras>\[[^\]]*+\])?(?:#\S*+)?\s*+(?P<marker>;.*)?"
)
_EXTRA_INDEX_ON_DISK = re.compile(r"""--(index|extra-index-url)[=\s]+["']?([\w.-]+=)?(file:|[./~])""")

# The files from which build code commonly reads a package's dependencies.
_USUAL_REQUIREMENTS_FILES = ("requirements*.txt", "requirements*.in", "requirements/*.txt")
_SETUPTOOLS_PYPROJECT = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'

_HEADER_START = "# /// script"
_HEADER_END = "# ///"


def check_index_option(option: str, where: str) -> None:
    """Raise if an installer's option names an extra index on the host's disk. `where` says where it is written.

    An installer skips an extra index that its sandbox lacks, and would take the public package of the same name.
    """
    if _EXTRA_INDEX_ON_DISK.match(option):
        raise InstallFailedError(
            f"{where} names an extra index on the host's disk, which the installer's sandbox cannot reach.",
            "Serve it over HTTP and name that address, or put its wheels in the project and use --find-links.",
        )


def decode_manifest(content: bytes) -> str:
    """Return a manifest's text with plain line feeds, whatever encoding and line endings it was saved with."""
    # Installers accept a requirements file in UTF-16 too, which is how PowerShell saves `pip freeze`.
    text = content.decode(json.detect_encoding(content), "replace")
    return "\n".join(text.splitlines())


class RequirementsReader:
    """A reader of Python requirements, which adds every file that they lead to to `manifests`.

    It also rewrites them for an installer that runs in `directory` of the project. Paths become relative, since the
    sandbox may have the project elsewhere. Local packages become editable, so that an edit shows without an install.

    In each method, `where` names the file or the command that holds the requirement, for use in an error.
    """

    def __init__(self, manifests: Manifests, directory: str) -> None:
        self._manifests = manifests
        self._directory = directory
        # The files and packages that have been read. They may refer to each other in a circle.
        self._visited: set[str] = set()
        # The local packages that [tool.uv.sources] names, by the paths that the installer must use.
        self.sources: list[str] = []

    def add_file(self, path: str, where: str) -> str:
        """Add a requirements file and those that it includes. Return the path that the installer must use for it."""
        if path not in self._visited:
            self._visited.add(path)
            self._rewrite_file(path, where)
        return self._path_for_installer(path)

    def add_requirement(self, text: str, where: str) -> list[str]:
        """Return the installer's arguments for one requirement. If it is a path, add what it names."""
        local = _LOCAL_REQUIREMENT.fullmatch(text)
        if not local:
            return [text]

        written_path = unquote(local["path"]) if "file:" in text else local["path"]
        path = self._manifests.resolve_path(self._directory, written_path.strip(), where)

        extras = local["extras"] or local["named_extras"] or ""
        argument = self._path_for_installer(path) + extras
        if local["marker"]:
            argument += f" {local['marker']}"

        if self._manifests.is_directory(path):
            self.add_package(path)
            return ["-e", argument]
        self._manifests.add_archive(path)
        return [argument]

    def add_package(self, directory: str) -> None:
        """Add the manifests of a local package, which the installer is going to build."""
        self._manifests.sees_project = True
        if directory in self._visited:
            return
        self._visited.add(directory)

        pyproject = self._manifests.read_toml(directory, "pyproject.toml")
        setup_py = self._manifests.read(directory, "setup.py")
        setup_cfg = self._manifests.read(directory, "setup.cfg")
        # An installer refuses to build a directory that has only a setup.cfg.
        if setup_cfg and not setup_py and not pyproject:
            self._manifests.replace(directory, "pyproject.toml", _SETUPTOOLS_PYPROJECT)

        has_setup_file = setup_py is not None or setup_cfg is not None
        dynamic_fields = as_strings(get_table(pyproject, "project").get("dynamic"))
        if has_setup_file or "dependencies" in dynamic_fields:
            self._add_files_read_by_build(directory, pyproject)

        self.add_pyproject(directory, pyproject)

    def add_pyproject(self, directory: str, content: dict[str, Any]) -> None:
        """Add the local packages that a parsed pyproject.toml refers to, and make them editable in its copy."""
        original = copy.deepcopy(content)
        self.add_references(directory, content)

        # A change would put uv.lock out of date, and a sync makes local packages editable anyway.
        if content != original and not self._manifests.exists(directory, "uv.lock"):
            self._manifests.replace(directory, "pyproject.toml", tomlkit.dumps(content))

    def add_references(self, directory: str, pyproject: dict[str, Any]) -> None:
        """Add the local packages that a parsed pyproject.toml or script header refers to.

        This changes `pyproject`, in which it marks those packages as editable.
        """
        uv_settings = get_table(pyproject, "tool", "uv")
        _check_index_tables(uv_settings, directory)

        for pattern in as_strings(get_table(uv_settings, "workspace").get("members")):
            for member in self._manifests.glob(directory, pattern):
                if self._manifests.is_directory(member):
                    self.add_package(member)

        for entry in get_table(uv_settings, "sources").values():
            # An entry is a list of tables where the source differs between platforms.
            for source in (get_table(entry), *as_tables(entry)):
                self._add_source(directory, source)

    def _add_source(self, directory: str, source: dict[str, Any]) -> None:
        """Add the package or the archive that one table in [tool.uv.sources] names, if it names a path."""
        for written_path in as_strings(source.get("path")):
            path = self._manifests.resolve_path(directory, written_path, posixpath.join(directory, "pyproject.toml"))
            if self._manifests.is_directory(path):
                self.add_package(path)
                self.sources.append(self._path_for_installer(path))
                source["editable"] = True
            else:
                self._manifests.add_archive(path)

    def _add_files_read_by_build(self, directory: str, pyproject: dict[str, Any]) -> None:
        """Add the files that a build may read its dependencies from, so that an edit to one causes an install."""
        declared = get_table(pyproject, "tool", "setuptools", "dynamic", "dependencies").get("file")
        for pattern in (*_USUAL_REQUIREMENTS_FILES, *as_strings(declared)):
            for path in self._manifests.glob(directory, pattern):
                self._manifests.read(".", path)

    def _rewrite_file(self, path: str, where: str) -> None:
        content = self._manifests.read(".", path)
        if content is None:
            raise self._manifests.invalid(path, f"does not exist, and {where} names it")

        # A backslash at the end of a line joins it to the next.
        text = decode_manifest(content).replace("\\\n", "")
        rewritten = []
        for line in text.split("\n"):
            without_comment = _COMMENT.sub("", line).strip()
            rewritten.append(self._rewrite_line(without_comment, path))
        self._manifests.replace(".", path, "\n".join(rewritten) + "\n")

    def _rewrite_line(self, line: str, file_path: str) -> str:
        """Add what one line of a requirements file names, and return the line as the installer must get it."""
        check_index_option(line, file_path)
        match = _PATH_OPTION.fullmatch(line)
        if not match:
            return " ".join(self.add_requirement(line, file_path))

        option = _SHORT_OPTIONS.get(match["option"], match["option"])
        value = match["value"].strip("'\"")
        if option == "-e":
            # After -e, a bare name is a directory and not a package on an index.
            if "/" not in value and not value.startswith("."):
                value = f"./{value}"
            return " ".join(self.add_requirement(value, file_path))
        if "://" in value:
            return line

        # The other options take a path that is relative to the file, and not to where the installer runs.
        file_directory = posixpath.dirname(file_path) or "."
        target = self._manifests.resolve_path(file_directory, value, file_path)
        if option == "-f":
            for archive in self._manifests.glob(target, "*"):
                self._manifests.add_archive(archive)
            return line

        self.add_file(target, file_path)
        if value.startswith("/"):
            return f"{option} {posixpath.relpath(target, file_directory)}"
        return line

    def _path_for_installer(self, path: str) -> str:
        """Make a path relative to where the installer runs. It starts with a dot, so that it is taken for a path."""
        relative = posixpath.relpath(f"/{path}", f"/{self._directory}")
        if relative == "." or relative.startswith(".."):
            return relative
        return f"./{relative}"


def _check_index_tables(uv_settings: dict[str, Any], directory: str) -> None:
    """Raise if one of uv's [[index]] tables names an index on the host's disk that any package may come from."""
    for index in as_tables(uv_settings.get("index")):
        url = str(index.get("url"))
        if url.startswith(("file:", "/")) and not index.get("explicit"):
            check_index_option(f"--index={url}", posixpath.normpath(f"{directory}/pyproject.toml"))


def script_header(manifests: Manifests, script: str) -> dict[str, Any] | None:
    """Parse the `# /// script` header of a script (PEP 723). Return None if it has no complete one."""
    header = _header_toml(decode_manifest(manifests.peek(script) or b""))
    if header is None:
        return None
    try:
        return tomllib.loads(header)
    except tomllib.TOMLDecodeError as error:
        raise manifests.invalid(script, f"has a `# /// script` header that is not valid TOML: {error}") from None


def _header_toml(source_code: str) -> str | None:
    """Return the text between the two marks of a header, without the comment signs."""
    lines = [line.rstrip() for line in source_code.split("\n")]
    if _HEADER_START not in lines:
        return None

    toml_lines: list[str] = []
    for line in lines[lines.index(_HEADER_START) + 1 :]:
        if line == _HEADER_END:
            return "\n".join(toml_lines)
        if line != "#" and not line.startswith("# "):
            break
        toml_lines.append(line[len("# ") :])
    return None
