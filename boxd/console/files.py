"""Serves the console's files, under a content security policy that lets nothing else run or load."""

import base64
import functools
import hashlib
import re
from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.responses import RedirectResponse

from boxd.errors import NotFoundError

router = APIRouter(include_in_schema=False)

_PAGE_DIRECTORY = Path(__file__).with_name("page")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".json": "application/json",
    ".svg": "image/svg+xml",
}
_INLINE_SCRIPT = re.compile(rb'<script(?: type="importmap")?>(.*?)</script>', re.DOTALL)


@router.get("/console")
async def redirect_to_page() -> Response:
    """Add the final slash, which the page's relative URLs need."""
    return RedirectResponse("console/")


@router.get("/console/{name:path}")
async def get_page_file(name: str) -> Response:
    """Serve one of the page's files."""
    file = _page_files().get(name or "index.html")
    if file is None:
        raise NotFoundError("The console has no such file.", "Open /console/.")
    return Response(file.read_bytes(), headers=_security_headers(), media_type=_MEDIA_TYPES[file.suffix])


@functools.cache
def _page_files() -> dict[str, Path]:
    """Return the files by their paths in URLs. A request can only choose among these, and so can reach no other."""
    files = [file for file in _PAGE_DIRECTORY.rglob("*") if file.suffix in _MEDIA_TYPES]
    return {file.relative_to(_PAGE_DIRECTORY).as_posix(): file for file in files}


def _inline_script_hashes() -> str:
    """Return the hashes by which the policy allows the page's inline scripts.

    An import map can only be inline, and so can the script that acts when a file does not load.
    """
    page = (_PAGE_DIRECTORY / "index.html").read_bytes()
    hashes = []
    for script in _INLINE_SCRIPT.findall(page):
        digest = base64.b64encode(hashlib.sha256(script).digest()).decode()
        hashes.append(f"'sha256-{digest}'")
    return " ".join(hashes)


@functools.cache
def _security_headers() -> dict[str, str]:
    policy = (
        "default-src 'none'",
        f"script-src 'self' {_inline_script_hashes()}",
        "style-src 'self'",
        "connect-src 'self'",
        "img-src 'self' data:",
        "media-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        # With these, no code of the page's can turn a string into markup.
        "require-trusted-types-for 'script'",
        "trusted-types 'none'",
    )
    return {
        "Content-Security-Policy": "; ".join(policy),
        "Cross-Origin-Opener-Policy": "same-origin",
        "Cross-Origin-Resource-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
        "Cache-Control": "no-cache",
    }
