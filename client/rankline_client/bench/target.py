"""What the load generator needs from a protocol."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

from rankline_contract.errors import ConfigError
from rankline_contract.recommender.baselines import BASELINES, POPULAR
from rankline_contract.recommender.order import FROM_MODEL

SOURCES = (FROM_MODEL, *(name for name in BASELINES if name != POPULAR))
"""Replies from these are not fallbacks: those baselines answer only where they are served."""
Outputs = Mapping[str, Sequence[Any]]
"""One sample's answer: each output's name and its values, flat."""
TritonAccess = tuple[str, Mapping[str, str]]
"""The address and the headers with which to ask for Triton's statistics."""

_HEADER_NAME = re.compile(r"[A-Za-z0-9_.-]+")
_HEADER_VALUE = re.compile(r"[ -~]*")


class RequestFailure(NamedTuple):
    """Failures are counted by `reason`, so it holds nothing peculiar to one request."""

    reason: str
    detail: str = ""

    def __str__(self) -> str:
        text = f"{self.reason}: {self.detail[:300]}" if self.detail else self.reason
        return printable(text)


# Without a pause, a closed loop would spin on a server that has died.
PAUSE_AFTER_REFUSAL = 0.01
Done = Callable[[bytes | RequestFailure], None]
Reading = tuple[bool, Sequence[Outputs]] | RequestFailure


class Sender(Protocol):
    """An open way to a server, with every request already encoded."""

    samples: Sequence[Sequence[int]]
    """For each request, the numbers of the samples in it."""
    batch_size: int
    """The answers that one request counts as."""

    def send(self, request: int, done: Done) -> None:
        """Call `done` exactly once, within the timeout, and never before returning."""

    def read(self, reply: bytes, decode: bool) -> Reading:
        """Whether the reply is a fallback and, if `decode`, each sample's outputs."""


class Target(Protocol):
    name: str
    size: int
    """The number of samples."""
    varied: bool
    _triton: TritonAccess | None

    def _connect(self, timeout: float) -> AbstractAsyncContextManager[Sender]: ...


def check_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    """Return the headers with lower-case names. Values may be secrets, so none is quoted."""
    for name, value in (headers or {}).items():
        if not _HEADER_NAME.fullmatch(name) or not _HEADER_VALUE.fullmatch(value):
            raise ConfigError(
                f"The header {name!r} cannot be sent. Use letters, digits and dashes in its "
                "name, and printable ASCII in its value."
            )
    return {name.lower(): value for name, value in (headers or {}).items()}


def printable(text: str) -> str:
    """Blank out control characters, with which a server could steer the terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text).strip()
