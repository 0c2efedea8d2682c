"""The page that a browser is shown at the end of a login, by the daemon or by `boxd login`."""

from html import escape

# The page's own address has the login's code, which must get into no cache and no other site's logs.
HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": "default-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}


def success_page(server: str, agent: str | None) -> bytes:
    who = f"The agent {agent}" if agent else "boxd"
    return _page(
        f"{who} is now logged in to {server}",
        f"It can use your account at {server}. You can close this tab.",
        "If you did not start this login yourself, withdraw the access in that account's settings.",
    )


def failure_page(message: str, hint: str) -> bytes:
    return _page("The login has failed", message, hint)


def _page(heading: str, *paragraphs: str) -> bytes:
    lines = [
        '<!doctype html><html lang="en">',
        '<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">',
        f"<title>{escape(heading)}</title>",
        f"<h1>{escape(heading)}</h1>",
        *(f"<p>{escape(paragraph)}</p>" for paragraph in paragraphs),
    ]
    return "\n".join(lines).encode(errors="replace")
