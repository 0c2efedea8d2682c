"""Reads in what a server has printed why it does not serve. This module does no I/O.

The output is the server's own, so a fix takes from it only a word that is a plain name of a variable or an option.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from boxd.diagnostics import AddArguments, Fix, SetVariable

_MAX_LINE_CHARS = 500
_MAX_VARIABLES = 4

_IS_MISSING = re.compile(
    r"(?i)\b(required|requires|missing|not (?:set|found|provided|defined|configured|specified)|unset|undefined|KeyError"
    r"|must (?:be )?(?:set|provide|specif)|please (?:set|provide)|no .{0,40}(?:set|found|provided))"
)
_IS_HARMLESS = re.compile(r"(?i)\b(warn|optional|default(?:ing)? to|using default|falling back|deprecat)")
_VARIABLE = re.compile(r"(?<![\w/.-])[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+(?![\w/-]|\.\w)")
# One without an underscore cannot be told from a word in capitals, unless the sentence says what it is.
_SHORT_VARIABLE = re.compile(r"(?:KeyError: |variable:? )['\"`]?([A-Z]{3,})\b|\b([A-Z]{3,})['\"`]? env")
_ERROR_CODE = re.compile(r"(?:ERR|ERROR|E)_\w+|\w+_(?:NOT_FOUND|ERROR|REQUIRED|MISSING)|(?:MISSING|INVALID)_\w+")
_KEY_IN_WORDS = re.compile(r"(?i)\b(api[ _-]?key|token|credentials?|environment variable)\b")

# These are the words of argparse, Click and Typer, Commander, yargs and Cobra.
_REQUIRED_ARGUMENTS = re.compile(
    r"(?i)(?:arguments are required|missing (?:required )?(?:option|argument)s?|required (?:option|flag\(s\)))"
    r":? (?P<named>.+)"
)
_OPTION = re.compile(r"(?<![\w-])--[a-zA-Z][\w-]*")
_WRONG_ARGUMENTS = re.compile(r"(?i)unrecognized arguments|(?:no such|unknown) (?:option|argument|command|flag)")
_USAGE = re.compile(r"(?im)^\s*usage:|(?:provide|specify) .{0,60}argument")

_SERVES_HTTP = re.compile(
    r"(?i)\b(?:listening|running|serving|started|starting|available)\b.{0,60}(?:https?://|\bport:? \d|:\d{4,5}\b)"
    r"|\btransport\b.{0,12}\b(?:sse|streamable|http)\b"
)
_SERVES_STDIO = re.compile(r"(?i)\b(?:on|over|via|using|transport)\W{1,3}stdio\b|\bstdio (?:transport|mode|server)")
_HTTP_ARGUMENT = re.compile(r"(?i)(?P<option>--?[\w-]+=)?(?:sse|http|streamable[-_]?http)")
_USE_STDIO = ("--transport", "stdio")
_SPOILED_REPLY = re.compile(r'^[^{].*\{\s*"(?:jsonrpc|id|result)".*"(?:jsonrpc|result)"|^\s+"jsonrpc"|^Content-Length:')


@dataclass(frozen=True)
class Diagnosis:
    """Why a server fails, in sentences, and what to change."""

    cause: str
    fixes: tuple[Fix, ...] = ()


def mentions_a_refused_write(text: str) -> bool:
    """Tell whether a reply has the system's words for a read-only file. Many servers give those as a good result."""
    return "ead-only file system" in text  # Python writes the first letter as a capital, and Node does not.


def diagnose_exit(output: str, variables: Collection[str]) -> Diagnosis | None:
    """Tell why a server exited before its first answer, if its output says. `variables` are those that it has."""
    return _diagnose_arguments(_lines(output)) or diagnose_missing_key(output, variables) or _diagnose_usage(output)


def diagnose_silence(output: str) -> Diagnosis | None:
    """Tell why a server that runs does not answer, if its output says."""
    lines = _lines(output)
    if any(map(_SPOILED_REPLY.search, lines)):
        return Diagnosis(
            "Its answer seems to be mixed with other text. Each message must be one line of stdout, with nothing else "
            "on it. Have the server print all else to stderr."
        )
    if any(map(_SERVES_HTTP.search, lines)) and not any(map(_SERVES_STDIO.search, lines)):
        return Diagnosis(
            "It seems to serve HTTP, and boxd speaks to a command on stdin and stdout. "
            "If it has no stdio mode, run it elsewhere and give boxd its --url.",
            (AddArguments(_USE_STDIO, purpose="If it has the usual option for that mode"),),
        )
    return None


def in_the_place_of_http(fix: AddArguments) -> AddArguments:
    """If the fix is for a server of HTTP whose own command asks for that, have it ask for stdio in the same way."""
    for index, word in enumerate(fix.command):
        found = _HTTP_ARGUMENT.fullmatch(word)
        if found and index and fix.arguments == _USE_STDIO:
            arguments = (f"{found['option'] or ''}stdio", *fix.command[index + 1 :])
            return replace(fix, command=fix.command[:index], arguments=arguments, purpose="To ask it for stdio")
    return fix


def diagnose_missing_key(output: str, variables: Collection[str]) -> Diagnosis | None:
    """Tell which variables a server's output or error asks for, beyond the `variables` that it has."""
    complaints = [line for line in _lines(output) if _IS_MISSING.search(line) and not _IS_HARMLESS.search(line)]
    names = []
    for line in complaints:
        names += _VARIABLE.findall(line)
        names += [found[1] or found[2] for found in _SHORT_VARIABLE.finditer(line)]
    names = [name for name in dict.fromkeys(names) if name != "ERROR" and not _ERROR_CODE.fullmatch(name)]
    lacking = [name for name in names if name not in variables][:_MAX_VARIABLES]

    if lacking:
        cause = f"It asks for {' and '.join(lacking)}. A server gets none of your shell's variables by itself."
        return Diagnosis(cause, tuple(map(SetVariable, lacking)))
    if not names and any(map(_KEY_IN_WORDS.search, complaints)):
        fix = SetVariable("NAME", purpose="With the name that its README gives")
        return Diagnosis("It seems to lack a key.", (fix,))
    return None


def _diagnose_arguments(lines: list[str]) -> Diagnosis | None:
    for line in lines:
        required = _REQUIRED_ARGUMENTS.search(line)
        if required:
            arguments: list[str] = []
            for option in _OPTION.findall(required["named"]):
                arguments += [option, "VALUE"]
            return Diagnosis("Its command lacks an argument.", (AddArguments(tuple(arguments or ["ARGUMENT"])),))
        if _WRONG_ARGUMENTS.search(line):
            return Diagnosis("It does not know an argument of its command. boxd's own options go before the `--`.")
    return None


def _diagnose_usage(output: str) -> Diagnosis | None:
    if not any(map(_USAGE.search, _lines(output))):
        return None
    fix = AddArguments(("ARGUMENT",), purpose="If one is missing")
    return Diagnosis("By what it printed, an argument is missing or wrong.", (fix,))


def _lines(output: str) -> list[str]:
    """Return the lines to search. Each is cut short, so that no pattern can take long."""
    return [line[:_MAX_LINE_CHARS] for line in output.splitlines()]
