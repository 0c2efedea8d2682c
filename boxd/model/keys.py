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
_NAME_AND_SEPARATOR = re.compile(r"""(?<![\w.-])(?P<name>[\w.-]++)(?P<separator>\\?["']?\s*+[=:]\s*+|\s++)""")
_QUOTED_VALUE = re.compile(r"""\\?"(?P<double>[^"]*?)\\?"|'(?P<single>[^']*+)'""")
_BARE_VALUE = re.compile(r"""[^\s&;"']++""")
_AUTH_SCHEME = re.compile(r"(?i)(?:bearer|basic|token|apikey)\s++")
# Something else fills these in: `${secret:NAME}`, `${NAME}` and `$NAME`. A word that is only `$NAME` reaches no shell.
_REFERENCE = re.compile(r"\$?\$\{[^{}]*\}|(?!^\$\w+$)\$[A-Z_][A-Z0-9_]*")
_SWITCH_OR_PATH = re.compile(r"(?i:true|false|none)|(?:~|\.\.?)?/.*\.\w{2,5}|(?:~|\.\.?)/.*")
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
_LONG_TOKEN = re.compile(r"[A-Za-z0-9_+-]{16,}+(?:\.[A-Za-z0-9_-]{16,}+)*+=*+")
_WELL_KNOWN_START = re.compile(r"(?:[sprk]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AKIA|AIza|eyJ|ntn_|hf_|tvly-)")
_UUID = re.compile(r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_HEXADECIMAL = re.compile(r"(?i)[0-9a-f]{32,}")
# What follows these is a commit or a digest, which is random and public.
_BEFORE_A_HASH = ("@", "#", "sha256:", "sha256=", "/commit/", "/archive/")
_PATH = re.compile(r"(?:-[\w-]+=|\w+=)?(?:file://|~|\.\.?)?/")
_WORD_OF_A_LINE = re.compile(r"""[^\s"']++""")
_BEFORE_A_LINE = re.compile(r"-[eilux]*c")
_MIN_RANDOM_CHARS = 16
# Only the end of a name says whether it is a key's, so a long name is not searched whole.
_NAME_ENDING_CHARS = 20


@dataclass(frozen=True, order=True)
class _Span:
    """A range of characters in one word."""

    start: int
    end: int


def shown_args(args: Sequence[str]) -> list[str]:
    """Return the arguments with HIDDEN in the place of each key."""
    return [_hide(word, _key_spans(word, previous)) for previous, word in _with_previous(args)]


def shown_url(url: str) -> str:
    """Return the URL with HIDDEN in the place of each key."""
    return shown_args([url])[0]


def shown_command(command: str | list[str]) -> str | list[str]:
    """Return a command, which is a line for the shell or a list of words, with HIDDEN in the place of each key."""
    return shown_args(["-c", command])[1] if isinstance(command, str) else shown_args(command)


def keys_in_command(command: str | list[str]) -> list[str]:
    """Return the keys that `shown_command` would hide."""
    return keys_in(["-c", command] if isinstance(command, str) else command)


def keys_in(args: Sequence[str]) -> list[str]:
    """Return the keys that `shown_args` would hide."""
    keys = []
    for previous, word in _with_previous(args):
        keys += [word[span.start : span.end] for span in _key_spans(word, previous)]
    return keys


def may_hold_a_key(args: Sequence[str]) -> bool:
    """Tell whether any argument may hold a key.

    Unlike `keys_in`, this counts `--token $TOKEN`, since a shell would fill that in.
    """
    return any(any(_possible_keys(word, previous)) for previous, word in _with_previous(args))


def restored_args(given: Sequence[str], stored: Sequence[str]) -> list[str]:
    """Undo `shown_args`: return `given` with the stored word in the place of each word that has a hidden key.

    Raises ValueError unless each such word is exactly as `shown_args` showed it.
    """
    stored_by_label: dict[str, list[str]] = {}
    for label, word in zip(_labels(shown_args(stored)), stored, strict=True):
        if label:
            stored_by_label.setdefault(label, []).append(word)

    labels = _labels(given)
    for label in {label for label in labels if label}:
        # If one of several words that look alike was removed, there is no telling which keys were meant to stay.
        if labels.count(label) != len(stored_by_label.get(label, ())):
            raise ValueError(f"{HIDDEN!r} keeps a stored key only in a word that is otherwise as it was shown")

    restored = []
    for label, word in zip(labels, given, strict=True):
        restored.append(stored_by_label[label].pop(0) if label else word)
    return restored


def _with_previous(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Pair each argument with the one before it, which may be the option that it is the value of."""
    return itertools.pairwise(["", *args])


def _labels(shown: Sequence[str]) -> list[str | None]:
    """Return a label for each word that has a hidden key, and None for each other word.

    The label of an option's value includes the option, so that two options cannot swap their keys.
    """
    labels: list[str | None] = []
    for previous, word in _with_previous(shown):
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
    """Find the keys in a word. The spans are in order, and those that overlap are merged."""
    # Blanking the references keeps every position, and keeps a secret's name from being taken for a key.
    blanked = _REFERENCE.sub(lambda found: "$" * len(found[0]), word)
    spans: list[_Span] = []
    for span in sorted(_possible_keys(blanked, previous)):
        is_only_references = not blanked[span.start : span.end].strip("$")
        if is_only_references:
            continue
        if spans and span.start <= spans[-1].end:
            spans[-1] = _Span(spans[-1].start, max(spans[-1].end, span.end))
        else:
            spans.append(span)
    return spans


def _possible_keys(word: str, previous: str) -> Iterator[_Span]:
    """Yield every part of an argument that some sign marks as a key. The parts may overlap."""
    # A line that goes on in the next is one line. This keeps every position.
    word = word.replace("\\\n", "  ")
    yield from _possible_keys_in_one_word(word, previous)

    # It may be a whole command line, as after `sh -c`, whose words each have signs of their own.
    parts = list(_WORD_OF_A_LINE.finditer(word))
    if len(parts) > 1:
        for (previous_part, text), part in zip(_with_previous([each[0] for each in parts]), parts, strict=True):
            for span in (*_passwords(text, previous_part), *_random_tokens(text)):
                yield _Span(part.start() + span.start, part.start() + span.end)


def _possible_keys_in_one_word(word: str, previous: str) -> Iterator[_Span]:
    follows_key_option = _TAKES_A_VALUE.fullmatch(previous) and is_key_name(previous)
    if follows_key_option and not word.startswith("--"):
        yield from _key_in_value(word, _Span(0, len(word)))
    yield from _keys_after_names(word, is_a_line=bool(_BEFORE_A_LINE.fullmatch(previous)))
    yield from _passwords(word, previous)
    yield from _random_tokens(word)


def _keys_after_names(word: str, *, is_a_line: bool) -> Iterator[_Span]:
    """Yield the keys that follow their name within the word, as in `--token=KEY` or `X-Token: KEY`.

    In a line for the shell, a value ends at a space.
    """
    position = 0
    while found := _NAME_AND_SEPARATOR.search(word, position):
        position = found.end()
        is_only_space = found["separator"].isspace()
        # Options begin with the first, and npm's settings for keys with the second.
        if is_only_space and not found["name"].startswith(("-", "_")):
            continue
        if not is_key_name(found["name"]) or word.startswith(("//", "--"), position):
            continue

        span = _value_at(word, position, is_the_rest=found.start() == 0 and not is_only_space and not is_a_line)
        if span:
            position = span.end
            yield from _key_in_value(word, span)


def _passwords(word: str, previous: str) -> Iterator[_Span]:
    """Yield the passwords in `--user NAME:PASSWORD`, in URLs and in connection strings."""
    option, equals, _ = word.partition("=")
    login = None
    if previous in _USER_OPTIONS:
        login = _LOGIN.fullmatch(word)
    elif equals and option in _USER_OPTIONS:
        login = _LOGIN.fullmatch(word, len(option) + 1)
    if login:
        yield _Span(*login.span("key"))

    for pattern in _PASSWORDS:
        for found in pattern.finditer(word):
            yield _Span(*found.span("key"))


def _random_tokens(word: str) -> Iterator[_Span]:
    """Yield the parts that look random, unless they are in a path or are a public hash."""
    if _PATH.match(word):
        return
    for found in _LONG_TOKEN.finditer(word):
        if _looks_random(found[0]) and not word.endswith(_BEFORE_A_HASH, 0, found.start()):
            yield _Span(*found.span())


def _value_at(word: str, start: int, *, is_the_rest: bool) -> _Span | None:
    """Find the extent of the value that begins at `start`.

    With `is_the_rest`, the whole word is one name and its value, so the value may hold any character.
    """
    if is_the_rest:
        return _Span(start, len(word))
    quoted = _QUOTED_VALUE.match(word, start)
    if quoted:
        return _Span(*quoted.span(quoted.lastgroup or 0))
    scheme = _AUTH_SCHEME.match(word, start)
    bare = _BARE_VALUE.match(word, scheme.end() if scheme else start)
    return _Span(*bare.span()) if bare else None


def _key_in_value(word: str, span: _Span) -> Iterator[_Span]:
    """Yield the key in a value whose name is that of a key, unless the value is a file's path or a switch."""
    scheme = _AUTH_SCHEME.match(word, span.start, span.end)
    start = scheme.end() if scheme else span.start
    if start < span.end and not _SWITCH_OR_PATH.fullmatch(word, start, span.end):
        yield _Span(start, span.end)


def is_key_name(name: str) -> bool:
    """Tell whether the name of an option or a variable says that its value is a key, as API_TOKEN does."""
    return bool(_KEY_NAME.search(name[-_NAME_ENDING_CHARS:])) and not name.startswith(("--no-", "--max-"))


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
        if len(part) >= _MIN_RANDOM_CHARS and is_mixed:
            return True
    return False
