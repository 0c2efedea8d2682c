"""Reads a `server.json` of any released version into a `ServerEntry`. No I/O."""

import json
import re
from collections.abc import Callable, Iterable

from pydantic import TypeAdapter, ValidationError

from boxd.errors import BoxdError, InvalidSpecError
from boxd.marketplace.entries.answers import missing_inputs
from boxd.marketplace.entries.checks import is_reserved_variable, quoted, refusal, shown_text, web_address
from boxd.marketplace.entries.records import (
    ArgumentTemplate,
    EntryInput,
    InputReference,
    InstallOption,
    NamedTemplate,
    ServerEntry,
    Template,
    UnusableOption,
    literal_argument,
)
from boxd.marketplace.entries.specs import make_spec
from boxd.marketplace.server_json.fields import PackageFields, RemoteFields, ServerFields, SettingFields
from boxd.marketplace.server_json.index_addresses import read_index_url
from boxd.marketplace.server_json.inputs import InputCollector
from boxd.marketplace.server_json.package_commands import read_npm_command, read_pypi_command
from boxd.marketplace.server_json.package_images import read_image
from boxd.model.base import describe
from boxd.model.config import MEGABYTE
from boxd.model.raw import read_json
from boxd.model.remote import HeaderName
from boxd.model.server import VariableName

MAX_SERVER_JSON_BYTES = MEGABYTE
# Packages come first, since they run in a sandbox. An image needs Docker, so it is the last of them.
_RANKS = {"npm": 0, "pypi": 0, "mcpb": 1, "oci": 2, "remote": 3}
_OTHER_SYSTEM = re.compile(r"(?i)(?<![a-z])(?:darwin|macos|osx|windows|win32|win64)(?![a-z])")
_REMOTE_TYPES = ("streamable-http", "streamable_http", "streamable", "http", "sse")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_HEADER_NAME = TypeAdapter(HeaderName)
_VARIABLE_NAME = TypeAdapter(VariableName)


def read_server_json(document: object) -> ServerEntry:
    """Read a file's bytes, its parsed JSON, or a registry's reply that wraps it.

    Raises InvalidSpecError if that is no `server.json`. A fault in one package or remote only makes that one unusable.
    """
    server = _read_fields(document)
    options = []
    unusable = []
    # The older transport goes last.
    remotes = sorted(server.remotes, key=lambda remote: isinstance(remote, dict) and remote.get("type") == "sse")
    for read, listed in ((_read_package, server.packages), (_read_remote, remotes)):
        for fields in listed:
            try:
                options.append(_tried(read(fields)))
            except ValidationError as error:
                unusable.append(UnusableOption(_label(fields), shown_text(describe(error))))
            except BoxdError as error:
                unusable.append(UnusableOption(_label(fields), shown_text(error.message)))

    return ServerEntry(
        name=shown_text(server.name),
        title=shown_text(server.title) or None,
        description=shown_text(server.description),
        version=shown_text(server.version or server.version_detail.version),
        repository_url=web_address(server.repository.url),
        website_url=web_address(server.website_url),
        options=tuple(sorted(options, key=_rank)),
        unusable=tuple(unusable),
    )


def _read_fields(document: object) -> ServerFields:
    if _size_of(document) > MAX_SERVER_JSON_BYTES:
        raise InvalidSpecError("The server.json is larger than 1 MB.", "Check that it is the right file.")
    if isinstance(document, bytes):
        document = read_json(document)
    if isinstance(document, dict) and "name" not in document and "server" in document:
        document = document["server"]
    try:
        return ServerFields.model_validate(document)
    except ValidationError as error:
        raise InvalidSpecError(
            f"That is not the server.json of an MCP server: {shown_text(describe(error))}",
            "Give a file that has the server's name, and its packages or remotes.",
        ) from None


def _size_of(document: object) -> int:
    if isinstance(document, bytes):
        return len(document)
    try:
        return len(json.dumps(document, ensure_ascii=False, separators=(",", ":")))
    except RecursionError:
        raise InvalidSpecError("The server.json is nested too deeply.", "Check that it is the right file.") from None


