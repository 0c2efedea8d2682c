"""Reads a `server.json` into a `ServerEntry`. No I/O."""

from typing import Any

from boxd.errors import InvalidSpecError
from boxd.marketplace.entries import (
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
from boxd.model.raw import read_json


def read_server_json(document: object) -> ServerEntry:
    """Read a file's bytes, its parsed JSON, or a registry's reply that wraps it. Raises InvalidSpecError."""
    if isinstance(document, bytes):
        document = read_json(document)
    if isinstance(document, dict) and isinstance(document.get("server"), dict):
        document = document["server"]
    if not isinstance(document, dict) or not isinstance(document.get("name"), str):
        raise InvalidSpecError("That is not the server.json of an MCP server: it has no name.", "Give such a file.")

    options = []
    unusable = []
    for package in document.get("packages") or ():
        if package["registryType"] in ("npm", "pypi", "oci", "mcpb"):
            options.append(_read_package(package))
        else:
            unusable.append(UnusableOption(package["identifier"], "boxd does not install this type of package."))
    for remote in document.get("remotes") or ():
        inputs: list[EntryInput] = []
        headers = tuple(NamedTemplate(item["name"], _template(item, inputs)) for item in remote.get("headers", ()))
        url = remote["url"]
        options.append(InstallOption("remote", url, inputs=tuple(inputs), url=(url,), headers=headers))
    return ServerEntry(
        name=document["name"],
        title=document.get("title"),
        description=document.get("description", ""),
        version=document.get("version", ""),
        repository_url=document.get("repository", {}).get("url"),
        website_url=document.get("websiteUrl"),
        options=tuple(options),
        unusable=tuple(unusable),
    )


def _read_package(package: dict[str, Any]) -> InstallOption:
    kind = package["registryType"]
    name = package["identifier"]
    version = package.get("version")
    inputs: list[EntryInput] = []
    args = []
    if kind == "npm":
        args.append(literal_argument("-y", f"{name}@{version}"))
    if kind == "pypi":
        args.append(literal_argument(f"{name}=={version}"))
    for item in package.get("packageArguments", ()):
        option = ((item["name"],),) if item.get("type") == "named" else ()
        args.append(ArgumentTemplate((*option, _template(item, inputs))))
    env = [NamedTemplate(item["name"], _template(item, inputs)) for item in package.get("environmentVariables", ())]
    command = {"npm": "npx", "pypi": "uvx"}.get(kind)
    return InstallOption(
        kind, name, version, package.get("fileSha256"), tuple(inputs), command, tuple(args), tuple(env)
    )


def _template(item: dict[str, Any], inputs: list[EntryInput]) -> Template:
    if "value" in item:
        return (item["value"],)
    key = (item.get("name") or item["valueHint"]).lstrip("-")
    description = item.get("description", "")
    is_required = item.get("isRequired", False)
    inputs.append(EntryInput(key, description, is_required, item.get("isSecret", False), item.get("default")))
    return (InputReference(key),)
