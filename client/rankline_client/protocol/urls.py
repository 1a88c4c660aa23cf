"""Checks a server's address once, so that a typing slip is not reported as an outage."""

from __future__ import annotations

from urllib.parse import SplitResult, urlsplit

from rankline_contract.errors import ConfigError

DEFAULT_URL = "http://127.0.0.1:8080"
DEFAULT_GRPC_URL = "127.0.0.1:8001"


def split_http_url(url: str) -> SplitResult:
    """Parse a base URL. A bare `host:port` means plain HTTP."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.query or parts.fragment or any(c.isspace() for c in url):
        raise ConfigError(f"{url!r} is not a gateway address. Write it like {DEFAULT_URL}.")
    return parts._replace(path=parts.path.rstrip("/"))


def split_grpc_url(url: str) -> str:
    """Return the `host:port` of a gRPC address, which may start with `grpc://`."""
    address = url.removeprefix("grpc://").rstrip("/")
    try:
        parts = urlsplit(f"//{address}")
        usable = parts.hostname and parts.port and parts.netloc == address
    except ValueError:
        usable = False
    if not usable or any(c.isspace() or c == "@" for c in address):
        raise ConfigError(f"{url!r} is not a gRPC address. Write it like {DEFAULT_GRPC_URL}.")
    return address
