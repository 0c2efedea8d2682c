"""Reads the manifest of an unpacked bundle into a `ServerEntry`."""

import posixpath
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from boxd.errors import InvalidSpecError
from boxd.marketplace.bundle_variables import BundleVariables, UserSetting
from boxd.marketplace.entries import ArgumentTemplate, InstallOption, NamedTemplate, ServerEntry
from boxd.model.base import Text, describe
from boxd.model.bundle import BUNDLE_PATH, MANIFEST
from boxd.model.config import MEGABYTE
from boxd.model.raw import read_json
from boxd.model.server import VariableName, scalar_as_text
from boxd.policy.bundle_archive import unusable_bundle_error

_Word = Annotated[Text, BeforeValidator(scalar_as_text)]
_Words = Annotated[list[_Word], Field(max_length=1000, fail_fast=True)]
_Variables = Annotated[dict[VariableName, _Word], Field(max_length=1000, fail_fast=True)]
_PYTHON = re.compile(r"python3?(\.exe)?")
# Where a bundle may have a virtual environment's packages.
_SITE_PACKAGES = ("*venv/[lL]ib/**/site-packages", "server/*venv/[lL]ib/**/site-packages")
# Compiled modules for Linux, which load only in the release of Python that their name gives.
_COMPILED_MODULES = "**/*.cpython-3*-linux-gnu.so"
_RELEASE_OF_A_MODULE = re.compile(r"\.cpython-3(\d{1,2})-")
# How the programs of macOS and of Windows begin.
_FOREIGN_PROGRAMS = (b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"MZ")
_QUOTED_CHARS = 80


class _StartOverride(BaseModel):
    """What one platform has in the place of the usual command, arguments or variables."""

    command: Text | None = None
    args: _Words | None = None
    env: _Variables | None = None


class _McpConfig(_StartOverride):
    """How the server is started."""

    platform_overrides: dict[str, _StartOverride] = {}


class _BundledServer(BaseModel):
    """The `server` of a manifest."""

    type: Literal["node", "python", "uv", "binary"]
    entry_point: Text = ""
    mcp_config: _McpConfig = _McpConfig()


class _Compatibility(BaseModel):
    """Where a bundle runs. The versions in its `runtimes` are read when the server starts."""

    platforms: list[Text] = []


class _BundleManifest(BaseModel):
    """The keys of a manifest that boxd uses. They mean the same in each version, and in a .dxt file."""

    name: Annotated[Text, Field(min_length=1, max_length=200)]
    display_name: Text | None = None
    version: _Word = ""
    description: Text = ""
    homepage: Any = None
    repository: Any = None
    server: _BundledServer
    compatibility: _Compatibility = _Compatibility()
    user_config: Annotated[dict[Text, UserSetting], Field(max_length=200, fail_fast=True)] = {}


def read_bundle(folder: Path, digest: str) -> ServerEntry:
    """Return the entry of an unpacked bundle. Raises if it has no valid manifest, or is not for Linux. This blocks."""
    manifest = _read_manifest(folder)
    platforms = manifest.compatibility.platforms
    if platforms and "linux" not in platforms:
        raise unusable_bundle_error(f"it is made for {', '.join(platforms)[:_QUOTED_CHARS]!r}, and sandboxes run Linux")

    repository = manifest.repository
    return ServerEntry(
        name=manifest.name,
        title=manifest.display_name,
        description=manifest.description,
        version=manifest.version,
        repository_url=_web_address(repository.get("url") if isinstance(repository, dict) else repository),
        website_url=_web_address(manifest.homepage),
        options=(_install_option(manifest, folder, digest),),
    )


