"""The base of every model, and the wording of its validation errors."""

import difflib
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

# The kernel refuses a longer argument or environment entry.
MAX_TEXT_BYTES = 128_000


class Model(BaseModel):
    """Refuses unknown keys, so that a misspelt one never leaves a looser default in force."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = list(cls.model_fields)
        for key in data:
            if key not in known:
                raise ValueError(f"unknown key {key!r}; {cls._advice(key, known)}")
        return {key: value for key, value in data.items() if value is not None}

    @classmethod
    def _advice(cls, key: str, known: list[str]) -> str:
        close = difflib.get_close_matches(key, known, n=1)
        return f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(known)}"


def _passable(text: str) -> str:
    if "\0" in text:
        raise ValueError("must not contain a NUL character")
    if len(text.encode()) > MAX_TEXT_BYTES:
        raise ValueError(f"must be at most {MAX_TEXT_BYTES} bytes; put larger data in a file")
    return text


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError(f"{path!r} must be an absolute path, starting with '/'")
    return path


Text = Annotated[str, AfterValidator(_passable)]
AbsolutePath = Annotated[Text, AfterValidator(_absolute)]


def describe(error: ValidationError) -> str:
    """Name each wrong field and its rule. Inputs are left out, since they may be secrets."""
    problems = []
    for problem in error.errors(include_input=False)[:5]:
        field = ".".join(str(part) for part in problem["loc"] if part != "[key]")
        rule = "must be an object" if problem["type"] == "model_type" else problem["msg"].removeprefix("Value error, ")
        problems.append(f"{field}: {rule}" if field else rule)
    text = "; ".join(problems)
    return text if text.endswith("?") else f"{text}."
