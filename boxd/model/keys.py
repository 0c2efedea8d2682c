"""Finds the API keys and passwords that people write into a command's arguments, or into a URL.

A key is known by the name that it is given under, by its place in a URL, or by looking random. A wrong guess costs
little, since a hidden value is kept when it is written back. `boxd run` may use this, so it must not import pydantic.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

# Stands for a key in replies. Written back, it keeps the stored value.
HIDDEN = "<hidden>"

_KEY_NAME = re.compile(
    r"(?i)(?:key|token|secret|passw(?:or)?d|passphrase|credentials?|authorization|cookie|signature"
    r"|(?:api|access|auth)[-_]?(?:keys|tokens)|pwd"
    r"|(?<![a-z])(?:(?:db|sql|user|admin|root|key|store)?pass|pw|pat|auth|bearer|jwt|sig))$"
)
# A word whose value is the next word: an option, or a header's name as in `--headers Authorization VALUE`.
_TAKES_A_VALUE = re.compile(r"--?[A-Za-z][\w.-]*|(?i:authorization|cookie|api-?key|x-[\w-]+)|[A-Z]\w*+-[\w-]+")
# As curl takes it: `--user NAME:PASSWORD`. In `docker run --user`, a group follows a uid or repeats the name.
_USER_OPTIONS = ("--user", "--login", "--basic-auth")
_LOGIN = re.compile(r"(?!\d+:)(?P<name>[^\s:/]++):(?!\d+$|//|(?P=name)$)(?P<key>.+)")
# A name and what joins it to its value: `--token=`, `TOKEN=`, `X-Token: `, `"token": `, or `--token ` in a whole line.
_NAMED = re.compile(r"""(?<![\w.-])(?P<name>[\w.-]++)(?P<joint>\\?["']?\s*+[=:]\s*+|\s++)""")
_QUOTED_VALUE = re.compile(r"""\\?"(?P<double>[^"]*?)\\?"|'(?P<single>[^']*+)'""")
_BARE_VALUE = re.compile(r"""[^\s&;"']++""")
_AUTH_SCHEME = re.compile(r"(?i)(?:bearer|basic|token|apikey)\s++")
# Something else fills these in: `${secret:NAME}`, `${NAME}` and `$NAME`. A word that is only `$NAME` reaches no shell.
_REFERENCE = re.compile(r"\$?\$\{[^{}]*\}|(?!^\$\w+$)\$[A-Z_][A-Z0-9_]*")
_NO_KEY = re.compile(r"(?i:true|false|none)|(?:~|\.\.?)?/.*\.\w{2,5}|(?:~|\.\.?)/.*")
_PASSWORDS = (
    # In a URL. It may hold a slash or an @, but digits and then a slash are a port.
    re.compile(r"://[^\s:/@]*+:(?!\d+/)(?P<key>(?:(?!://)\S)+)@"),
    # A token in the place of the user's name.
    re.compile(r"://(?P<key>[^\s:/@]{16,}+)@"),
    # In a database's address that has no scheme, such as those of Go's MySQL driver.
    re.compile(r"^(?:[\w-]++=)?[\w.-]++:(?!//)(?P<key>\S+)@(?:tcp\(|unix\(|[\w.-]++:\d{2,5}+(?:/|$))"),
    # In a connection string, where only a semicolon ends a value.
    re.compile(r"(?i);\s*+(?:password|pwd)\s*+=\s*+(?P<key>[^;\"']++);"),
)
_WORD = re.compile(r"[A-Za-z0-9_+-]{16,}+(?:\.[A-Za-z0-9_-]{16,}+)*+=*+")
_WELL_KNOWN_START = re.compile(r"(?:[sprk]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AKIA|AIza|eyJ|ntn_|hf_|tvly-)")
_UUID = re.compile(r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_HEXADECIMAL = re.compile(r"(?i)[0-9a-f]{32,}")
# What follows these is a commit or a digest, which is random and public.
_BEFORE_A_HASH = ("@", "#", "sha256:", "sha256=", "/commit/", "/archive/")
_PATH = re.compile(r"(?:-[\w-]+=|\w+=)?(?:file://|~|\.\.?)?/")
_LEAST_RANDOM_CHARS = 16


@dataclass(frozen=True, order=True)
class _Span:
    start: int
    end: int


def shown_args(args: Sequence[str]) -> list[str]:
    """The arguments, with HIDDEN in the place of each key."""
    return [_hide(word, _key_spans(word, previous)) for previous, word in itertools.pairwise(["", *args])]


def shown_url(url: str) -> str:
    return shown_args([url])[0]


def keys_in(args: Sequence[str]) -> list[str]:
    """What `shown_args` hides."""
    pairs = itertools.pairwise(["", *args])
    return [word[span.start : span.end] for previous, word in pairs for span in _key_spans(word, previous)]


def may_hold_a_key(args: Sequence[str]) -> bool:
    """Unlike `keys_in`, this counts `--token $TOKEN`, since a shell would fill that in."""
    return any(any(_candidates(word, previous)) for previous, word in itertools.pairwise(["", *args]))


def restored_args(given: Sequence[str], stored: Sequence[str]) -> list[str]:
    """`given`, with the stored word for each that is written as `shown_args` showed it. Raises ValueError."""
    originals: dict[str, list[str]] = {}
    for label, word in zip(_labels(shown_args(stored)), stored, strict=True):
        if label:
            originals.setdefault(label, []).append(word)
    labels = _labels(given)
    for label in set(filter(None, labels)):
        # With one of several alike words removed, there is no telling which keys were meant to stay.
        if labels.count(label) != len(originals.get(label, ())):
            raise ValueError(f"{HIDDEN!r} keeps a stored key only in a word that is otherwise as it was shown")
    return [originals[label].pop(0) if label else word for label, word in zip(labels, given, strict=True)]


def _labels(shown: Sequence[str]) -> list[str | None]:
    """What tells each word with a hidden key from the others. That takes in its option, so that no two swap keys."""
    labels: list[str | None] = []
    for previous, word in itertools.pairwise(["", *shown]):
        if HIDDEN not in word:
            labels.append(None)
        elif word == HIDDEN and _TAKES_A_VALUE.fullmatch(previous):
            labels.append(f"{previous} {word}")
        else:
            labels.append(word)
    return labels


def _hide(word: str, spans: list[_Span]) -> str:
    pieces = []
    position = 0
    for span in spans:
        pieces += [word[position : span.start], HIDDEN]
        position = span.end
    return "".join(pieces) + word[position:]


def _key_spans(word: str, previous: str) -> list[_Span]:
    """In order, and with none overlapping another."""
    # Blanking the references keeps every position, and keeps a secret's name from being taken for a key.
    blanked = _REFERENCE.sub(lambda found: "$" * len(found[0]), word)
    spans: list[_Span] = []
    for span in sorted(_candidates(blanked, previous)):
        if not blanked[span.start : span.end].strip("$"):
            continue
        if spans and span.start <= spans[-1].end:
            spans[-1] = _Span(spans[-1].start, max(spans[-1].end, span.end))
        else:
            spans.append(span)
    return spans


def _candidates(word: str, previous: str) -> Iterator[_Span]:
    if _TAKES_A_VALUE.fullmatch(previous) and _is_a_keys_name(previous) and not word.startswith("--"):
        yield from _value(word, _Span(0, len(word)))
    yield from _named_values(word)
    option, equals, _ = word.partition("=")
    if previous in _USER_OPTIONS or (equals and option in _USER_OPTIONS):
        login = _LOGIN.fullmatch(word, 0 if previous in _USER_OPTIONS else len(option) + 1)
        if login:
            yield _Span(*login.span("key"))
    for pattern in _PASSWORDS:
        for found in pattern.finditer(word):
            yield _Span(*found.span("key"))
    if not _PATH.match(word):
        for found in _WORD.finditer(word):
            if _looks_random(found[0]) and not word.endswith(_BEFORE_A_HASH, 0, found.start()):
                yield _Span(*found.span())


def _named_values(word: str) -> Iterator[_Span]:
    position = 0
    while found := _NAMED.search(word, position):
        position = found.end()
        is_joined = bool(found["joint"].strip()) or found["name"].startswith("-")
        if not is_joined or not _is_a_keys_name(found["name"]) or word.startswith(("//", "--"), position):
            continue
        span = _value_at(word, position, is_the_rest=found.start() == 0 and not found["joint"].isspace())
        if span:
            position = span.end
            yield from _value(word, span)


def _value_at(word: str, start: int, *, is_the_rest: bool) -> _Span | None:
    """With `is_the_rest` the word is one name and its value, so the value may hold any character."""
    if is_the_rest:
        return _Span(start, len(word))
    quoted = _QUOTED_VALUE.match(word, start)
    if quoted:
        return _Span(*quoted.span(quoted.lastgroup or 0))
    scheme = _AUTH_SCHEME.match(word, start)
    bare = _BARE_VALUE.match(word, scheme.end() if scheme else start)
    return _Span(*bare.span()) if bare else None


def _value(word: str, span: _Span) -> Iterator[_Span]:
    """The key in the value of something that is named like one, if it is not a file's path or a switch."""
    scheme = _AUTH_SCHEME.match(word, span.start, span.end)
    start = scheme.end() if scheme else span.start
    if start < span.end and not _NO_KEY.fullmatch(word, start, span.end):
        yield _Span(start, span.end)


def _is_a_keys_name(name: str) -> bool:
    return bool(_KEY_NAME.search(name[-20:])) and not name.startswith(("--no-", "--max-"))


def _looks_random(text: str) -> bool:
    if _UUID.search(text) or _HEXADECIMAL.fullmatch(text):
        return True
    if _WELL_KNOWN_START.match(text) and re.search("[A-Z0-9]", text):
        return True
    for part in re.split("[-_.+]", text):
        runs_of_digits = len(re.findall("[0-9]+", part))
        changes_of_case = len(re.findall("[a-z][A-Z]", part))
        # Names like `s3bucketv2` and `getUserById` have some of each, but random text has many.
        is_mixed = runs_of_digits >= 3 or (runs_of_digits >= 1 and changes_of_case >= 3) or changes_of_case >= 6
        if len(part) >= _LEAST_RANDOM_CHARS and is_mixed:
            return True
    return False
