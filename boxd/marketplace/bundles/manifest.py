"""Reads the manifest of an unpacked bundle into a `ServerEntry`."""

import os
import posixpath
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError

from boxd.errors import InvalidSpecError
from boxd.marketplace.bundles.variables import BundleVariables, UserSetting
from boxd.marketplace.entries.checks import quoted, shown_text, web_address
from boxd.marketplace.entries.records import ArgumentTemplate, InstallOption, NamedTemplate, ServerEntry
from boxd.marketplace.server_json.fields import PublishedFields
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
_SITE_PACKAGES = re.compile(r"(?:server/)?[^/]*venv/[lL]ib/(?:[^/]+/)?site-packages")
# Compiled modules for Linux, which load only in the release of Python that their name gives.
_COMPILED_MODULE = re.compile(r"\.cpython-3(?P<minor>\d{1,2})-[\w-]*linux-gnu\.so$")
# How the programs of macOS and of Windows begin.
_FOREIGN_PROGRAMS = (b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"MZ")


class _StartOverride(PublishedFields):
    """What one platform has in the place of the usual command, arguments or variables."""

    command: Text | None = None
    args: _Words | None = None
    env: _Variables | None = None


class _McpConfig(_StartOverride):
    """How the server is started."""

    platform_overrides: dict[str, _StartOverride] = Field(default_factory=dict)


class _BundledServer(PublishedFields):
    """The `server` of a manifest."""

    type: Literal["node", "python", "uv", "binary"]
    entry_point: Text = ""
    mcp_config: _McpConfig = _McpConfig()


class _Compatibility(PublishedFields):
    """Where a bundle runs. The versions in its `runtimes` are read when the server starts."""

    platforms: list[Text] = Field(default_factory=list)


class _BundleManifest(PublishedFields):
    """The keys of a manifest that boxd uses. They mean the same in each version, and in a .dxt file."""

    name: Annotated[Text, Field(min_length=1, max_length=200)]
    display_name: Text = ""
    version: _Word = ""
    description: Text = ""
    homepage: Any = None
    repository: Any = None
    server: _BundledServer
    compatibility: _Compatibility = _Compatibility()
    user_config: dict[Text, UserSetting] = Field(default_factory=dict, max_length=200, fail_fast=True)


def read_bundle(folder: Path, digest: str) -> ServerEntry:
    """Return the entry of an unpacked bundle. Raises if it has no valid manifest, or is not for Linux. This blocks."""
    manifest = _read_manifest(folder)
    platforms = manifest.compatibility.platforms
    if platforms and "linux" not in platforms:
        raise unusable_bundle_error(f"it is made for {quoted(', '.join(platforms))}, and sandboxes run Linux")

    repository = manifest.repository
    return ServerEntry(
        name=shown_text(manifest.name),
        title=shown_text(manifest.display_name) or None,
        description=shown_text(manifest.description),
        version=shown_text(manifest.version),
        repository_url=web_address(repository.get("url") if isinstance(repository, dict) else repository),
        website_url=web_address(manifest.homepage),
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
    except (InvalidSpecError, ValidationError) as error:
        problem = describe(error) if isinstance(error, ValidationError) else error.message
        raise unusable_bundle_error(f"its {MANIFEST} is faulty. {shown_text(problem).rstrip('.')}") from None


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
            program, site_packages = _python_and_its_packages(folder)
            if site_packages:
                # A virtual environment's own Python works only where it was made.
                paths = [env.get("PYTHONPATH"), f"${{__dirname}}/{site_packages}"]
                env["PYTHONPATH"] = ":".join(filter(None, paths))
    elif "/" in program or (server.type == "binary" and program == server.entry_point):
        program = _checked_program(program, folder)

    arguments = tuple(ArgumentTemplate(words) for words in variables.arguments(args))
    named = tuple(NamedTemplate(name, variables.template(value)) for name, value in env.items())
    return InstallOption(
        kind="bundle",
        identifier=shown_text(manifest.name),
        version=shown_text(manifest.version) or None,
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


def _python_and_its_packages(folder: Path) -> tuple[str, str | None]:
    """Return the name of the Python to run, and the packages of the bundle's virtual environment if it has one.

    The name has a release if all of the compiled modules are for one.
    """
    minors = set()
    site_packages = []
    # This follows no link. With many that lead to one directory, a small bundle could take hours to search.
    for directory, _, names in os.walk(folder):
        minors |= {found["minor"] for found in map(_COMPILED_MODULE.search, names) if found}
        inside = os.path.relpath(directory, folder)
        if _SITE_PACKAGES.fullmatch(inside):
            site_packages.append(inside)
    python = f"python3.{minors.pop()}" if len(minors) == 1 else "python3"
    return python, min(site_packages, default=None)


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
        raise unusable_bundle_error(f"it does not have its program {quoted(inside)}") from None
    if start.startswith(_FOREIGN_PROGRAMS):
        raise unusable_bundle_error(f"its program {quoted(inside)} is for macOS or Windows, and not Linux")
    return program
