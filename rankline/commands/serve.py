"""`rankline serve`."""

from __future__ import annotations

from contextlib import suppress
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .terminal import RepositoryOption, stopping_on_signals, tell

if TYPE_CHECKING:
    from rankline_server.serve import Supervisor

_TEN_YEARS = 10 * 365 * 86_400


class EngineName(str, Enum):
    triton = "triton"
    local = "local"


class DeviceName(str, Enum):
    cpu = "cpu"
    cuda = "cuda"


class LoggedRequests(str, Enum):
    none = "none"
    problems = "problems"
    all = "all"


def _seconds(meaning: str) -> Any:
    def check(seconds: float) -> float:
        if not 0 < seconds <= _TEN_YEARS:
            raise typer.BadParameter("It takes a number of seconds above 0, up to ten years.")
        return seconds

    return typer.Option(metavar="SECONDS", callback=check, help=meaning)


EngineOption = Annotated[
    EngineName | None,
    typer.Option(
        help="Where the models run: in Triton, or inside the gateway, which has no gRPC "
        "endpoint. The default is triton if it is installed.",
        metavar="triton|local",
    ),
]


def serve(
    repository: RepositoryOption,
    follow: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Keep the repository in step with the one that `releases push` published at this "
            "address.",
        ),
    ] = None,
    follow_interval: Annotated[
        float, _seconds("How often to check that address for changes.")
    ] = 2.0,
    engine: EngineOption = None,
    device: Annotated[
        DeviceName,
        typer.Option(help="Whether the models run on the CPU or on a GPU.", metavar="cpu|cuda"),
    ] = DeviceName.cpu,
    triton_url: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Use a Triton that already serves this repository, instead of starting one. For "
            "TLS, write grpcs://HOST:PORT.",
        ),
    ] = None,
    host: Annotated[
        str, typer.Option(help="The address on which the gateway listens.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The gateway's port, or 0 for any free one.")] = 8080,
    path_prefix: Annotated[
        str,
        typer.Option(
            metavar="/PATH", help="Also answer under this path, for a proxy that does not strip it."
        ),
    ] = "",
    cors_origin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ORIGIN",
            help="Let this site's pages call the gateway from a browser. Repeatable.",
        ),
    ] = None,
    triton_grpc_host: Annotated[
        str,
        typer.Option(
            help="The address on which Triton listens for gRPC. It does not follow --host, since "
            "API keys do not cover gRPC."
        ),
    ] = "127.0.0.1",
    triton_grpc_port: Annotated[
        int, typer.Option(help="Triton's gRPC port, or 0 for any free one.")
    ] = 8001,
    workers: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="How many gateway processes to run. By default there is one for each core, up to "
            "8. A container's CPU quota counts as its cores.",
            metavar="N",
        ),
    ] = None,
    user_cache: Annotated[
        int,
        typer.Option(
            min=0,
            metavar="MB",
            help="Memory for caching retrieval's output for unchanged histories, in each worker "
            "and for each release. 0 turns the cache off.",
        ),
    ] = 32,
    store: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|URL|none",
            envvar="RANKLINE_STORE",
            help="Where events, item changes and erasures are stored: a SQLite file, "
            "redis://HOST:PORT for several replicas, or none. By default it is store.sqlite "
            "in the repository.",
        ),
    ] = None,
    session_ttl: Annotated[
        float, _seconds("A session ends this long after its last event.")
    ] = 86_400,
    max_wait: Annotated[
        float,
        _seconds("Load shedding: answer 503 at once to a request that would queue for longer."),
    ] = 0.5,
    deadline: Annotated[
        float, _seconds("Answer 503 to a request that has waited this long for its turn.")
    ] = 5.0,
    triton_timeout: Annotated[float, _seconds("The time limit for one call to Triton.")] = 2.0,
    client_timeout: Annotated[
        float, _seconds("The time limit for a client to send a request or to read a reply.")
    ] = 10.0,
    idle_timeout: Annotated[
        float,
        _seconds(
            "Close a connection that has been idle this long. Set it above your proxy's own limit."
        ),
    ] = 75.0,
    max_connections: Annotated[
        int,
        typer.Option(
            min=1,
            help="The most connections to each worker. Past it, the longest idle or slowest are "
            "closed.",
            metavar="N",
        ),
    ] = 4096,
    log: Annotated[
        LoggedRequests,
        typer.Option(
            help="Which requests are logged, as JSON lines on standard error.",
            metavar="none|problems|all",
        ),
    ] = LoggedRequests.problems,
    slow: Annotated[float, _seconds("Log a request that takes this long as a problem.")] = 1.0,
    shown_log: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|FOLDER/",
            help="Write the impression log here, with a JSON line for each list served. A folder "
            "gets a file for each day.",
        ),
    ] = None,
) -> None:
    """Serve the live release over HTTP and gRPC, until Ctrl-C or SIGTERM.

    To require API keys, set RANKLINE_READ_KEYS and RANKLINE_WRITE_KEYS.
    """
    with suppress(KeyboardInterrupt), stopping_on_signals():
        from rankline_server.common import options as gateway
        from rankline_server.serve import Options, Supervisor

        options = Options(
            repository,
            engine.value if engine else None,
            triton_url,
            host,
            port,
            triton_grpc_host,
            triton_grpc_port,
            workers,
            follow=follow,
            follow_seconds=follow_interval,
            gateway=gateway.GatewayOptions(
                store=store,
                device=device.value,
                session_seconds=session_ttl,
                read_keys=gateway.keys_in(gateway.READ_KEYS_VARIABLE),
                write_keys=gateway.keys_in(gateway.WRITE_KEYS_VARIABLE),
                queue_seconds=max_wait,
                deadline_seconds=deadline,
                triton_seconds=triton_timeout,
                client_seconds=client_timeout,
                idle_seconds=idle_timeout,
                max_connections=max_connections,
                user_cache_bytes=user_cache << 20,
                log=log.value,
                slow_seconds=slow,
                impression_log=shown_log,
                cors_origins=tuple(map(gateway.checked_origin, cors_origin or ())),
                path_prefix=gateway.checked_prefix(path_prefix),
            ),
        )
        with Supervisor(options, tell) as supervisor:
            announce(supervisor)
            supervisor.watch()


def announce(server: Supervisor) -> None:
    if server.triton_url:
        tell(
            f"Triton's gRPC is at {server.triton_url}, model {server.release.manifest.entry_model}"
        )
    tell(f"Serving release {server.release.name} at {server.url} (docs at {server.url}/docs)")
    tell(f"The console is at {server.url}/")
