"""Finds out which packages of a Node project must be built before its server can start.

A package needs its build if a file is missing that the command runs, or that another package of the project imports.
What the project has built already is used as it is, just as Node itself would.
"""

import json
import posixpath
import shlex
from dataclasses import dataclass, field
from typing import Any

from boxd.commandline.forms import plain_line
from boxd.commandline.node_launchers import PACKAGE_MANAGERS, read_manager_call
from boxd.commandline.parsing import parse_command
from boxd.errors import InvalidSpecError
from boxd.policy.plan import Plan
from boxd.policy.project import BUILD_SCRIPTS, relative_to
from boxd.provision.install.manifests import Manifests, as_strings, directory_and_parents, get_table
from boxd.provision.install.node import choose_executable
from boxd.provision.install.node_packages import (
    dependencies,
    find_root,
    local_dependencies,
    npm_members,
    peek_package,
    pnpm_members,
)

# A package with none of BUILD_SCRIPTS often builds in this one, which an install by boxd does not run.
_PREPARE_SCRIPT = "prepare"
_COMPILERS = ("tsc", "tsup", "tsdown", "esbuild", "webpack", "rollup", "swc", "babel")
# These set variables, and then run the rest of their line.
_VARIABLE_SETTERS = ("cross-env", "dotenv", "dotenvx", "env-cmd")
# What Node tries after a path that it is given.
_ENDINGS = ("", ".js", "/index.js")
# The keys of `exports` that only a compiler or a bundler follows.
_NOT_FOR_NODE = ("types", "browser", "development", "source")
_MAX_NESTING = 20


@dataclass(frozen=True)
class ScriptRun:
    """One script of one package."""

    # The package's directory, relative to the project.
    directory: str
    name: str


@dataclass
class NodeBuild:
    """What a project needs before its server can start. All paths are relative to the project."""

    # The scripts to run, in order.
    scripts: list[ScriptRun] = field(default_factory=list)
    # The files that the command runs and the project lacks.
    missing_files: list[str] = field(default_factory=list)
    # A start script may compile first, which a server's read-only copy does not allow. Each of these is a package.json
    # in which that part has become a script of its own, for the build to run.
    rewritten: dict[str, bytes] = field(default_factory=dict)


def find_node_build(plan: Plan) -> NodeBuild:
    """Return what the project of a plan must build. This reads files, so call it in a thread."""
    if not (plan.project and plan.command) or plan.command.ecosystem == "python" or plan.project.has_its_dependencies:
        return NodeBuild()
    return _BuildSearch(plan).run()


