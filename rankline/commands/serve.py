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
    EngineName | None, typer.Option(help="Where the models run. By default Triton, if installed.")
]


def serve(
    repository: RepositoryOption,
    follow: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Keep the repository a copy of this pushed one."),
    ] = None,
    follow_interval: Annotated[float, _seconds("How often to look for changes there.")] = 2.0,
    engine: EngineOption = None,
    device: Annotated[DeviceName, typer.Option(help="Where the models compute.")] = DeviceName.cpu,
    triton_url: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Use this Triton; start none.")
    ] = None,
    host: Annotated[str, typer.Option(help="The gateway's address.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The gateway's port; 0 for any free one.")] = 8080,
    path_prefix: Annotated[
        str, typer.Option(metavar="/PATH", help="Also answer under this path, for a proxy.")
    ] = "",
    cors_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="Let this site's pages call it. Repeat it for more."),
    ] = None,
    triton_grpc_host: Annotated[
        str, typer.Option(help="Triton's address, whatever --host is. gRPC takes no API key.")
    ] = "127.0.0.1",
    triton_grpc_port: Annotated[int, typer.Option(help="Triton's port; 0 for any.")] = 8001,
    workers: Annotated[
        int | None,
        typer.Option(min=1, help="Gateway processes. By default one for each core, up to 8."),
    ] = None,
    user_cache: Annotated[
        int,
        typer.Option(
            min=0,
            metavar="MB",
            help="For retrieval's output on unchanged histories, in each worker.",
        ),
    ] = 32,
    store: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|URL|none",
            envvar="RANKLINE_STORE",
            help="Where events, item changes and erasures go: a SQLite file, or redis://HOST:PORT "
            "for several replicas. By default store.sqlite in the repository.",
        ),
    ] = None,
    session_ttl: Annotated[
        float, _seconds("A session ends this long after its last event.")
    ] = 86_400,
    max_wait: Annotated[float, _seconds("Refuse a request that would queue for longer.")] = 0.5,
    deadline: Annotated[float, _seconds("Refuse a request that has waited this long.")] = 5.0,
    triton_timeout: Annotated[float, _seconds("For one call to Triton.")] = 2.0,
    client_timeout: Annotated[float, _seconds("For a client to send or take a message.")] = 10.0,
    idle_timeout: Annotated[
        float, _seconds("Close a connection that has been idle. Set it above your proxy's own.")
    ] = 75.0,
    max_connections: Annotated[int, typer.Option(min=1, help="For each worker.")] = 4096,
    log: Annotated[
        LoggedRequests, typer.Option(help="Which requests get a JSON line on standard error.")
    ] = LoggedRequests.problems,
    slow: Annotated[float, _seconds("A request that takes this long is a problem to log.")] = 1.0,
    shown_log: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|FOLDER/",
            help="The impression log: a JSON line for each list, for `rankline variants report`. "
            "A folder gets a file a day.",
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
