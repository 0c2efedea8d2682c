"""The commands `login` and `logout`."""

import asyncio
import itertools
import re
import shlex
from typing import Annotated
from urllib.parse import urlsplit

from typer import Argument, Option

from boxd.cli import fixes, output
from boxd.cli.connection import save_server, try_spec
from boxd.cli.logins.flow import describe_login, is_no_mcp_server, log_in, report_tools
from boxd.cli.parameters import ServerName
from boxd.client import Box, BoxError
from boxd.errors import ConflictError, InvalidRequestError, RemoteFailedError
from boxd.model.keys import shown_url
from boxd.model.remote import is_http_url

ForAgent = Annotated[str | None, Option(metavar="NAME", help="For this agent, which has a login of its own.")]

# These parts of a host's name do not say whose server it is.
_COMMON_LABELS = ("mcp", "api", "www")


def login(
    name: Annotated[str, Argument(metavar="NAME|URL", help="A remote server. One given by its URL is saved first.")],
    url: Annotated[str | None, Option("--url", metavar="URL", help="First save this server as NAME.")] = None,
    agent: ForAgent = None,
    no_browser: Annotated[bool, Option("--no-browser", help="Print the address on stdout, and wait.")] = False,
    port: Annotated[
        int | None, Option(metavar="N", min=0, max=65535, help="The port that the browser comes back to.")
    ] = None,
    timeout: Annotated[float | None, Option(metavar="SECONDS", min=0.001, help="Give up after this long.")] = None,
) -> None:
    """Log in to a remote server, in your browser. Over ssh, paste the address that the browser ends on."""
    is_a_url = "/" in name
    if is_a_url and url:
        raise InvalidRequestError("There are two URLs.", "Give a URL alone, or a name and --url.")
    if is_a_url:
        name = _save_unless_known(None, name)
    elif url:
        name = _save_unless_known(name, url)

    log_in(name, agent, opens_browser=not no_browser, port=port, timeout_sec=timeout)
    report_tools(name, agent)


def logout(name: ServerName, agent: ForAgent = None) -> None:
    """Delete the login to a remote server, and have its tokens revoked."""
    result = asyncio.run(Box().logout(name, agent=agent))
    if not result["was_signed_in"]:
        output.note(f"There was no login to {describe_login(name, agent)}.")
        return
    output.note(f"Logged out of {describe_login(name, agent)}.")
    if not result["was_revoked"]:
        output.warning("The provider has not confirmed that it revoked the tokens. Withdraw the access on its site.")


def name_for(url: str) -> str:
    """Propose a server's name, such as "example" for https://mcp.example.com/mcp."""
    *labels, _top_level = (urlsplit(url).hostname or "").split(".")
    telling = [label for label in labels if label not in _COMMON_LABELS and re.fullmatch("[a-z][a-z0-9-]*", label)]
    return telling[0] if telling else "remote"


def _save_unless_known(name: str | None, url: str) -> str:
    """Return the name of the saved server that has this URL, which is saved now if there is none."""
    if not is_http_url(url):
        raise InvalidRequestError("That is not a server's URL.", "Give one like https://mcp.example.com/mcp.")
    urls = {server["name"]: server.get("url") for server in asyncio.run(Box().servers())}
    name = name or next((known for known in urls if urls[known] == url), None) or _free_name(url, urls)
    if name in urls and urls[name] != url:
        raise ConflictError(
            f"There is a server named {name} already.",
            f"If it is this one, run `boxd login {shlex.quote(name)}`. If not, run `boxd login NEW_NAME --url URL`.",
        )

    if name not in urls:
        _require_an_mcp_server(url)
        saved = save_server(name, {"url": url}, only_new=True)
        for notice in saved["status"].get("notices", ()):
            output.warning(fixes.text_of(notice))
        output.note(f"Saved {name}.")
    return name


def _free_name(url: str, urls: dict[str, str | None]) -> str:
    """Number the proposed name if another server has it. One whose URL differs at most in a key may be this one."""
    proposed = name_for(url)
    names = itertools.chain([proposed], (f"{proposed}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in urls or urls[name] == shown_url(url))


def _require_an_mcp_server(url: str) -> None:
    """A login does not show this, since a host may offer one for any of its paths."""
    try:
        try_spec({"url": url})
    except BoxError as error:
        if is_no_mcp_server(error):
            raise RemoteFailedError(f"{error.message} Nothing was saved.", error.hint) from None