def _read_manifest(folder: Path) -> _BundleManifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise unusable_bundle_error(f"it has no {MANIFEST} at its top")
    if path.stat().st_size > MEGABYTE:
        raise unusable_bundle_error(f"its {MANIFEST} is larger than 1 MB")
    try:
        return _BundleManifest.model_validate(read_json(path.read_bytes()))
    except InvalidSpecError:
        raise unusable_bundle_error(f"its {MANIFEST} is not valid JSON, or has a key twice") from None
    except ValidationError as error:
        raise unusable_bundle_error(f"in its {MANIFEST}, {describe(error).rstrip('.')}") from None


def _install_option(manifest: _BundleManifest, folder: Path, digest: str) -> InstallOption:
    server = manifest.server
    usual = server.mcp_config
    linux = usual.platform_overrides.get("linux", _StartOverride())
    command = linux.command or usual.command
    args = linux.args if linux.args is not None else usual.args or []
    env = (usual.env or {}) | (linux.env or {})
    if not command:
        command, *first_args = _usual_command(server)
        args = first_args + args

    variables = BundleVariables(manifest.user_config)
    program = variables.fixed_text(command).replace("\\", "/")
    if _PYTHON.fullmatch(posixpath.basename(program)):
        if server.type == "uv":
            program = "uv"
            args = ["run", "python", *args]
        else:
            program = _python_for(folder)
            env = _with_site_packages(env, folder)
    elif "/" in program or (server.type == "binary" and program == server.entry_point):
        program = _checked_program(program, folder)

    arguments = tuple(ArgumentTemplate(words) for words in variables.arguments(args))
    named = tuple(NamedTemplate(name, variables.template(value)) for name, value in env.items())
    return InstallOption(
        kind="bundle",
        identifier=manifest.name,
        version=manifest.version or None,
        sha256=digest,
        inputs=variables.inputs(),
        command=program,
        args=arguments,
        env=named,
    )


def _usual_command(server: _BundledServer) -> list[str]:
    """Return the command for a manifest that has only an entry point."""
    if not server.entry_point:
        raise unusable_bundle_error(f"its {MANIFEST} has neither an entry point nor a command")
    entry_point = "${__dirname}/" + server.entry_point
    programs = {"node": ["node"], "python": ["python"], "uv": ["uv", "run"], "binary": []}
    return [*programs[server.type], entry_point]


def _python_for(folder: Path) -> str:
    """Return the name of the Python to run. It has a release if all of the compiled modules are for one."""
    found = (_RELEASE_OF_A_MODULE.search(path.name) for path in folder.glob(_COMPILED_MODULES))
    releases = {each[1] for each in found if each}
    return f"python3.{releases.pop()}" if len(releases) == 1 else "python3"


def _with_site_packages(env: dict[str, str], folder: Path) -> dict[str, str]:
    """Add the packages of a virtual environment to PYTHONPATH. Its own Python works only where it was made."""
    for pattern in _SITE_PACKAGES:
        packages = min(folder.glob(pattern), default=None)
        if packages:
            paths = [env.get("PYTHONPATH"), f"${{__dirname}}/{packages.relative_to(folder)}"]
            return env | {"PYTHONPATH": ":".join(filter(None, paths))}
    return env


def _checked_program(written: str, folder: Path) -> str:
    """Return the full path of a program. Raises if the bundle has it, but for another system."""
    program = posixpath.normpath(posixpath.join(BUNDLE_PATH, written))
    inside = posixpath.relpath(program, BUNDLE_PATH)
    if inside.startswith(".."):
        return program
    try:
        with (folder / inside).open("rb") as file:
            start = file.read(4)
    except OSError:
        raise unusable_bundle_error(f"it does not have its program {inside[:_QUOTED_CHARS]!r}") from None
    if start.startswith(_FOREIGN_PROGRAMS):
        raise unusable_bundle_error(f"its program {inside[:_QUOTED_CHARS]!r} is for macOS or Windows, and not Linux")
    return program


def _web_address(value: object) -> str | None:
    """Return a value that may be shown as a link, or None."""
    is_address = isinstance(value, str) and value.startswith(("https://", "http://")) and value.isprintable()
    return str(value) if is_address else None
