"""Recognizes the lines in which an installer says that a package needs another version of Python or Node."""

import re

from boxd.commandline.command import Ecosystem

_SIGNS: tuple[tuple[Ecosystem, re.Pattern[str]], ...] = (
    # uv, and then pip, which has one wording for a package that it has and one for those that it has skipped.
    ("python", re.compile(r"(?:does not satisfy|requires) Python ?([<>=!~][<>=!~\d.,* ]{0,100}[\d*])")),
    ("python", re.compile(r"incompatible with the \w+'s Python requirement: `([^`]{1,100})`")),
    ("python", re.compile(r"requires a different Python: \S+ not in '([^']{1,100})'")),
    ("python", re.compile(r"require a different python version: .* Requires-Python ([<>=!~\d.,* ]{1,100})$")),
    # npm warns of `engines`, or with engine-strict refuses.
    ("node", re.compile(r"""(?:EBADENGINE|notsup) +[Rr]equired: *\{.{0,100}?node"?: *['"]([^'"]{1,100})['"]""")),
)
# uv lists the releases that a package has wheels for, like `cp311`, if it has none for this one and no source either.
_WHEELS_FOUND = "with the following Python ABI tag"
_RELEASE_OF_WHEEL = re.compile(r"`cp3(\d{1,2})m?`")


def unmet_runtimes(line: str) -> dict[Ecosystem, str]:
    """Return the range of versions that one line of an installer's output asks for, if it asks for any."""
    for ecosystem, sign in _SIGNS:
        found = sign.search(line)
        if found:
            return {ecosystem: found[1]}

    releases = [int(minor) for minor in _RELEASE_OF_WHEEL.findall(line.partition(_WHEELS_FOUND)[2])]
    return {"python": f">=3.{min(releases)},<3.{max(releases) + 1}"} if releases else {}
