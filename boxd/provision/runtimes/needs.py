"""Reads which versions of Python and Node a spec, its command and its project ask for."""

import json
import posixpath
import re
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from packaging.version import Version

from boxd.commandline.command import Command, Ecosystem
from boxd.diagnostics import BoxKey, Notice, NoticeCode, SetOption
from boxd.errors import InstallFailedError, InvalidSpecError
from boxd.model.bundle import MANIFEST
from boxd.policy.interpreter import asked_version
from boxd.policy.plan import Plan
from boxd.provision.install.manifests import Manifests, directory_and_parents, get_table
from boxd.provision.install.requirements import decode_manifest, script_header
from boxd.provision.runtimes.versions import VersionRange, have_a_common_version, npm_range, python_range

LANGUAGES: tuple[Ecosystem, ...] = ("python", "node")

_PIN_FILES: dict[Ecosystem, tuple[str, ...]] = {"python": (".python-version",), "node": (".nvmrc", ".node-version")}
# What asdf and mise call each runtime.
_TOOL_NAMES: dict[Ecosystem, tuple[str, ...]] = {"python": ("python",), "node": ("nodejs", "node")}
_MISE_FILES = ("mise.toml", ".mise.toml")
# These name whichever version is installed, or is the newest today.
_NO_PARTICULAR_VERSION = ("system", "default", "latest", "current", "stable", "node", "lts", "lts/*", "lts-latest")
# Node's lines with long-term support are the even ones, and their names follow the alphabet from Argon, which is 4.
_LTS_NAME = re.compile(r"lts[/-](?P<initial>[a-z])[a-z]+")
_ARGON = 4
# pyenv-virtualenv writes the name of an environment where a version would stand.
_ENVIRONMENT_NAME = re.compile(r"(?!pypy|graalpy)[a-z][\w.-]{0,60}")
_PNPM_11 = ">=22.13"
_MAX_QUOTED_CHARS = 40


@dataclass(frozen=True)
class RuntimeNeed:
    """The versions of a runtime that something asks for."""

    language: Ecosystem
    versions: VersionRange
    # Who asks, as the subject of a sentence: "box.python", ".nvmrc" or "the package".
    source: str
    # Whether `box.python` or `box.node` may name a version that goes against it.
    yields_to_the_option: bool = False

    def __str__(self) -> str:
        return f"{self.source} asks for {self.language.title()} {self.versions.text}"


@dataclass
class RuntimeNeeds:
    """All that one start must meet for one runtime, with what ranks highest first. Some version meets them all."""

    language: Ecosystem
    needs: list[RuntimeNeed] = field(default_factory=list)
    # What was asked for and is not followed.
    warnings: list[Notice] = field(default_factory=list)

    def __str__(self) -> str:
        return ", and ".join(map(str, self.needs))

    def are_met_by(self, version: Version) -> bool:
        return all(version in need.versions for need in self.needs)

    def add(self, need: RuntimeNeed) -> bool:
        """Add a need, or return False if it contradicts the earlier ones."""
        if not have_a_common_version([each.versions for each in (*self.needs, need)]):
            return False
        self.needs.append(need)
        return True

    def overruled(self, need: RuntimeNeed) -> Notice:
        """Return the warning for a need that `add` has turned down."""
        if not self.needs:
            return Notice(NoticeCode.RUNTIME_VERSION, f"No version fits, so it is ignored that {need}.")
        return Notice(NoticeCode.RUNTIME_VERSION, f"Although {need}, it gets another version, since {self}.")


