"""Serves the page's own files. They hold no data, so they need no key."""

from __future__ import annotations

import base64
import hashlib
import re
from functools import partial
from pathlib import Path

from fastapi import APIRouter, Request
from starlette.responses import Response

_FOLDER = Path(__file__).parent / "page"
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# The page's one inline script adds a missing closing slash, without which no other file is found.
(_INLINE,) = re.findall(rb"<script>(.*)</script>", (_FOLDER / "index.html").read_bytes())
_POLICY = (
    "default-src 'none'",
    f"script-src 'self' 'sha256-{base64.b64encode(hashlib.sha256(_INLINE).digest()).decode()}'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser refuses to read any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    # An upgraded gateway must not meet the scripts of the one before.
    "cache-control": "no-cache",
}

router = APIRouter()


async def _send(content: bytes, media_type: str, _: Request) -> Response:
    return Response(content, headers=_HEADERS, media_type=media_type)


for _file in _FOLDER.iterdir():
    if _file.suffix in _MEDIA_TYPES:
        router.add_route(
            "/" if _file.name == "index.html" else f"/console/{_file.name}",
            partial(_send, _file.read_bytes(), _MEDIA_TYPES[_file.suffix]),
            include_in_schema=False,
        )
