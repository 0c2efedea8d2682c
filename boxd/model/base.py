"""The base class of boxd's pydantic models, their common field types, and the wording of validation errors."""

import difflib
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

# The kernel refuses a longer argument or environment entry.
MAX_TEXT_BYTES = 128_000
_MAX_PROBLEMS_SHOWN = 5
_MAX_PROBLEM_CHARS = 1000


class Model(BaseModel):
    """An immutable pydantic model that refuses unknown keys, and treats null as a key that was left out.

    Unknown keys are refused so that a misspelt one never leaves a looser default in force.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = list(cls.model_fields)
        for key in data:
            if key not in known:
                raise ValueError(f"unknown key {key!r}; {cls._advice_for_unknown_key(key, known)}")
        return {key: value for key, value in data.items() if value is not None}

    @classmethod
    def _advice_for_unknown_key(cls, key: str, known: list[str]) -> str:
        """Suggest what the writer may have meant. A subclass can add the mistakes that are usual for it."""
        close = difflib.get_close_matches(key, known, n=1)
        if close:
            return f"did you mean {close[0]!r}?"
        return f"the keys are {', '.join(known)}"


def _check_text(text: str) -> str:
    if "\0" in text:
        raise ValueError("must not contain a NUL character")
    if len(text.encode()) > MAX_TEXT_BYTES:
        raise ValueError(f"must be at most {MAX_TEXT_BYTES} bytes; put larger data in a file")
    return text


def _check_absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError(f"{path!r} must be an absolute path, starting with '/'")
    return path


# A string that can be passed to a process as an argument or in its environment.
Text = Annotated[str, AfterValidator(_check_text)]
AbsolutePath = Annotated[Text, AfterValidator(_check_absolute)]


class FieldError(ValueError):
    """A check of a whole model has found one field at fault. Pydantic gives such an error no location."""

    def __init__(self, field: str, rule: str) -> None:
        super().__init__(f"{field}: {rule}")
        self.field = field


def wrong_fields(error: ValidationError) -> tuple[str, ...]:
    """Return the fields that `describe` names."""
    names = []
    for problem in error.errors(include_input=False)[:_MAX_PROBLEMS_SHOWN]:
        cause = problem.get("ctx", {}).get("error")
        names.append(cause.field if isinstance(cause, FieldError) else _field_name(problem["loc"]))
    return tuple(name for name in dict.fromkeys(names) if name)


def _field_name(location: tuple[int | str, ...]) -> str:
    return ".".join(str(part) for part in location if part != "[key]")


def _shortened(problem: str) -> str:
    """Cut the middle out of a problem that quotes a huge name. The field is at its start, and the rule at its end."""
    if len(problem) <= _MAX_PROBLEM_CHARS:
        return problem
    half = _MAX_PROBLEM_CHARS // 2
    return f"{problem[:half]}...{problem[-half:]}"


def describe(error: ValidationError) -> str:
    """Word a validation error as one sentence that names each wrong field and its rule.

    The values are left out, since they may be secrets.
    """
    problems = []
    for problem in error.errors(include_input=False)[:_MAX_PROBLEMS_SHOWN]:
        field = _field_name(problem["loc"])
        rule = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "model_type":  # Pydantic's own message names a Python class.
            rule = "must be an object"
        problems.append(_shortened(f"{field}: {rule}" if field else rule))

    text = "; ".join(problems)
    return text if text.endswith("?") else f"{text}."
