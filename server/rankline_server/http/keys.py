"""API keys: some for reading, and others that may also write."""

from __future__ import annotations

import hmac
import ipaddress
import re
from collections.abc import Iterable, Sequence

from starlette.exceptions import HTTPException

from ..common.options import WRITE_KEYS_VARIABLE

Headers = Iterable[tuple[bytes, bytes]]

SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
}
_ANY = {b"*"}
_CHALLENGE = {"www-authenticate": "Bearer"}
_HOST = re.compile(r"(?:\[(?P<address>.+)\]|(?P<name>[^:]+))(?::\d+)?")


class Keys:
    """Reads are open without read keys. Writes are open only with no keys of either kind."""

    def __init__(self, read: Sequence[str], write: Sequence[str], origins: Sequence[str] = ()):
        self.guard_reads, self.guard_writes = bool(read), bool(read or write)
        self._origins = {origin.encode() for origin in origins}
        self._write = [key.encode() for key in write]
        self._any = [key.encode() for key in read] + self._write

    def check(self, headers: Headers, writes: bool) -> None:
        if not writes:
            if self.guard_reads:
                self._known_key(headers)
        elif not self.guard_writes:
            # Any web page could otherwise post events through the browser of a local user.
            sent = dict(headers)
            if _may_be_from_another_site(sent) and sent.get(b"origin") not in self._origins - _ANY:
                raise HTTPException(
                    403,
                    "Without API keys, a page may write only to its own site, over HTTPS or at "
                    "localhost or an IP address, or if --cors-origin names it. Set "
                    f"{WRITE_KEYS_VARIABLE}.",
                )
        elif not _is_among(self._known_key(headers), self._write):
            raise HTTPException(
                403, f"This API key may only read. Writing takes one of {WRITE_KEYS_VARIABLE}."
            )

    def may_write(self, headers: Headers) -> bool:
        try:
            self.check(headers, writes=True)
        except HTTPException:
            return False
        return True

    def knows(self, headers: Headers) -> bool:
        try:
            self._known_key(headers)
        except HTTPException:
            return False
        return True

    def refusal_of_private(self, headers: Headers) -> str | None:
        """Why this caller may not see customers and their histories. None if they may."""
        if not self.guard_writes:
            sent = dict(headers)
            host = sent.get(b"host", b"")
            origin = sent.get(b"origin", host)
            names = host, origin.rpartition(b"//")[2]
            # CORS would let such a page read the reply.
            is_guest = names[1] != host and self._origins & {origin, *_ANY}
            if is_guest or sent.get(b"sec-fetch-site", b"none") not in (b"same-origin", b"none"):
                return "Without API keys, only the gateway's own page may ask."
            # Another site can point its own name at this address, and so become the same origin.
            # A proxy may rewrite the host, but leaves the origin.
            if not all(_is_address(name.decode("latin-1")) for name in names):
                return (
                    "Without API keys, the gateway must be opened as localhost or by its IP "
                    f"address. To use a host name, set {WRITE_KEYS_VARIABLE}."
                )
            return None
        if not self._write:
            return f"They take a write key, and this gateway has none: set {WRITE_KEYS_VARIABLE}."
        try:
            if _is_among(self._known_key(headers), self._write):
                return None
        except HTTPException:
            return "They take a write key, and none that is known was given."
        return "They take a write key, and this key may only read."

    def _known_key(self, headers: Headers) -> bytes:
        key = None
        for name, value in headers:
            if name == b"x-api-key":
                key = value
                break
            if name == b"authorization" and value[:7].lower() == b"bearer ":
                key = value[7:].lstrip()
        if key is None:
            detail = "Send an API key, as `Authorization: Bearer KEY` or `X-API-Key: KEY`."
            raise HTTPException(401, detail, _CHALLENGE)
        if not _is_among(key, self._any):
            raise HTTPException(401, "This API key is not known.", _CHALLENGE)
        return key


def _is_among(key: bytes, known: list[bytes]) -> bool:
    found = False
    for each in known:
        # The time follows the length of the second argument, which the caller knows anyway.
        found |= hmac.compare_digest(each, key)
    return found


def _may_be_from_another_site(sent: dict[bytes, bytes]) -> bool:
    if b"sec-fetch-site" in sent:
        return sent[b"sec-fetch-site"] == b"cross-site"
    # Browsers send that only over HTTPS and to localhost, but always name a write's origin.
    if b"origin" not in sent:
        return False
    host = sent.get(b"host", b"")
    return sent[b"origin"] != b"http://" + host or not _is_address(host.decode("latin-1"))


def _is_address(host: str) -> bool:
    """Whether a Host header names this machine in a way that no name server decides."""
    if not (found := _HOST.fullmatch(host.lower())):
        return False
    try:
        ipaddress.ip_address(found["address"] or found["name"])
    except ValueError:
        return found["name"] == "localhost"
    return True
