"""A published server as boxd knows it: the ways to install it, and what each way asks of the user.

`server_json.read_server_json` makes these records, and `specs.make_spec` turns one option into a spec.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

# An "mcpb" is the address of a bundle, which has to be fetched. A "bundle" is one whose manifest has been read.
OptionKind = Literal["npm", "pypi", "oci", "mcpb", "remote", "bundle"]
InputFormat = Literal["string", "number", "boolean", "filepath", "directory"]


@dataclass(frozen=True)
class EntryInput:
    """A value that the user can give when installing."""

    # The name under which it is answered. No two inputs of an option have the same.
    key: str
    description: str = ""
    # A required input that has a default needs no answer.
    is_required: bool = False
    is_secret: bool = False
    # Only a repeated input has a tuple.
    default: str | tuple[str, ...] | None = None
    choices: tuple[str, ...] = ()
    format: InputFormat = "string"
    is_repeated: bool = False
    # The range of a number.
    minimum: float | None = None
    maximum: float | None = None
    # An example to show in an empty field. It is never used as a value.
    placeholder: str = ""
    # The word, such as "Bearer", that the template has in front of it. An answer that repeats the word loses it.
    auth_scheme: str = ""
    # Whether the template lacks that word instead, so that it is put in front of an answer that has no other.
    adds_auth_scheme: bool = False


@dataclass(frozen=True)
class InputReference:
    """The place in a template where an input's value goes."""

    key: str


# The pieces of one value. A piece of text is literal: nothing in it is filled in, and it is not escaped.
Template = tuple[str | InputReference, ...]


@dataclass(frozen=True)
class ArgumentTemplate:
    """Words of a command line that belong together, such as an option and its value.

    They are left out if one of their inputs has no value, and are written once for each value of a repeated input.
    """

    words: tuple[Template, ...]
    # The key of a boolean input. The words are written only if that is true.
    only_if: str | None = None
    # Whether it is an option that may take no value. "true" then writes the first word alone, and "false" nothing.
    may_be_flag: bool = False


@dataclass(frozen=True)
class NamedTemplate:
    """A variable or a header. It is left out if an input has no value. Repeated values are joined with commas."""

    name: str
    value: Template


@dataclass(frozen=True)
class EntryWish:
    """Access that an entry asks for. It is never put into the spec, since only the user can grant it."""

    kind: Literal["mount", "network", "port"]
    # As the entry wrote it, for showing only.
    value: str


@dataclass(frozen=True)
class InstallOption:
    """One way to install a server: a package, an image, a bundle or a remote address."""

    kind: OptionKind
    # A package's name, an image with its tag or digest, or an address.
    identifier: str
    # It is exact. A remote server has none, and a bundle may have none.
    version: str | None = None
    # That of a bundle's file, or of an npm or a PyPI package's.
    sha256: str | None = None
    inputs: tuple[EntryInput, ...] = ()
    # None for an image, whose entry point is the server, and for an "mcpb" or a "remote".
    command: str | None = None
    args: tuple[ArgumentTemplate, ...] = ()
    env: tuple[NamedTemplate, ...] = ()
    url: Template = ()
    headers: tuple[NamedTemplate, ...] = ()
    wishes: tuple[EntryWish, ...] = ()
    # The index in which the entry says that its npm or PyPI package is published. Nothing is ever asked there: the
    # package comes from the index that this machine uses.
    index_url: str | None = None


@dataclass(frozen=True)
class UnusableOption:
    """A package or a remote address of an entry that boxd cannot install."""

    what: str
    reason: str


@dataclass(frozen=True)
class ServerEntry:
    """A published server. Its `options` come best first, and may be none."""

    name: str
    title: str | None = None
    description: str = ""
    version: str = ""
    repository_url: str | None = None
    website_url: str | None = None
    options: tuple[InstallOption, ...] = ()
    unusable: tuple[UnusableOption, ...] = ()


@dataclass(frozen=True)
class StoredSecretAnswer:
    """An answer that stands for a secret which is already stored. No text can be one, so no entry can make one."""

    name: str


# By the key of each input. Only a repeated input takes several values. An empty answer leaves the input without a
# value, even if it has a default.
Answers = Mapping[str, str | Sequence[str] | StoredSecretAnswer]


def literal_argument(*words: str) -> ArgumentTemplate:
    """Return an argument that is always written, and has no input."""
    return ArgumentTemplate(tuple((word,) for word in words))


def keys_in_template(template: Template) -> list[str]:
    """Return the keys of the inputs that a template refers to."""
    return [piece.key for piece in template if isinstance(piece, InputReference)]
