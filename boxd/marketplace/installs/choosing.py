"""Chooses among an entry's options, and tells whether two of them are the same package. No I/O."""

import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from packaging.utils import canonicalize_name

from boxd.errors import InvalidRequestError, InvalidSpecError
from boxd.marketplace.entries.records import InstallOption, ServerEntry
from boxd.model.keys import shown_url
from boxd.model.origin import ServerOrigin

# The tag and the digest at the end of an image's name.
_IMAGE_VERSION = re.compile(r"(:[\w.-]+)?(@[\w:]+)?$")
# On the sites that host releases, the first two parts of a path are the owner and the project.
_PARTS_THAT_NAME_A_PROJECT = 2
_MAX_LISTED = 10


def choose_option(entry: ServerEntry, use: str | None, *, has_images: bool) -> InstallOption:
    """Return the option that `use` names by its kind, its identifier or its number. Without it, return the best."""
    if not entry.options:
        reasons = "".join(f"\n  {each.what}: {each.reason}" for each in entry.unusable[:_MAX_LISTED])
        raise InvalidSpecError(
            f"{entry.name} has no package or remote address that boxd can install.{reasons}",
            "If its documentation gives a command, save that with `boxd add`.",
        )
    if use is None:
        runnable = [option for option in entry.options if has_images or option.kind != "oci"]
        return (runnable or entry.options)[0]

    for number, option in enumerate(entry.options, 1):
        if use in (str(number), option.kind, option.identifier):
            return option
    listed = [f"{number} ({option.kind})" for number, option in enumerate(entry.options[:_MAX_LISTED], 1)]
    reasons = "".join(f" {each.what}: {each.reason}" for each in entry.unusable[:_MAX_LISTED])
    raise InvalidRequestError(
        f"{entry.name} has no option {use[:80]!r} that boxd can install.{reasons}", f"Use one of {', '.join(listed)}."
    )


def choose_successor(entry: ServerEntry, origin: ServerOrigin, *, has_images: bool) -> InstallOption:
    """Return the option of a new version that is most like the one that is installed."""
    installed = package_identity(origin.kind, origin.identifier, origin.package_version)
    same_kind = [option for option in entry.options if option.kind == origin.kind]
    likeliest_first: Sequence[InstallOption] = [
        *(option for option in same_kind if shown_identifier(option) == origin.identifier),
        *(option for option in same_kind if identity_of(option) == installed),
        *same_kind,
        *(option for option in entry.options if option.kind != "remote" and origin.kind != "remote"),
    ]
    return likeliest_first[0] if likeliest_first else choose_option(entry, None, has_images=has_images)


def shown_identifier(option: InstallOption) -> str:
    """Return an option's identifier. An address in somebody's own server.json may have a key in it."""
    return shown_url(option.identifier) if option.kind in ("remote", "mcpb") else option.identifier


def identity_of(option: InstallOption) -> str:
    return package_identity(option.kind, shown_identifier(option), option.version)


def package_identity(kind: str, identifier: str, version: str | None) -> str:
    """Return a text, like `npm:notes`, that all versions of a package have in common, and no other publisher's."""
    match kind:
        case "pypi":
            return f"pypi:{canonicalize_name(identifier)}"
        case "oci":
            return f"oci:{_IMAGE_VERSION.sub('', identifier, count=1)}"
        case "mcpb":
            return f"mcpb:{_project_address(identifier, version)}"
        case "remote":
            return "/".join(identifier.split("/")[:3])
        case _:
            return f"{kind}:{identifier}"


def web_origin(url: str) -> str:
    """Return the scheme, the host and the port of a valid URL, in one spelling."""
    parts = urlsplit(url)
    usual_port = ":443" if parts.scheme == "https" else ":80"
    return f"{parts.scheme}://{parts.netloc.lower().removesuffix(usual_port)}"


def _project_address(url: str, version: str | None) -> str:
    """Return the start of a bundle's address, which stays the same from one release to the next."""
    folders = urlsplit(url).path.split("/")[1:-1]
    kept = []
    for folder in folders[:_PARTS_THAT_NAME_A_PROJECT]:
        if version and folder.removeprefix("v") == version:
            break
        kept.append(folder)
    return "/".join([web_origin(url), *kept])
