"""The fields of a `server.json` that boxd reads, under each name that a version of the format has given them.

Unknown fields are ignored, so that a newer version can be read. None of them can reach a spec.
"""

from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator
from pydantic.alias_generators import to_camel

from boxd.model.server import scalar_as_text

MAX_OPTIONS = 50
MAX_INPUTS = 500
_MAX_TEXT_CHARS = 20_000
_MAX_URL_CHARS = 4000
# Some entries name the tool that installs a package, in the place of its type.
_TYPE_OF_TOOL = {"pip": "pypi", "docker": "oci"}

# People write `"default": 8080` and `"default": false`.
_Scalar = Annotated[str, BeforeValidator(scalar_as_text)]
_FEW = Field(max_length=MAX_INPUTS, fail_fast=True)


class PublishedFields(BaseModel):
    """An object in a `server.json` or in a bundle's manifest. A null counts as left out."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data


class JsonFields(PublishedFields):
    """An object whose keys are in camelCase, or in the snake_case of 2025-07-09."""

    model_config = ConfigDict(
        frozen=True, alias_generator=to_camel, validate_by_name=True, str_max_length=_MAX_TEXT_CHARS
    )


class InputFields(JsonFields):
    """A value that is fixed, or that the user gives."""

    description: str = ""
    is_required: bool = Field(False, validation_alias=AliasChoices("isRequired", "is_required", "required"))
    is_secret: bool = False
    format: str = ""
    value: _Scalar | None = None
    default: _Scalar | None = None
    placeholder: _Scalar = ""
    choices: Annotated[list[_Scalar], _FEW] = []


class SettingFields(InputFields):
    """An argument, a variable or a header. Its `value` may name `variables` in braces."""

    type: str = ""
    name: str = ""
    value_hint: str = ""
    is_repeated: bool = False
    variables: Annotated[dict[str, InputFields], _FEW] = {}

    @model_validator(mode="before")
    @classmethod
    def _from_bare_word(cls, data: Any) -> Any:
        return {"type": "positional", "value": data} if isinstance(data, str) else data

    @property
    def is_named(self) -> bool:
        """Whether it is an option, if it is an argument."""
        return bool(self.name) and self.type != "positional"


class TransportFields(JsonFields):
    """How a client talks to a package's server."""

    type: str = "stdio"

    @model_validator(mode="before")
    @classmethod
    def _from_bare_word(cls, data: Any) -> Any:
        return {"type": data} if isinstance(data, str) else data


class PackageFields(JsonFields):
    """One of `packages`. Before the first release, its type was `registry_name` and its identifier `name`."""

    registry_type: str = Field(validation_alias=AliasChoices("registryType", "registry_type", "registry_name"))
    identifier: str = Field(validation_alias=AliasChoices("identifier", "name"))
    version: _Scalar = ""
    registry_base_url: str = ""
    file_sha256: str = ""
    runtime_hint: str = ""
    transport: TransportFields = TransportFields()
    runtime_arguments: Annotated[list[SettingFields], _FEW] = []
    package_arguments: Annotated[list[SettingFields], _FEW] = []
    environment_variables: Annotated[list[SettingFields], _FEW] = []

    @field_validator("registry_type")
    @classmethod
    def _with_its_usual_name(cls, name: str) -> str:
        return _TYPE_OF_TOOL.get(name.lower(), name.lower())


class RemoteFields(JsonFields):
    """One of `remotes`."""

    type: str = Field("streamable-http", validation_alias=AliasChoices("type", "transport_type", "transportType"))
    url: Annotated[str, Field(max_length=_MAX_URL_CHARS)]
    headers: Annotated[list[SettingFields], _FEW] = []
    variables: Annotated[dict[str, InputFields], _FEW] = {}


class RepositoryFields(JsonFields):
    """Where a server's source is."""

    url: str = ""

    @model_validator(mode="before")
    @classmethod
    def _from_bare_url(cls, data: Any) -> Any:
        return {"url": data} if isinstance(data, str) else data


class VersionDetailFields(JsonFields):
    """Where a server's version stood before the first release."""

    version: _Scalar = ""


class ServerFields(JsonFields):
    """The whole file. Its packages and remotes are validated one by one, so that a faulty one spoils no other."""

    name: Annotated[str, Field(min_length=1, max_length=200)]
    title: str = ""
    description: str = ""
    version: _Scalar = ""
    version_detail: VersionDetailFields = VersionDetailFields()
    repository: RepositoryFields = RepositoryFields()
    website_url: str = ""
    packages: Annotated[list[Any], Field(max_length=MAX_OPTIONS)] = []
    remotes: Annotated[list[Any], Field(max_length=MAX_OPTIONS)] = []
