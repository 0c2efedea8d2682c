"""Serves the page's files, under a policy that lets nothing else run or load."""

import base64
import functools
import hashlib
import re
from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.responses import RedirectResponse

from boxd.errors import NotFoundError

router = APIRouter(include_in_schema=False)

_PAGE = Path(__file__).with_name("page")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".json": "application/json",
    ".svg": "image/svg+xml",
}


@router.get("/console")
async def to_the_page() -> Response:
    return RedirectResponse("console/")


@router.get("/console/{name:path}")
async def page_file(name: str) -> Response:
    if (file := _files().get(name or "index.html")) is None:
        raise NotFoundError("The console has no such file.", "Open /console/.")
    return Response(file.read_bytes(), headers=_headers(), media_type=_TYPES[file.suffix])


@functools.cache
def _files() -> dict[str, Path]:
    return {file.relative_to(_PAGE).as_posix(): file for file in _PAGE.rglob("*") if file.suffix in _TYPES}


@functools.cache
def _headers() -> dict[str, str]:
    # An import map can only be inline, and so can the script that acts when a file does not load.
    inline = re.findall(rb'(?s)<script(?: type="importmap")?>(.*?)</script>', (_PAGE / "index.html").read_bytes())
    hashes = (f"'sha256-{base64.b64encode(hashlib.sha256(script).digest()).decode()}'" for script in inline)
    policy = (
        "default-src 'none'",
        f"script-src 'self' {' '.join(hashes)}",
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
