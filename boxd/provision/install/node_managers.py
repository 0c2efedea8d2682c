"""Finds out whether a project is installed with pnpm or with Yarn, with which version, and from which files."""

import posixpath
import re
from dataclasses import dataclass
from typing import Any

import yaml

from boxd.provision.install.manifests import Manifests, as_strings, as_tables, directory_and_parents, get_table
from boxd.provision.install.node_packages import PNPM_WORKSPACE, peek_package, peek_yaml

LOCK_OF = {"pnpm": "pnpm-lock.yaml", "yarn": "yarn.lock"}
NPM_LOCKS = ("package-lock.json", "npm-shrinkwrap.json")
BERRY_SETTINGS = ".yarnrc.yml"
# The same settings without plugins and constraints, which are the project's code and must not run beside a login.
BERRY_SETTINGS_WITHOUT_PLUGINS = ".yarnrc-without-plugins.yml"
# The versions for a project that says nothing. Each runs on every Node that is still in wide use.
USUAL_VERSION = {"pnpm": "10", "yarn": "1"}

_PNPM_HOOK_FILES = (".pnpmfile.cjs", ".pnpmfile.mjs")
# The settings with which a project tells pnpm whose install scripts may run.
_PNPM_SCRIPT_POLICIES = (
    "allowBuilds",
    "onlyBuiltDependencies",
    "onlyBuiltDependenciesFile",
    "neverBuiltDependencies",
    "ignoredBuiltDependencies",
    "dangerouslyAllowAllBuilds",
)
_PNPM_FOR_LOCK = {"5.3": "6", "5.4": "7", "6.0": "8", "6.1": "8"}
# The first pnpm that reads no settings from package.json.
_PNPM_WITHOUT_PACKAGE_SETTINGS = 11
# The pnpm for a lock file of several documents, which older ones cannot read.
_PNPM_FOR_DOCUMENTS = "12"
_YARN_FOR_LOCK = {"4": "2", "5": "3", "6": "3", "8": "4.9", "9": "4.14"}
_NEWEST_YARN = "4"
# With these the lock file decides, as it does when a project names no version.
_NO_PARTICULAR_VERSION = ("*", "latest", "stable")

# A version or a range of them. It cannot be an address or a path, so the manager always comes from the registry.
_VERSION = re.compile(r"[\^~>=v ]{0,3}(?P<major>\d{1,3})([. <|-][\w.^~<>=|* -]{0,60})?")
_PNPM_LOCK_VERSION = re.compile(rb"(?m)^(?:\xef\xbb\xbf)?lockfileVersion: *['\"]?([\d.]+)")
_BERRY_LOCK_VERSION = re.compile(rb"(?m)^__metadata:\s+version: *(\d+)")
_VERSION_IN_YARN_PATH = re.compile(r"yarn-(\d+\.\d+\.\d+)\.c?js$")


@dataclass(frozen=True)
class PackageManager:
    """pnpm or Yarn, as a project asks for it. Its fields go into the recipe's digest, so do not rename one."""

    name: str
    # A version or a range, as npm reads them.
    version: str
    # Whether the project itself says whose install scripts may run.
    has_script_policy: bool = False
    # Whether all packages must stand in one plain node_modules, as a live project needs them.
    is_flat: bool = False

    @property
    def major(self) -> int:
        """The first number of its version."""
        return _major(self.version)

    @property
    def is_berry(self) -> bool:
        """Whether it is Yarn 2 or later, which shares little with Yarn 1 but the name."""
        return self.name == "yarn" and self.major > 1

    @property
    def package(self) -> str:
        """What npm installs to get it."""
        name = "@yarnpkg/cli-dist" if self.is_berry else self.name
        return f"{name}@{self.version}"


def choose_manager(manifests: Manifests, directory: str, program: str, *, is_live: bool) -> PackageManager | None:
    """Return the manager that installs the package in `directory`, or None for npm. `program` starts the server."""
    package = peek_package(manifests, directory)
    name, _, version = _declared_manager(package).partition("@")
    name = name or _manager_by_files(manifests, directory, program)
    if name not in LOCK_OF:
        return None

    # Corepack's checksum follows the plus. npm checks the one that the registry gives.
    version = version.partition("+")[0]
    if version in _NO_PARTICULAR_VERSION:
        version = ""
    if version and not _VERSION.fullmatch(version):
        path = posixpath.normpath(f"{directory}/package.json")
        raise manifests.invalid(path, f"asks for {name} at {version[:80]!r}, which is not a version like 10.4.1")

    if name == "yarn":
        return PackageManager(name, version or _yarn_version(manifests, directory))
    settings = get_table(package, "pnpm") | peek_yaml(manifests, directory, PNPM_WORKSPACE)
    return PackageManager(
        name,
        version or _pnpm_version(manifests, directory, package),
        has_script_policy=any(key in settings for key in _PNPM_SCRIPT_POLICIES),
        is_flat=is_live,
    )


def add_manager_files(manifests: Manifests, directory: str, manager: PackageManager) -> None:
    """Add the files that a manager reads beside the package.json."""
    manifests.read(directory, LOCK_OF[manager.name])
    manifests.read(directory, ".npmrc")
    if manager.name == "pnpm":
        _add_pnpm_files(manifests, directory)
    elif manager.is_berry:
        _add_berry_files(manifests, directory)
    else:
        manifests.read(directory, ".yarnrc")
        # Its settings may name a folder of the project as an offline mirror.
        if b"yarn-offline-mirror" in (manifests.peek(f"{directory}/.yarnrc") or b""):
            manifests.sees_project = True


