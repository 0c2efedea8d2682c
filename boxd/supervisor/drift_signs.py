"""Tells whether a server's death looks like code that no longer fits its dependencies.

This only decides whether a second install is worth its time. Older dependencies are adopted only if they answer.
"""

import re

from boxd.backends import Exit, ExitReason

# From this status on, a program could not be run or a signal has ended it.
_FIRST_STATUS_OF_THE_SHELL = 126
# A server that catches an exception often prints only its message. These are Python's and Node's own words.
_WORDS_OF_A_MISMATCH = (
    "No module named|cannot import name|has no attribute|unexpected keyword argument"
    "|is not a function|is not a constructor|does not provide an export"
)
# An exception as Python and Node print it, like "ImportError: ..." or "Error [ERR_REQUIRE_ESM]: ...", or its message.
_EXCEPTION = re.compile(
    r"\b(?:\w{0,60}(?:Error|Exception)|\w+NotFound)(?: \[\w+\])?: .*"
    rf"|(?:'NoneType' object )?(?:{_WORDS_OF_A_MISMATCH}).*"
)
_STACK = re.compile(r"(?m)Traceback \(most recent call last\)|^\s+at .*:\d+:\d+")

# What the sandbox lacks or refuses: a file, a program, a host, a right or memory.
_LACKS_SOMETHING = re.compile(
    r"\[Errno |\bE(NOENT|ACCES|PERM|ROFS|NOMEM|NOTFOUND|AI_AGAIN|CONN\w+|NETUNREACH|TIMEDOUT|ADDR\w+)\b|MemoryError"
    r"|(?i:cannot open shared object|out of memory|fetch failed|timed out|name resolution|executable|unable to open)"
    r"|^\w*(Connect|Timeout|Proxy|SSL|URL|HTTP)\w*Error"
)
# A value that was never given, as the code that uses it complains.
_LACKS_A_VALUE = re.compile(
    r"NoneType|not None\b|of (undefined|null)|Received undefined|Invalid URL|^(Key|Index)Error"
    r"|(?i:environment variable|authentication method|(key|token)\b.{0,40}(is required|is missing|must be|not set))"
)

# One piece of code has asked another for a name or a signature that it does not have. That includes a dependency which
# has moved on to the syntax or the library of a newer Python or Node.
_MISMATCH = re.compile(
    r"(Import|ModuleNotFound|Attribute|Type|Name|Syntax|Reference|Pydantic\w+)Error"
    r"|.*(Cannot find (module|package)|ERR_REQUIRE_|ERR_PACKAGE_|ERR_UNSUPPORTED_DIR_IMPORT|ERR_UNKNOWN_BUILTIN_MODULE)"
    rf"|.*({_WORDS_OF_A_MISMATCH})"
)
# The words with which a server asks for a setting. Capitals with an underscore are the name of a variable.
_ASKS_FOR_A_SETTING = re.compile(
    r"\b[A-Z0-9]+_[A-Z0-9_]+\b|(?<!\w)--\w|^(Validation|Zod)Error"
    r"|(?i:key|token|secret|password|credential|auth|log ?in|environment|variable|config|setting|argument|option|usage"
    r"|required(?! for)|missing|provide|specif|not set|not found|not exist|not installed)"
)


def looks_like_drift(ending: Exit, output: str) -> bool:
    """Tell whether other versions of its dependencies could have saved a server that printed this and ended so."""
    if ending.reason is not ExitReason.EXITED or ending.limits_hit.memory or ending.limits_hit.pids:
        return False
    if ending.status is None or ending.status >= _FIRST_STATUS_OF_THE_SHELL:
        return False

    # Earlier exceptions were handled, or have led to the last.
    exceptions = _EXCEPTION.findall(output)
    if not exceptions or _LACKS_SOMETHING.search(exceptions[-1]) or _LACKS_A_VALUE.search(exceptions[-1]):
        return False
    if _MISMATCH.match(exceptions[-1]):
        return True
    return bool(_STACK.search(output)) and not _ASKS_FOR_A_SETTING.search(exceptions[-1])
