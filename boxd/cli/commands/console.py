"""`boxd console`."""

import os
import webbrowser
from typing import Annotated

import typer

from boxd.cli import output
from boxd.cli.connection import ask
from boxd.client._address import Address


def console(
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Print the sign-in link instead.")] = False,
) -> None:
    """Open the web console, signed in. The link works once."""
    # Without a desktop, `webbrowser` would take a text browser, which cannot run the page.
    has_a_browser = any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    # Other users can read a browser's command line, so that link is tied to this one.
    if has_a_browser and not no_browser and webbrowser.open(_link(os.geteuid())):
        return output.note("The console is opening in your browser. For a link instead, add --no-browser.")
    output.note("Open this link within 5 minutes. It signs one browser in as an admin.")
    return output.result(_link(None))


def _link(uid: int | None) -> str:
    address = Address.find(None, None)
    url: str = ask("POST", "/v1/console/links", {"uid": uid if address.socket else None})["url"]
    # Behind a proxy, the daemon does not know its own scheme or path.
    return address.url + url[url.index("/console/#") :] if address.url else url
