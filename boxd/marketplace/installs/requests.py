"""What a client sends to install a server or to upgrade one.

The docstrings of the models are published in the OpenAPI document.
"""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from boxd.marketplace.entries.answers import MAX_REPEATS
from boxd.model.base import AbsolutePath, Model, Text
from boxd.model.server import scalar_as_text


def _as_texts(answer: object) -> list[object]:
    """Make each answer a list. For a union of a text and a list, pydantic's errors would name its own insides."""
    values = [scalar_as_text(value) for value in (answer if isinstance(answer, list) else [answer])]
    if not all(isinstance(value, str) for value in values):
        raise ValueError("must be a text, a number or a boolean, or a list of those")
    return values


_Answer = Annotated[
    list[Text],
    Field(max_length=MAX_REPEATS, fail_fast=True),
    BeforeValidator(_as_texts, json_schema_input_type=str | list[str]),
]
# By the key of each input. Like a value of a spec, an answer may be `${secret:NAME}`, and has `$${` for `${`.
WrittenAnswers = Annotated[dict[Text, _Answer], Field(max_length=1000, fail_fast=True)]


class EntrySource(Model):
    """A published server: its name in the `registry`, the text of its `server_json`, or a stored `bundle`'s digest."""

    registry: Text | None = None
    server_json: str | None = None
    bundle: Text | None = None

    @model_validator(mode="after")
    def _check_that_there_is_one(self) -> "EntrySource":
        if sum(value is not None for value in (self.registry, self.server_json, self.bundle)) != 1:
            raise ValueError("must have exactly one of registry, server_json and bundle")
        return self


class EntryChoices(Model):
    """What a user has chosen and answered, whether for an install or for an upgrade."""

    version: Text | None = None
    use: Annotated[Text, BeforeValidator(scalar_as_text)] | None = None
    answers: WrittenAnswers = Field(default_factory=dict)
    digest: Text | None = None
    accept: Text | None = None


class InstallRequest(EntryChoices):
    """A server to install, or to preview.

    - `version` is one of the registry's. Without it, the latest is taken.
    - `use` chooses among the entry's options: by kind, by identifier, or by number from 1.
    - `answers` are by the inputs' keys. One may be `${secret:NAME}`, and a repeated input takes a list.
    - `options` are the user's own keys for the spec, such as `box`, as a merge patch.
    - `data_directory` is where a server that would keep data beside its code may get a folder of its own.
    - `look_up` has the preview ask the package index what the server depends on.
    - `digest`, `grants` and `accept` are the preview's `digest`, `grants` and `must_accept`. With `digest`, an entry
      that has changed since is refused.
    """

    source: EntrySource
    name: Text | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    data_directory: AbsolutePath | None = None
    look_up: bool = False
    grants: dict[str, Any] = Field(default_factory=dict)


class UpgradeRequest(EntryChoices):
    """The version that an installed server is to get.

    - Without `source`, it comes from the registry, under the name that the server was installed from.
    - `version`, `use`, `answers`, `digest` and `accept` are as for an install. Only a `version` allows a downgrade.
    - `accept_tools` is the `tools_digest` of the changes that the user has seen, or `any`.
    - `with_home` tries it in the server's kept HOME, and not in an empty one. What it writes there stays.
    """

    source: EntrySource | None = None
    accept_tools: Text | None = None
    with_home: bool = False
