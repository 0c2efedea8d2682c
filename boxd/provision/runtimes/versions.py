"""Ranges of versions, as Python's packaging, Poetry and npm write them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from packaging.version import Version

_MAX_RANGE_CHARS = 200
# One condition, like `>=22`, `^3.11` or `20.x`. What marks a prerelease or a build is dropped.
_CONDITION = re.compile(
    r"(?P<operator>[<>]=?|==?|!=|~[=>]?|\^)?\s*v?(?P<version>(?:\d+|[xX*])(?:\.(?:\d+|[xX*])){0,2})"
    r"(?:[-+][\w.+-]+)?(?:[\s,]+|$)"
)
_FROM_TO = re.compile(r"(\S+)\s+-\s+(\S+)")


@dataclass(frozen=True)
class VersionRange:
    """Some versions of a runtime. A version is among them if it meets any of the alternatives."""

    # The range as it was written.
    text: str
    alternatives: tuple[SpecifierSet, ...]

    def __contains__(self, version: Version) -> bool:
        return any(version in alternative for alternative in self.alternatives)

    def edges(self) -> Iterator[Version]:
        """Yield each version at which the range may begin."""
        for alternative in self.alternatives:
            for condition in alternative:
                edge = Version(condition.version.removesuffix(".*"))
                yield Version(f"{edge.major}.{edge.minor}.{edge.micro}")
                yield Version(f"{edge.major}.{edge.minor}.{edge.micro + 1}")
                yield Version(f"{edge.major}.{edge.minor + 1}")
                yield Version(f"{edge.major + 1}")


def have_a_common_version(ranges: Sequence[VersionRange]) -> bool:
    """Tell whether any version, released or not, is in all of these ranges."""
    candidates = {Version("0")}
    for versions in ranges:
        candidates.update(versions.edges())
    return any(all(candidate in versions for versions in ranges) for candidate in candidates)


def python_range(text: str) -> VersionRange:
    """Parse a range like that of `requires-python`. This raises ValueError."""
    _check_length(text)
    # Many packages were published with `>=3.6.*`, which installers read without the wildcard.
    specifiers = SpecifierSet(re.sub(r"([<>]=?\s*[\d.]+)\.\*", r"\1", text))
    versions = VersionRange(" ".join(text.split()), (specifiers,))
    # The operator `===` takes any text, and this raises unless that is a version.
    list(versions.edges())
    return versions


def npm_range(text: str) -> VersionRange:
    """Parse a range as npm or Poetry writes it, in which `22` stands for every 22.x.y. This raises ValueError."""
    _check_length(text)
    alternatives = []
    for alternative in re.split(r"\|\|?", text):
        rest = _FROM_TO.sub(r">=\1 <=\2", alternative).strip()
        conditions = []
        while rest:
            found = _CONDITION.match(rest)
            if not found:
                raise ValueError(f"{text!r} is not a range of versions")
            conditions += _as_specifiers(found["operator"] or "=", found["version"])
            rest = rest[found.end() :]
        alternatives.append(SpecifierSet(",".join(conditions)))
    return VersionRange(" ".join(text.split()), tuple(alternatives))


def _as_specifiers(operator: str, version: str) -> list[str]:
    """Translate one of npm's conditions, whose version may be incomplete, into Python's."""
    numbers = [int(number) for number in re.findall(r"\d+", re.split("[xX*]", version)[0])]
    if not numbers:
        return []
    first = _join(numbers)
    match operator:
        case ">=" | "<" | "~=":
            return [f"{operator}{first}"]
        case ">":
            return [f">={_after(numbers)}"]
        case "<=":
            return [f"<{_after(numbers)}"]
        case "!=":
            return [f"!={first}.*"]
        case "^":
            return [f">={first}", f"<{_after(numbers[:1])}"]
        case "~" | "~>":
            return [f">={first}", f"<{_after(numbers[:2])}"]
    return [f"=={first}.*"]


def _after(numbers: Sequence[int]) -> str:
    """Return the first version that does not begin with these numbers."""
    return _join([*numbers[:-1], numbers[-1] + 1])


def _join(numbers: Sequence[int]) -> str:
    return ".".join(map(str, numbers))


def _check_length(text: str) -> None:
    if len(text) > _MAX_RANGE_CHARS:
        raise ValueError(f"a range of versions may have up to {_MAX_RANGE_CHARS} characters")
