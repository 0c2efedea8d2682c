"""The `boxd console` command."""

import os
import webbrowser
from typing import Annotated

from typer import Option

from boxd.cli import output
from boxd.cli.connection import ask, find_daemon


def console(
    no_browser: Annotated[bool, Option("--no-browser", help="Print the sign-in link instead.")] = False,
) -> None:
    """Open the web console, signed in. The link works once."""
    if not no_browser and _open_in_browser():
        output.note("The console is opening in your browser. For a link instead, add --no-browser.")
        return

    output.note("Open this link within 5 minutes. It signs one browser in as an admin.")
    output.result(_create_link(only_for_uid=None))


def _open_in_browser() -> bool:
    """Try to open the console in the user's browser, and return whether that worked."""
    # Without a desktop, `webbrowser` would take a text browser, which cannot run the page.
    if not any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")):
        return False
    # Other users can read a browser's command line, so this link works only for this user.
    return webbrowser.open(_create_link(only_for_uid=os.geteuid()))


def _create_link(*, only_for_uid: int | None) -> str:
    address = find_daemon()
    # A uid of this machine means nothing to a daemon that is reached over TCP.
    uid = only_for_uid if address.socket else None
    link: str = ask("POST", "/v1/console/links", {"uid": uid})["url"]
    if address.url:
        # Behind a proxy, the daemon does not know its own scheme or path.
        return address.url + link[link.index("/console/#") :]
    return link
