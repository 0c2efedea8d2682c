"""Rewrites the JSON that lax writers produce and strict parsers refuse.

A client whose parser refuses a reply cannot tell which request it answered, and so waits for ever.
"""

import re

from pydantic_core import from_json

# How much nesting is kept. Rust's usual parser stops at 128 levels, and the Python SDK's at 200.
KEPT_LEVELS = 100
TOO_DEEP = '"[nested too deeply]"'
# Python refuses to read a number that has many more digits than this.
LONG_NUMBER_DIGITS = 4000

# The closing quote is optional so that a text with an unended string is still read only once.
_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_BRACKETS = re.compile(rf"{_STRING}|(?P<opening>[\[{{])|(?P<closing>[\]}}])")
# A whole surrogate pair, written as two escapes.
_SURROGATE_PAIR = r"\\ud[89ab]..\\ud[c-f].."
_NOT_FINITE = "NaN|-?Infinity"
_LONG_NUMBER = rf"-?\d{{{LONG_NUMBER_DIGITS}}}[\d.eE+-]*"

# Each match of the next two patterns is a long run of what is fine, and then at most one fault. A match for each token
# would be slow.
_ESCAPES = re.compile(
    rf"""
    (?P<fine>(?:
        [^\\]+                  # text with no escape
        | {_SURROGATE_PAIR}
        | \\(?!ud[89a-f]).      # an escape that is no surrogate
    ){{0,1000}})
    (?P<half>(?!{_SURROGATE_PAIR})\\ud[89a-f][0-9a-f]{{2}})?
    """,
    re.IGNORECASE | re.VERBOSE,
)
_VALUES = re.compile(
    rf"""
    (?P<fine>(?:
        {_STRING}
        | [^"NI\d-]+                            # what begins neither a string nor a number
        | (?!{_LONG_NUMBER})-?\d[\d.eE+-]*      # an ordinary number
        | (?!{_NOT_FINITE}|-\d)[NI-]            # a character that only looks like the start of one
    ){{0,1000}})
    (?:(?P<not_finite>{_NOT_FINITE})|(?P<long>{_LONG_NUMBER}))?
    """,
    re.VERBOSE,
)


def parse_strictly(text: str | bytes) -> object:
    """Parse JSON quickly. Raises ValueError for a text that needs mending, or that is no JSON."""
    return from_json(text, allow_inf_nan=False, cache_strings="keys")


def mend(text: str) -> str:
    """Return the same JSON in a form that every parser takes. A text that has that form already stays as it is.

    Half of a surrogate pair becomes U+FFFD, NaN and Infinity become null, and a number with thousands of digits becomes
    a string. If the text is still nested too deeply, a note takes the place of each value below `KEPT_LEVELS`.
    """
    if _is_strict(text):
        return text

    text = mend_values(text)
    return text if _is_strict(text) else _cut_deep_values(text)


def mend_values(text: str) -> str:
    """Do what `mend` does to strings and numbers, and leave the nesting alone."""
    return _VALUES.sub(_mend_value, _ESCAPES.sub(_mend_escape, text))


def _is_strict(text: str) -> bool:
    try:
        parse_strictly(text)
    except ValueError:
        return False
    return True


def _mend_escape(found: re.Match[str]) -> str:
    return found["fine"] + r"\ufffd" if found["half"] else found["fine"]


def _mend_value(found: re.Match[str]) -> str:
    if found["not_finite"]:
        return f"{found['fine']}null"
    if found["long"]:
        return f'{found["fine"]}"{found["long"]}"'
    return found["fine"]


def _cut_deep_values(text: str) -> str:
    """Put `TOO_DEEP` in the place of each array or object that lies below `KEPT_LEVELS`."""
    pieces = []
    depth = 0
    kept_from = 0
    for found in _BRACKETS.finditer(text):
        if found.lastgroup == "opening":
            depth += 1
            if depth == KEPT_LEVELS + 1:
                pieces += [text[kept_from : found.start()], TOO_DEEP]
        elif found.lastgroup == "closing":
            if depth == KEPT_LEVELS + 1:
                kept_from = found.end()
            depth -= 1

    if depth != 0:
        # The brackets do not match, so it is no JSON at all.
        return text
    return "".join(pieces) + text[kept_from:]
