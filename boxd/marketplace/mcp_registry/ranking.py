"""Decides which of a registry's servers match the words of a search, and in which order they are shown."""

import re
from collections.abc import Iterable, Sequence

from boxd.errors import InvalidRequestError
from boxd.marketplace.mcp_registry.records import RegistryRecord

MAX_WORDS = 8
MAX_SEARCH_CHARS = 200

# Nearly every server has these in its name, so they tell none from another.
_FILLER_WORDS = frozenset({"mcp", "server", "servers"})
# This begins the name of whatever is published from a GitHub account, and says nothing about the server.
_GITHUB_ACCOUNT = "io.github."
_BETWEEN_WORDS = re.compile(r"[\W_]+")

# What a word of the search is worth where it is found. Finding it as a part of a longer word is worth nothing.
_POINTS_IN_NAME = 8
_POINTS_IN_PUBLISHER = 3
_POINTS_IN_TITLE = 2
_POINTS_IN_DESCRIPTION = 1
_POINTS_AT_START_OF_WORD = 4
# For a name that has no other words than those searched for.
_POINTS_FOR_WHOLE_NAME = 4


def search_words(text: str) -> list[str]:
    """Return the words of a search that count. Raises InvalidRequestError."""
    words = list(dict.fromkeys(text.lower().split()))
    if not words:
        raise InvalidRequestError("There is nothing to search for.", "Give a word of the server's name, like `time`.")
    if len(words) > MAX_WORDS or len(text) > MAX_SEARCH_CHARS:
        raise InvalidRequestError(
            f"A search has at most {MAX_WORDS} words and {MAX_SEARCH_CHARS} characters.", "Use fewer words."
        )
    if not "".join(words).isprintable():
        raise InvalidRequestError("The search has characters that cannot be printed.", "Type its words again.")
    return [word for word in words if word not in _FILLER_WORDS] or words


def ranked(records: Iterable[RegistryRecord], words: Sequence[str]) -> tuple[RegistryRecord, ...]:
    """Return the latest version of each server that has all the words, with the best first."""
    latest = {record.name: record for record in records if record.is_latest is not False}
    matches = [record for record in latest.values() if _matches(record, words)]

    def place(record: RegistryRecord) -> tuple[bool, bool, int, int, str]:
        is_named = record.name.lower() in words
        return not is_named, record.status != "active", -_points(record, words), len(record.name), record.name

    return tuple(sorted(matches, key=place))


def _matches(record: RegistryRecord, words: Sequence[str]) -> bool:
    name = record.name.lower()
    if record.status == "deleted":
        return name in words
    text = f"{name.removeprefix(_GITHUB_ACCOUNT)} {record.title} {record.description}".lower()
    # A word with a dot is meant as a part of a full name, like `io.github.alice`.
    return all(word in text or ("." in word and word in name) for word in words)


def _points(record: RegistryRecord, words: Sequence[str]) -> int:
    publisher, _, short_name = record.name.lower().removeprefix(_GITHUB_ACCOUNT).rpartition("/")
    wanted = _words_of(" ".join(words))
    # In a name like `com.example/mcp`, the publisher is all that says what the server is.
    in_name = _words_of(short_name) or _words_of(publisher.split(".", 1)[-1])

    points = _POINTS_IN_NAME * len(wanted & in_name)
    points += _POINTS_IN_PUBLISHER * len(wanted & _words_of(publisher))
    points += _POINTS_IN_TITLE * len(wanted & _words_of(record.title))
    points += _POINTS_IN_DESCRIPTION * len(wanted & _words_of(record.description))
    for word in wanted - in_name:
        if any(longer.startswith(word) for longer in in_name):
            points += _POINTS_AT_START_OF_WORD
    if in_name == wanted:
        points += _POINTS_FOR_WHOLE_NAME
    return points


def _words_of(text: str) -> set[str]:
    return set(_BETWEEN_WORDS.split(text.lower())) - _FILLER_WORDS - {""}
