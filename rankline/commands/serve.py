"""`rankline serve`."""

from __future__ import annotations

from contextlib import suppress
from enum import Enum
from typing import TYPE_CHECKING, Annotated

import typer

from .terminal import RepositoryOption, stopping_on_signals, tell

if TYPE_CHECKING:
    from rankline_server.supervisor import Supervisor


class Engine(str, Enum):
    triton = "triton"
    local = "local"


EngineOption = Annotated[
    Engine | None, typer.Option(help="Where the models run. By default Triton, if installed.")
]


def serve(
    repository: RepositoryOption,
    engine: EngineOption = None,
    triton_url: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Use this Triton; start none.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The gateway's port; 0 for any free one.")] = 8080,
    triton_grpc_port: Annotated[int, typer.Option(help="Triton's port; 0 for any.")] = 8001,
    workers: Annotated[int, typer.Option(min=1, help="Gateway processes.")] = 1,
) -> None:
    """Serve the live release over HTTP and gRPC, until Ctrl-C or SIGTERM."""
    with suppress(KeyboardInterrupt), stopping_on_signals():
        from rankline_server.supervisor import Options, Supervisor

        chosen = engine.value if engine else None
        options = Options(repository, chosen, triton_url, host, port, triton_grpc_port, workers)
        supervisor = Supervisor(options, tell)
        if supervisor.owns_triton:
            from rankline_training.export.repository import Repository

            # Finishes a promotion that was cut off after its commit.
            Repository.at(repository).follow_live()
        with supervisor:
            announce(supervisor)
            supervisor.watch()


def announce(server: Supervisor) -> None:
    if server.triton_url:
        tell(
            f"Triton's gRPC is at {server.triton_url}, model {server.release.manifest.entry_model}"
        )
    tell(f"Serving release {server.release.name} at {server.url} (docs at {server.url}/docs)")