def read_needs(plan: Plan, language: Ecosystem) -> RuntimeNeeds:
    """Return what a plan asks of one runtime. If it has a project this reads files, so call it in a thread."""
    result = RuntimeNeeds(language)
    command = plan.command
    explicit = _explicit_needs(plan, language)
    wanted = list(explicit)

    if command and plan.project and _follows_project(command, language):
        project = _ProjectReader(plan, language, result.warnings)
        ranges = project.python_ranges() if language == "python" else project.node_ranges()
        names_an_interpreter = language == "python" and command.python is not None
        if plan.project.bundle:
            ranges += project.bundle_range()
        # In a bundle, a pin is a leftover of its author's machine.
        pin = None if explicit or names_an_interpreter or plan.project.bundle else project.pin()
        # A script with a header stands by itself, so as with uv the project's pin holds only where it suits the script.
        if pin and (not project.has_header or have_a_common_version([need.versions for need in (pin, *ranges)])):
            wanted.append(pin)
        wanted += ranges

    for need in wanted:
        if result.add(need):
            continue
        # npm only warns of `engines`, while no installer for Python goes against `requires-python`.
        if language == "node":
            result.warnings.append(result.overruled(need))
            continue
        asked = ", and ".join(map(str, (*result.needs, need)))
        raise InvalidSpecError(f"No version of Python fits: {asked}.", "Change one, so that they agree.", phase="image")
    return result


def _follows_project(command: Command, language: Ecosystem) -> bool:
    """Tell whether the project has a say in this runtime. `uvx` runs a published package apart from any project."""
    if command.ecosystem not in (language, None):
        return False
    return language == "node" or command.tool is None or command.local_tool is not None


def _explicit_needs(plan: Plan, language: Ecosystem) -> list[RuntimeNeed]:
    """Return what the spec's option and the command ask for."""
    option = plan.python if language == "python" else plan.node
    needs = [RuntimeNeed(language, npm_range(option), f"box.{language}")] if option else []
    command = plan.command
    if language == "node" or command is None or command.ecosystem != "python":
        return needs

    source = "the command"
    request = command.python
    is_uv = command.tool is not None or command.uv_run is not None
    if request is None and is_uv and not option and not command.interpreter and plan.env.get("UV_PYTHON"):
        source = "UV_PYTHON"
        request = plan.env["UV_PYTHON"]

    versions = _python_request(request) if request else None
    if versions is None and plan.python_release and not option:
        versions = npm_range(plan.python_release)
    if versions:
        needs.append(RuntimeNeed(language, versions, source))
    return needs


def _python_request(text: str) -> VersionRange | None:
    """Return the versions that one of uv's requests for CPython stands for. None for anything else, such as a path."""
    asked = asked_version(text)
    if asked is None:
        return None
    try:
        return npm_range(asked) if asked[0].isdigit() else python_range(asked)
    except ValueError:
        return None