def _read_package(fields: object) -> InstallOption:
    package = PackageFields.model_validate(fields)
    kind = package.registry_type
    if kind not in ("npm", "pypi", "oci", "mcpb"):
        raise refusal(f"boxd does not install packages of the type {quoted(kind)}.")
    if package.transport.type != "stdio":
        raise refusal(f"It serves {quoted(package.transport.type)}, and boxd runs a package over stdio.")
    if kind == "mcpb":
        return _read_bundle_address(package)
    sha256 = package.file_sha256.lower()
    if sha256 and not _SHA256.fullmatch(sha256):
        raise refusal(f"Its fileSha256 {quoted(package.file_sha256)} is not a SHA-256 hash.")

    collector = InputCollector()
    if kind == "oci":
        image = read_image(package)
        if sha256 and image.version != f"sha256:{sha256}":
            raise refusal("It has a fileSha256, and an image has no one file to check. It can be named by its digest.")
        env = _read_table(image.variables, collector.variable, _may_be_variable)
        args = _read_arguments(image.arguments, collector)
        inputs = tuple(collector.inputs.values())
        wishes = tuple(image.wishes)
        return InstallOption("oci", image.reference, image.version, inputs=inputs, args=args, env=env, wishes=wishes)

    command = read_npm_command(package) if kind == "npm" else read_pypi_command(package)
    env = _read_table(package.environment_variables, collector.variable, _may_be_variable)
    args = (literal_argument(*command.words), *_read_arguments(command.arguments, collector))
    return InstallOption(
        kind="npm" if kind == "npm" else "pypi",
        identifier=command.name,
        version=command.version,
        sha256=sha256 or None,
        inputs=tuple(collector.inputs.values()),
        command=command.launcher,
        args=args,
        env=env,
        index_url=read_index_url(package.registry_base_url),
    )


def _read_bundle_address(package: PackageFields) -> InstallOption:
    """Read an `mcpb` package. Its inputs are those of the bundle's own manifest, so the entry's are not read."""
    url = web_address(package.identifier)
    if not url or "{" in url:
        raise refusal(f"{quoted(package.identifier)} is not the address of a bundle.")
    sha256 = package.file_sha256.lower()
    if not _SHA256.fullmatch(sha256):
        raise refusal("It has no valid fileSha256, so boxd could not tell whether it got the right bundle.")
    return InstallOption("mcpb", url, shown_text(package.version) or None, sha256)


def _read_remote(fields: object) -> InstallOption:
    remote = RemoteFields.model_validate(fields)
    if remote.type not in _REMOTE_TYPES:
        raise refusal(f"boxd does not speak the transport {quoted(remote.type)}.")
    collector = InputCollector()
    url = collector.url(remote.url.strip(), remote.variables)
    headers = _read_table(remote.headers, collector.header, lambda name: _is_valid(_HEADER_NAME, name))
    inputs = tuple(collector.inputs.values())
    return InstallOption("remote", shown_text(remote.url), inputs=inputs, url=url, headers=headers)


def _read_arguments(settings: Iterable[SettingFields], collector: InputCollector) -> tuple[ArgumentTemplate, ...]:
    return tuple(collector.argument(setting, position) for position, setting in enumerate(settings, 1))


def _read_table(
    settings: Iterable[SettingFields], read: Callable[[SettingFields], Template], may_set: Callable[[str], bool]
) -> tuple[NamedTemplate, ...]:
    """Read variables or headers. One that an entry may not set is left out, if the server can do without it."""
    table: dict[str, NamedTemplate] = {}
    for setting in settings:
        if not may_set(setting.name):
            if setting.is_required or setting.value:
                raise refusal(f"It needs to set {quoted(setting.name)}, which an entry may not do.")
        elif setting.name not in table:
            table[setting.name] = NamedTemplate(setting.name, read(setting))
    return tuple(table.values())


def _may_be_variable(name: str) -> bool:
    return _is_valid(_VARIABLE_NAME, name) and not is_reserved_variable(name)


def _is_valid(adapter: TypeAdapter[str], text: str) -> bool:
    try:
        adapter.validate_python(text)
    except ValidationError:
        return False
    return True


def _tried(option: InstallOption) -> InstallOption:
    """Return the option if it gives a spec, so that nobody is asked for values and then refused."""
    if option.kind != "mcpb":
        answers = {wanted.key: _sample_answer(wanted, option) for wanted in missing_inputs(option, {})}
        numbers = {key: number for number, key in enumerate(answers)}
        make_spec(option, answers, lambda key: f"sample{numbers[key]}")
    return option


def _sample_answer(wanted: EntryInput, option: InstallOption) -> str:
    if wanted.choices:
        return wanted.choices[0]
    # "1" is a number, a boolean, a name and a port.
    return "https://example.com" if option.url[:1] == (InputReference(wanted.key),) else "1"


def _rank(option: InstallOption) -> int:
    # An entry may list a bundle for each system, and only the file's name tells them apart.
    if option.kind == "mcpb" and _OTHER_SYSTEM.search(option.identifier.rpartition("/")[2]):
        return len(_RANKS)
    return _RANKS[option.kind]


def _label(fields: object) -> str:
    """Name a package or a remote that may be malformed."""
    keys = ("registryType", "registry_type", "registry_name", "identifier", "name", "url")
    texts = [fields.get(key) for key in keys] if isinstance(fields, dict) else []
    return shown_text(" ".join(text for text in texts if isinstance(text, str))) or "one without a name"