class _BuildSearch:
    """One search, from a server's command through the scripts that it runs, to the files that those run."""

    def __init__(self, plan: Plan) -> None:
        assert plan.project and plan.command
        self._project = plan.project
        self._command = plan.command
        self._cwd = relative_to(plan.project.source, plan.cwd or plan.project.source.written) or "."
        self._manifests = Manifests(plan.project.source)
        self._root = find_root(self._manifests, plan.project.manifest_directory)
        self._build = NodeBuild()
        self._packages: dict[str, dict[str, Any]] = {}
        self._members: dict[str, str] = {}
        self._followed: set[ScriptRun] = set()
        # The packages whose imports have been looked at, each with whether those for development were among them.
        self._visited: dict[str, bool] = {}

    def run(self) -> NodeBuild:
        if self._root is None:
            return self._build
        members = npm_members(self._manifests, self._root, self._package(self._root))
        members += pnpm_members(self._manifests, self._root)
        self._members = {str(self._package(member).get("name")): member for member in members}

        if self._command.local_tool:
            directory = self._project.manifest_directory
            self._need_file(directory, choose_executable(self._package(directory)).file)
        elif self._project.script:
            self._need_file(".", self._project.script)
        else:
            self._follow_call(self._cwd, list(self._command.argv))
        return self._build

    def _package(self, directory: str) -> dict[str, Any]:
        if directory not in self._packages:
            self._packages[directory] = peek_package(self._manifests, directory)
        return self._packages[directory]

    def _package_around(self, path: str) -> str:
        """Return the directory of the nearest package at or above a path. A build's own package.json has no name."""
        for directory in directory_and_parents(path):
            if self._package(directory).keys() & {"name", "scripts"}:
                return directory
        return "."

    def _inside(self, directory: str, written: str) -> str | None:
        """Return a path relative to the project, or None if it leads out, or only a shell could tell where it leads."""
        path = posixpath.normpath(posixpath.join(directory, written))
        is_plain = not any(character in path for character in "$*`\0")
        return path if is_plain and path.split("/")[0] not in ("", "..") else None

    def _follow_call(self, cwd: str, argv: list[str]) -> None:
        """Follow a command of a package manager's, or `node --run`, to what it runs."""
        program, *args = argv
        if program == "node" and args[:1] == ["--run"]:
            program = "npm"
        if program not in PACKAGE_MANAGERS:
            return

        call = read_manager_call(program, args)
        directory = self._inside(cwd, call.directory or ".")
        if directory and call.member:
            directory = self._find_member(directory, call.member)
        if not (directory and call.script_name):
            return

        package_directory = self._package_around(directory)
        if call.script_name in get_table(self._package(package_directory), "scripts"):
            self._follow_script(ScriptRun(package_directory, call.script_name))
        elif program == "npm" and call.script_name == "start":
            self._need_file(package_directory, "server.js")
        elif call.words[0] == "exec":
            self._follow_words(directory, [word for word in call.words[1:] if word != "--"])
        elif call.words[0] not in PACKAGE_MANAGERS:
            self._follow_words(directory, call.words)

    def _find_member(self, cwd: str, written: str) -> str | None:
        """Return the directory of the workspace's package that a command selects, by its name or by its path."""
        selector = written.removesuffix("...").strip("{}")
        for name, directory in self._members.items():
            if selector in (name, name.rpartition("/")[2]) or directory == self._inside(cwd, selector):
                return directory
        return None

    def _follow_script(self, script: ScriptRun) -> None:
        if script in self._followed or len(self._followed) > _MAX_NESTING:
            return
        self._followed.add(script)

        scripts = get_table(self._package(script.directory), "scripts")
        *earlier, last = str(scripts[script.name]).split("&&")
        before = as_strings(scripts.get(f"pre{script.name}"))
        compiles_first = any(_is_a_build(line) for line in before + earlier)
        self._build_imports(script.directory, for_development=compiles_first)
        if compiles_first:
            self._split_off_build(script, [*before, *earlier], last)

        directory: str | None = script.directory
        for line in (*earlier, last):
            words = _split(line)
            if directory and len(words) == 2 and words[0] == "cd":
                directory = self._inside(directory, words[1])
        if directory:
            self._follow_words(directory, _split(last))

    def _split_off_build(self, script: ScriptRun, earlier: list[str], last: str) -> None:
        """Make a script of its own from the part of a start script that builds, and leave the rest to the server."""
        lines = [line for text in earlier for line in text.split("&&")]
        build_length = max(index for index, line in enumerate(lines) if _is_a_build(line)) + 1
        build = ScriptRun(script.directory, f"boxd-build:{script.name}")

        package = self._package(script.directory)
        scripts = package["scripts"]
        scripts.pop(f"pre{script.name}", None)
        changes_of_directory = [line for line in lines[:build_length] if _split(line)[:1] == ["cd"]]
        scripts[build.name] = " && ".join(line.strip() for line in lines[:build_length])
        rest = [*changes_of_directory, *lines[build_length:], last]
        scripts[script.name] = " && ".join(line.strip() for line in rest)

        path = posixpath.normpath(f"{script.directory}/package.json")
        self._build.rewritten[path] = json.dumps(package, indent=2).encode()
        self._build.scripts.append(build)

    def _follow_words(self, cwd: str, words: list[str]) -> None:
        """Follow one command of a script."""
        if words and words[0] in _VARIABLE_SETTERS:
            words = words[words.index("--") + 1 :] if "--" in words else words[1:]
        try:
            argv = plain_line(words).argv
            command = parse_command(argv)
        except InvalidSpecError:
            return

        if argv[0] in PACKAGE_MANAGERS or argv[:2] == ["node", "--run"]:
            self._follow_call(cwd, argv)
        elif command.script:
            self._need_file(cwd, command.script)

    def _need_file(self, cwd: str, written: str) -> None:
        """Add the builds that a file of the project needs before it can run."""
        path = self._inside(cwd, written)
        if path is None or "node_modules" in path.split("/"):
            return
        main = self._package(path).get("main")
        if isinstance(main, str):
            path = self._inside(path, main) or path

        directory = self._package_around(path)
        is_there = self._has_file(path)
        self._build_imports(directory, for_development=not is_there or path.endswith((".ts", ".mts")))
        if is_there:
            return
        self._build.missing_files.append(path)
        if not self._build.rewritten and not self._add_build_script(directory):
            self._add_build_script(self._root or ".")

    def _build_imports(self, directory: str, *, for_development: bool, depth: int = 0) -> None:
        """Add the builds of the project's packages that a package depends on, each after those of its own.

        Its `devDependencies` count only with `for_development`, which is for a package that is still source.
        """
        was_visited = directory in self._visited and (self._visited[directory] or not for_development)
        if was_visited or depth > _MAX_NESTING:
            return
        self._visited[directory] = for_development

        package = self._package(directory)
        if not for_development:
            package = package | {"devDependencies": {}}
        imported = [self._members[name] for name in dependencies(package) if name in self._members]
        for other in imported + local_dependencies(self._manifests, directory, package):
            entries = [self._inside(other, entry) for entry in _entry_files(self._package(other))]
            is_built = all(self._has_file(entry) for entry in entries if entry)
            self._build_imports(other, for_development=not is_built, depth=depth + 1)
            if not is_built:
                self._add_build_script(other)

    def _add_build_script(self, directory: str) -> bool:
        """Add a package's build script, and tell whether it has one."""
        scripts = get_table(self._package(directory), "scripts")
        names = [name for name in BUILD_SCRIPTS if name in scripts]
        if not names and _is_a_build(str(scripts.get(_PREPARE_SCRIPT, ""))):
            names = [_PREPARE_SCRIPT]
        if names and ScriptRun(directory, names[0]) not in self._build.scripts:
            self._build.scripts.append(ScriptRun(directory, names[0]))
        return bool(names)

    def _has_file(self, path: str) -> bool:
        candidates = [path + ending for ending in _ENDINGS]
        return any(self._manifests.exists(".", name) and not self._manifests.is_directory(name) for name in candidates)


def _split(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        return []


def _is_a_build(line: str) -> bool:
    """Tell whether a line of a script runs a compiler or a build script."""
    for command in line.split("&&"):
        words = _split(command)
        if words[:1] == ["npx"]:
            words = words[1:]
        if words and words[0] in _COMPILERS and "--noEmit" not in words:
            return True
        if words and words[0] in PACKAGE_MANAGERS:
            name = read_manager_call(words[0], words[1:]).script_name or ""
            if name.partition(":")[0] in BUILD_SCRIPTS:
                return True
    return False


def _entry_files(package: dict[str, Any]) -> list[str]:
    """Return the files that Node may load when a parsed package.json's package is imported."""
    pending = [package.get("exports") or package.get("main")]
    files = []
    while pending:
        value = pending.pop()
        files += as_strings(value)
        pending += [inner for key, inner in get_table(value).items() if key not in _NOT_FOR_NODE]
    return files