def apply_manager_overrides(
    manifests: Manifests, directory: str, manager: PackageManager, package: dict[str, Any], overrides: dict[str, str]
) -> None:
    """Write overrides where a manager reads them: into the root's parsed package.json, or a file beside it."""
    if manager.name == "yarn":
        package["resolutions"] = get_table(package, "resolutions") | overrides
        return

    workspace = peek_yaml(manifests, directory, PNPM_WORKSPACE)
    if "overrides" in workspace or manager.major >= _PNPM_WITHOUT_PACKAGE_SETTINGS:
        workspace["overrides"] = get_table(workspace, "overrides") | overrides
        manifests.replace(directory, PNPM_WORKSPACE, yaml.safe_dump(workspace, sort_keys=False))
    else:
        settings = get_table(package, "pnpm")
        package["pnpm"] = settings | {"overrides": get_table(settings, "overrides") | overrides}


def _declared_manager(package: dict[str, Any]) -> str:
    """Return the manager that a package.json names, like "pnpm@10.4.1", or an empty text."""
    declared = package.get("packageManager")
    if isinstance(declared, str) and declared:
        return declared
    engine = get_table(package, "devEngines", "packageManager")
    return f"{engine['name']}@{engine.get('version', '')}" if "name" in engine else ""


def _manager_by_files(manifests: Manifests, directory: str, program: str) -> str:
    """Choose by the lock file. Among several, the command's own manager wins, and then npm."""
    locked = [name for name, lock in LOCK_OF.items() if manifests.exists(directory, lock)]
    if program in locked:
        return program
    if manifests.exists(directory, PNPM_WORKSPACE):
        return "pnpm"
    if any(manifests.exists(directory, lock) for lock in NPM_LOCKS):
        return "npm"
    return locked[0] if locked else program


def _pnpm_version(manifests: Manifests, directory: str, package: dict[str, Any]) -> str:
    lock = manifests.peek(f"{directory}/{LOCK_OF['pnpm']}") or b""
    formats = _PNPM_LOCK_VERSION.findall(lock)
    version = USUAL_VERSION["pnpm"]
    if len(formats) > 1:
        version = _PNPM_FOR_DOCUMENTS
    elif formats:
        version = _PNPM_FOR_LOCK.get(formats[0].decode(), version)

    # pnpm refuses to run outside the range in `engines`.
    required = get_table(package, "engines").get("pnpm")
    if not (isinstance(required, str) and _VERSION.fullmatch(required)):
        return version
    has_no_upper_end = required.startswith(">") and "<" not in required
    return version if has_no_upper_end and _major(required) <= int(version) else required


def _yarn_version(manifests: Manifests, directory: str) -> str:
    yarn_path = peek_yaml(manifests, directory, BERRY_SETTINGS).get("yarnPath")
    in_path = _VERSION_IN_YARN_PATH.search(yarn_path) if isinstance(yarn_path, str) else None
    if in_path:
        return in_path[1]

    lock = manifests.peek(f"{directory}/{LOCK_OF['yarn']}")
    lock_format = _BERRY_LOCK_VERSION.search(lock or b"")
    if lock_format:
        return _YARN_FOR_LOCK.get(lock_format[1].decode(), _NEWEST_YARN)
    if not lock and manifests.exists(directory, BERRY_SETTINGS):
        return _NEWEST_YARN
    return USUAL_VERSION["yarn"]


def _add_pnpm_files(manifests: Manifests, directory: str) -> None:
    manifests.read(directory, PNPM_WORKSPACE)
    settings = get_table(peek_package(manifests, directory), "pnpm") | peek_yaml(manifests, directory, PNPM_WORKSPACE)
    patches = list(get_table(settings, "patchedDependencies").values())
    for written in as_strings(patches) + as_strings(settings.get("onlyBuiltDependenciesFile")):
        manifests.read(".", manifests.resolve_path(directory, written, "A setting of pnpm's"))

    # A hook may load any other file of the project, and an override may name any as a package.
    for name in (*_PNPM_HOOK_FILES, *as_strings(settings.get("pnpmfile"))):
        if manifests.read(".", manifests.resolve_path(directory, name, "A setting of pnpm's")) is not None:
            manifests.sees_project = True
    overrides = as_strings(list(get_table(settings, "overrides").values()))
    if any(source.startswith(("file:", "link:")) for source in overrides):
        manifests.sees_project = True


def _add_berry_files(manifests: Manifests, directory: str) -> None:
    manifests.read(directory, BERRY_SETTINGS)
    for pattern in (".yarn/patches/*", "patches/*"):
        for path in manifests.glob(directory, pattern):
            manifests.read(".", path)

    settings = peek_yaml(manifests, directory, BERRY_SETTINGS)
    plugins = settings.pop("plugins", None)
    for written in as_strings(plugins) + as_strings([plugin.get("path") for plugin in as_tables(plugins)]):
        manifests.read(".", manifests.resolve_path(directory, written, BERRY_SETTINGS))
    settings.pop("enableConstraintsChecks", None)
    # Yarn also reads a file of this name in each directory above, where the project could have one of its own.
    for parent in directory_and_parents(directory)[1:]:
        manifests.replace(parent, BERRY_SETTINGS_WITHOUT_PLUGINS, "{}")
    manifests.replace(directory, BERRY_SETTINGS_WITHOUT_PLUGINS, yaml.safe_dump(settings, sort_keys=False))


def _major(version: str) -> int:
    found = _VERSION.fullmatch(version)
    assert found
    return int(found["major"])
