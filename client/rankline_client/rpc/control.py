"""Calls that are too rare for their speed to matter, made by NVIDIA's `tritonclient`."""

from __future__ import annotations

import base64
import os
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rankline_contract.errors import ConfigError

from .channel import CONNECT_SECONDS
from .connection import TIMED_OUT, CallError

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    # A client that shared its connection would inherit the pause after another's failure.
    ("grpc.use_local_subchannel_pool", 1),
    # Despite its name, this is the time allowed for connecting.
    ("grpc.min_reconnect_backoff_ms", int(CONNECT_SECONDS * 1000)),
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
]


class ControlClient:
    """After a failure it connects anew, and so finds a restarted or replaced Triton at once."""

    def __init__(self, address: str, headers: Mapping[str, str], tls: bool = False) -> None:
        # Otherwise gRPC prints each failed handshake and each connection that a proxy retires.
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
        # Slow to import, and a load test over HTTP does without.
        import grpc
        import tritonclient.grpc.aio

        self._triton, self._address = tritonclient.grpc.aio, address
        self._headers = {name: _metadata(name, value) for name, value in headers.items()}
        self._credentials = grpc.ssl_channel_credentials(_trusted()) if tls else None
        # Each call has a client to itself, since closing one cancels all of its calls.
        self._idle: list[Any] = []

    async def call(self, method: str, *arguments: Any, seconds: float | None, **named: Any) -> Any:
        """Call a method of `InferenceServerClient`, or raise CallError."""
        client = self._idle.pop() if self._idle else self._connect()
        try:
            answer = await getattr(client, method)(
                *arguments, headers=self._headers, client_timeout=seconds, **named
            )
        except BaseException as error:
            self._idle.append(client)
            await self.aclose()
            if not isinstance(error, self._triton.InferenceServerException):
                raise
            status = error.status().removeprefix("StatusCode.")
            if seconds and status == "DEADLINE_EXCEEDED":
                raise CallError(TIMED_OUT, f"no answer within {seconds:g} seconds") from None
            raise CallError(f"gRPC {status}", error.message()) from None
        self._idle.append(client)
        return answer

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().close()

    def _connect(self) -> Any:
        return self._triton.InferenceServerClient(
            f"dns:///{self._address}", creds=self._credentials, channel_args=_OPTIONS
        )


def _metadata(name: str, value: str) -> str | bytes:
    """Under a name that ends in -bin, gRPC takes bytes, which it writes in base64."""
    try:
        return base64.b64decode(f"{value}==") if name.endswith("-bin") else value
    except ValueError:
        raise ConfigError(f"The value of the header {name!r} must be in base64.") from None


def _trusted() -> bytes:
    """The certificates that Python's `ssl` trusts. gRPC would use a list of its own."""
    paths = ssl.get_default_verify_paths()
    files = [Path(paths.cafile)] if paths.cafile else []
    files += filter(Path.is_file, Path(paths.capath).glob("*.[0-9]")) if paths.capath else []
    return b"\n".join(file.read_bytes() for file in files)
