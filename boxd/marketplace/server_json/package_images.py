"""Reads an OCI package of a `server.json`: its image, and what its arguments for `docker run` ask for."""

import re
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlsplit

from boxd.commandline.docker_run import IGNORED_FLAGS, IGNORED_VALUED, long_name
from boxd.marketplace.entries.checks import quoted, refusal, shown_text
from boxd.marketplace.entries.records import EntryWish
from boxd.marketplace.server_json.fields import PackageFields, SettingFields
from boxd.marketplace.server_json.package_commands import inexact_version_error
from boxd.marketplace.server_json.runtime_arguments import RuntimeArguments

_REFERENCE = re.compile(
    r"(?P<name>(?:[A-Za-z0-9][A-Za-z0-9.-]*(?::\d{1,5})?/)?[a-z0-9][a-z0-9._/-]*)(?::(?P<tag>[^/@]*))?(?:@(?P<digest>.*))?"
)
_TAG = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_MAX_REFERENCE_CHARS = 400
# Every sandbox is made that way, or it makes no difference to one.
_IGNORED_WORDS = {"docker", "run", "-it", *IGNORED_FLAGS}
_IGNORED_VALUED = {"--pull", "--platform", "--user", *IGNORED_VALUED}
_WISHES: dict[str, Literal["mount", "network", "port"]] = {
    "--volume": "mount",
    "--mount": "mount",
    "--network": "network",
    "--net": "network",
    "--add-host": "network",
    "--publish": "port",
}


@dataclass
class PackageImage:
    """How an image is started."""

    # The image's name, with its tag or its digest.
    reference: str
    version: str
    variables: list[SettingFields]
    arguments: list[SettingFields] = field(default_factory=list)
    wishes: list[EntryWish] = field(default_factory=list)


def read_image(package: PackageFields) -> PackageImage:
    """Return what an OCI package runs. Raises InvalidSpecError if boxd does not run it."""
    found = _REFERENCE.fullmatch(package.identifier) if len(package.identifier) <= _MAX_REFERENCE_CHARS else None
    if not found:
        raise refusal(f"{quoted(package.identifier)} is not the name of an image.")
    name = _with_registry(found["name"], package.registry_base_url)
    # Until 2025-10-11, the tag or the digest stood in `version`.
    version = found["digest"] or found["tag"] or package.version
    if _DIGEST.fullmatch(version):
        reference = f"{name}@{version}"
    elif _TAG.fullmatch(version) and not found["digest"]:
        reference = f"{name}:{version}"
    else:
        raise inexact_version_error(version)

    image = PackageImage(reference, version, list(package.environment_variables))
    given = RuntimeArguments(package.runtime_arguments)
    while given:
        _read_run_argument(image, given, name)
    image.arguments += package.package_arguments
    return image


def _with_registry(name: str, base_url: str) -> str:
    """Put the host of `registryBaseUrl` before an image's name, unless that has a host already."""
    first, slash, _ = name.partition("/")
    has_host = slash and ("." in first or ":" in first or first == "localhost")
    if has_host or not base_url:
        return name
    host = _host_of(base_url)
    if not host:
        raise refusal(f"Its registryBaseUrl {quoted(base_url)} is not the address of a registry.")
    return f"{host}/{name}"


def _host_of(base_url: str) -> str | None:
    """Return the host and the port of a `registryBaseUrl`, or None if it has no plain ones."""
    try:
        host = urlsplit(base_url if "//" in base_url else f"//{base_url}").netloc
    except ValueError:
        return None
    return host if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]{0,252}(?::\d{1,5})?", host, re.ASCII) else None


def _read_run_argument(image: PackageImage, given: RuntimeArguments, name: str) -> None:
    word = long_name(given.next_word)
    if word in _IGNORED_WORDS:
        given.take()
    elif word in _IGNORED_VALUED:
        given.take_value()
    elif word == "--env":
        _add_variable(image, given.take_value())
    elif word in _WISHES:
        setting = given.take_value()
        text = setting.value or setting.default or setting.placeholder or setting.description
        image.wishes.append(EntryWish(_WISHES[word], shown_text(text)))
    elif word and f"/{name}".endswith("/" + re.sub(r"(?::[^/]*)?(?:@.*)?$", "", word[:_MAX_REFERENCE_CHARS])):
        # The entry has written the whole line, so what follows its image is for the server.
        given.take()
        image.arguments += given.take_all()
    else:
        raise refusal(f"It gives Docker the argument {quoted(word)}, which only you may give.")


def _add_variable(image: PackageImage, setting: SettingFields) -> None:
    """Read the value of `-e`, which is NAME=VALUE, or a NAME whose value the user gives."""
    name, equals, value = (setting.value or setting.default or "").partition("=")
    fixed_value = value if equals and setting.value else None
    # As with Docker, the line's own value wins. A placeholder there only stands for the declared variable.
    if fixed_value and not re.search("[{$<]", fixed_value):
        image.variables = [variable for variable in image.variables if variable.name != name]
    if not name or any(variable.name == name for variable in image.variables):
        return

    default = value if equals and not setting.value else None
    update = {"name": name, "value": fixed_value, "default": default, "is_repeated": False}
    image.variables.append(setting.model_copy(update=update))
