"""The web console: the files of its page, and the routes that sign a browser in.

The page uses the ordinary API for everything else.
"""

from collections.abc import Callable

from fastapi import APIRouter

from boxd.console import files
from boxd.console.sign_in_routes import make_sign_in_router


def console_routes(local_url: Callable[[], str]) -> tuple[APIRouter, ...]:
    """Return the console's routers. `local_url` gives the daemon's address for a browser on the same machine."""
    return files.router, make_sign_in_router(local_url)