class _ProjectReader:
    """Reads what a project asks of one runtime. Of each kind of file, the one nearest to the server's code counts."""

    def __init__(self, plan: Plan, language: Ecosystem, warnings: list[Notice]) -> None:
        assert plan.project
        assert plan.command
        self.has_header = False
        self._command = plan.command
        self._script = plan.project.script
        self._language: Ecosystem = language
        self._warnings = warnings
        self._manifests = Manifests(plan.project.source)
        self._directories = directory_and_parents(plan.project.manifest_directory)

    def pin(self) -> RuntimeNeed | None:
        """Return the version in the file of a version manager."""
        for directory in self._directories:
            for name, word in self._pins_in(directory):
                if word:
                    return self._parse_pin(_path(directory, name), word)
        return None

    def python_ranges(self) -> list[RuntimeNeed]:
        """Return the range in the script's header, or else that of the project."""
        if self._script and self._command.argv[0] == "python3":
            header = script_header(self._manifests, self._script)
            if header is not None:
                self.has_header = True
                return self._range(f"the header of {self._script}", header.get("requires-python"), python_range)
        if self._command.skip_project:
            return []

        for directory in self._directories:
            path = _path(directory, "pyproject.toml")
            pyproject = self._parse(path, tomllib.loads)
            standard = get_table(pyproject, "project").get("requires-python")
            poetrys = get_table(pyproject, "tool", "poetry", "dependencies").get("python")
            ranges = self._range(path, standard, python_range) + self._range(path, poetrys, npm_range)
            if ranges:
                return ranges
        return []

    def node_ranges(self) -> list[RuntimeNeed]:
        """Return the range in `engines`, and that of the project's package manager."""
        engines: list[RuntimeNeed] = []
        managers: list[RuntimeNeed] = []
        for directory in self._directories:
            path = _path(directory, "package.json")
            package = self._parse(path, json.loads)
            engines = engines or self._range(path, get_table(package, "engines").get("node"), npm_range)
            if str(package.get("packageManager")).startswith("pnpm@11."):
                managers = self._range("pnpm 11", _PNPM_11, npm_range)
        return engines + managers

    def bundle_range(self) -> list[RuntimeNeed]:
        """Return the range in the manifest of a bundle."""
        runtimes = get_table(self._parse(MANIFEST, json.loads), "compatibility", "runtimes")
        return self._range(MANIFEST, runtimes.get(self._language), npm_range)

    def _pins_in(self, directory: str) -> Iterator[tuple[str, str | None]]:
        """Yield the name of each file that may pin the version, with the version that it has if it has one."""
        for name in _PIN_FILES[self._language]:
            # nvm also allows lines like `name=value`, which are not the version.
            words = [line[0] for line in self._lines(directory, name) if not re.fullmatch(r"\w+=[^=]*", line[0])]
            yield name, next(iter(words), None)

        if self._language == "node":
            package = self._parse(_path(directory, "package.json"), json.loads)
            yield "package.json", _first_text(get_table(package, "volta").get("node"))

        tool_names = _TOOL_NAMES[self._language]
        for tool, *versions in self._lines(directory, ".tool-versions"):
            if tool in tool_names:
                yield ".tool-versions", _first_text(versions)
        for name in _MISE_FILES:
            tools = get_table(self._parse(_path(directory, name), tomllib.loads), "tools")
            for tool in tool_names:
                yield name, _first_text(tools.get(tool))

    def _parse_pin(self, path: str, word: str) -> RuntimeNeed | None:
        text = word.lower()
        if text in _NO_PARTICULAR_VERSION:
            return None

        versions = _python_request(text.partition("/envs/")[0]) if self._language == "python" else _node_pin(text)
        if versions:
            return RuntimeNeed(self._language, versions, path, yields_to_the_option=True)

        problem = f"{path} has {word[:_MAX_QUOTED_CHARS]!r}, which is no version of {self._language.title()} to be had."
        fix = SetOption(BoxKey(self._language), purpose="To name the version in the spec")
        if self._language == "python" and _ENVIRONMENT_NAME.fullmatch(text):
            self._warnings.append(Notice(NoticeCode.RUNTIME_VERSION, f"{problem} It is ignored.", (fix,)))
            return None
        raise InvalidSpecError(problem, "Correct that file.", fixes=[fix], phase="image")

    def _range(self, source: str, text: object, parse: Callable[[str], VersionRange]) -> list[RuntimeNeed]:
        """Return the need that a manifest's value stands for, or nothing if it has no value or a bad one."""
        if not isinstance(text, str) or not text.strip():
            return []
        try:
            return [RuntimeNeed(self._language, parse(text), source, yields_to_the_option=self._language == "node")]
        except ValueError:
            message = f"In {source}, {text[:_MAX_QUOTED_CHARS]!r} is not a range of versions. It is ignored."
            self._warnings.append(Notice(NoticeCode.RUNTIME_VERSION, message))
            return []

    def _lines(self, directory: str, name: str) -> list[list[str]]:
        """Return the words on each line of a file, without comments and empty lines."""
        text = decode_manifest(self._manifests.peek(_path(directory, name)) or b"")
        lines = [line.partition("#")[0].split() for line in text.splitlines()]
        return [words for words in lines if words]

    def _parse(self, path: str, parse: Callable[[str], Any]) -> dict[str, Any]:
        """Parse a manifest. One that is broken counts as empty, since the install will say what is wrong with it."""
        try:
            return get_table(parse(decode_manifest(self._manifests.peek(path) or b"")))
        except (ValueError, RecursionError, InstallFailedError):
            return {}


def _node_pin(text: str) -> VersionRange | None:
    lts = _LTS_NAME.fullmatch(text)
    if lts:
        text = str(_ARGON + 2 * (ord(lts["initial"]) - ord("a")))
    try:
        return npm_range(text)
    except ValueError:
        return None


def _first_text(value: object) -> str | None:
    """Return the version in a value that may be the version, a list of them, or a table that has one."""
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, dict):
        value = value.get("version")
    return value if isinstance(value, str) else None


def _path(directory: str, name: str) -> str:
    return posixpath.normpath(posixpath.join(directory, name))
