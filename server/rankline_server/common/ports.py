"""Finds and claims TCP ports, with errors that say which option to change."""

from __future__ import annotations

import errno
import ipaddress
import socket

from rankline_contract.errors import ServingError

LOOPBACK = "127.0.0.1"
_BACKLOG = 2048


def free_port() -> int:
    """A loopback port that nothing uses at this moment."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


def listen(host: str, port: int, flag: str) -> socket.socket:
    """Open a listening socket. `flag` is the option for the port, named like that for the host."""
    if not 0 <= port <= 65535:
        raise ServingError(f"{port} is not a port. Pass {flag} a number from 1 to 65535.")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        # IPv4 first, since clients that are given "localhost" all try it.
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0])
        # asyncio sets TCP_NODELAY only where the socket names its protocol.
        listener = socket.socket(family, kind, protocol)
    except (OSError, UnicodeError) as error:
        advice = f"Change {_host_flag(flag)}."
        raise ServingError(f"Cannot listen on {host!r}: {error}. {advice}") from error
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(_BACKLOG)
    except OSError as error:
        listener.close()
        raise ServingError(_explain(error, host, port, flag)) from error
    return listener


def require_free(host: str, port: int, flag: str) -> None:
    """Fail early if a server that is about to start could not have this port."""
    listen(host, port, flag).close()


def bracketed(host: str) -> str:
    """The host as it is written before `:port`."""
    return f"[{host.strip('[]')}]" if ":" in host else host


def reachable(host: str) -> str:
    """Where a local client finds a server that listens on `host`."""
    return {"0.0.0.0": LOOPBACK, "[::]": "[::1]"}.get(bracketed(host), bracketed(host))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _host_flag(port_flag: str) -> str:
    return port_flag.replace("port", "host")


def _explain(error: OSError, host: str, port: int, flag: str) -> str:
    if error.errno == errno.EADDRINUSE:
        return (
            f"Port {port} on {host} is already in use. Stop the program that holds it, or "
            f"choose another port with {flag}."
        )
    if error.errno == errno.EADDRNOTAVAIL:
        return f"{host} is not an address of this machine. Change {_host_flag(flag)}."
    return f"Cannot listen on port {port} of {host}: {error.strerror}. Choose another with {flag}."
