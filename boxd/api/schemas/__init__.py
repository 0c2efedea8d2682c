"""The shapes of the API's replies, as TypedDicts. Their docstrings and descriptions are published in /openapi.json.

mypy checks the replies that the routes build against these, and nothing validates a reply at run time. Where a lower
layer makes the JSON, the route casts it, and `tests/e2e/sandbox/test_openapi.py` holds it to its shape.

A name that ends in `Reply` is the whole body of a reply, and one that ends in `Json` is an object that may be part of
one. `TypedDict` comes from typing_extensions, since before Python 3.12 pydantic can describe no other.
"""

from typing import Any

from pydantic import Field


def about(description: str) -> Any:
    """Return the metadata that describes a key, for use in `Annotated`. Unlike a docstring, a subclass inherits it."""
    return Field(description=description)
