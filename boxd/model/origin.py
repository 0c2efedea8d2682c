"""The `origin` of a spec, which says from which published entry `boxd install` made it.

The docstring of the model is published in the OpenAPI document.
"""

from typing import Annotated, Literal

from pydantic import Field

from boxd.model.base import Model, Text

OriginSource = Literal["registry", "file", "bundle"]
_Words = Annotated[list[Text], Field(max_length=1000, fail_fast=True)]


class ServerOrigin(Model):
    """Where an installed server came from. It has no say in what runs, and holds no key and no answer but switches.

    `layout` has the values that the entry gave the spec, with `${input:KEY}` where an answer of the user's went. From
    it, an upgrade tells the answers and the later edits from what the entry said.
    """

    source: OriginSource
    # The entry's own name and version.
    name: Text
    version: Text = ""
    # The package or the remote address that was chosen among the entry's.
    kind: Literal["npm", "pypi", "oci", "mcpb", "remote", "bundle"]
    identifier: Text
    package_version: Text | None = None
    # The answers that leave no value in the spec to read them from: booleans, and those that were left empty.
    switches: Annotated[dict[Text, Literal["true", "false", ""]], Field(max_length=1000, fail_fast=True)] = {}
    # By their places, such as `args` or `env.API_KEY`.
    layout: Annotated[dict[Text, Text | _Words], Field(max_length=1200, fail_fast=True)] = {}
