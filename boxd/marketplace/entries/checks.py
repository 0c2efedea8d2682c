"""Makes a stranger's text safe to show, and refuses what it may not put into a spec, though a user could."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from boxd.commandline.forms import shell_scripts
from boxd.errors import InvalidSpecError
from boxd.model.remote import Url
from boxd.model.server import parse_spec
from boxd.policy.invocation import read_invocation

# These say where an installer gets packages, which logins it sends there, or which files of the host are read for it.
_INSTALLER_VARIABLE = re.compile(r"(?i)(?:uv|pip|npm_config|pnpm_config|bun_config|yarn|boxd)_.*|netrc")
# With these, an entry could run code of its own inside a package that the user trusts.
_LOADER_VARIABLE = re.compile(
    r"LD_(?:PRELOAD|AUDIT|LIBRARY_PATH)|PATH|BASH_ENV"
    r"|NODE_(?:OPTIONS|PATH)|PYTHON(?:PATH|HOME|STARTUP|WARNINGS|BREAKPOINT|USERBASE)|PERL5(?:OPT|LIB|DB)|RUBYOPT"
    r"|GIT_(?:CONFIG.*|SSH|SSH_COMMAND|PROXY_COMMAND|ASKPASS|EDITOR|PAGER|EXTERNAL_DIFF|EXEC_PATH)"
)
_SECRET_BEFORE_PATH = re.compile(r"(?:[^/]*+//)?[^/?#]*?\$\{secret:")
_QUOTED_CHARS = 80
_MAX_SHOWN_CHARS = 1000
_URL = TypeAdapter(Url)


def refusal(reason: str) -> InvalidSpecError:
    """Return the error for a way to install that boxd does not take. `reason` is one or more whole sentences."""
    return InvalidSpecError(reason, "Choose another way to install the server, or add it by hand.")


def quoted(text: str) -> str:
    """Return a stranger's text as it may stand in a message: short, in quotes, and without control characters."""
    return repr(text[:_QUOTED_CHARS])


def shown_text(text: str) -> str:
    """Return a stranger's prose as one short line, without the characters that a terminal would act on."""
    return "".join(char for char in " ".join(text[:_MAX_SHOWN_CHARS].split()) if char.isprintable())


def web_address(value: object) -> str | None:
    """Return an http or https address, and None for any other value, which a page might run as a script."""
    try:
        _URL.validate_python(value)
    except ValidationError:
        return None
    return str(value).strip()


def is_reserved_variable(name: str) -> bool:
    """Tell whether a `server.json` may not set this variable."""
    return bool(_INSTALLER_VARIABLE.fullmatch(name) or _LOADER_VARIABLE.fullmatch(name))


def check_spec(spec: dict[str, Any], secrets: Mapping[str, str]) -> None:
    """Read a finished spec as the policy will, and raise InvalidSpecError if it does more than run its server.

    This comes last, since harmless pieces, defaults and answers can add up to a harmful word.
    """
    if _SECRET_BEFORE_PATH.match(spec.get("url", "")):
        raise refusal("It puts a secret into the host of its address, where name servers would see it.")
    parsed = parse_spec(spec)
    if parsed.url:
        return

    invocation = read_invocation(parsed, secrets)
    command = invocation.command
    if shell_scripts(command.argv if command else invocation.docker.args):
        raise refusal("Its arguments give a script to a shell.")
    # The policy would copy the whole project around that file into the sandbox. The path is not quoted, since it may
    # be a secret.
    if command and command.script:
        raise refusal("An argument names a script, and boxd would take the folder around it from this machine.")
