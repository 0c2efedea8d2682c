"""The web console: its page, and the routes that sign a browser in. The page needs nothing else but the API."""

from collections.abc import Callable

from fastapi import APIRouter

from boxd.console import files
from boxd.console.signing_in import sign_in_routes


def console_routes(local_url: Callable[[], str]) -> tuple[APIRouter, ...]:
    """`local_url` gives the daemon's address for a browser on its machine."""
    return files.router, sign_in_routes(local_url)
