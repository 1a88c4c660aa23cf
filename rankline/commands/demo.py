"""`rankline demo`: the whole path on the bundled purchase log."""

from __future__ import annotations

import lzma
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rankline_releases.text import table

from ..api import functions
from .evaluate import report_text
from .serve import EngineOption, announce
from .terminal import stopping_on_signals, tell

if TYPE_CHECKING:
    from rankline_client import Client
    from rankline_contract.manifest.release import Release

DATA = Path(__file__).parent.parent / "data" / "online-retail"
_CUSTOMER = "12347"
_SHOWN = 6
_TIMED_CUSTOMERS = 500


def demo(
    keep_serving: Annotated[bool, typer.Option("--serve", help="Stay up afterwards.")] = False,
    engine: EngineOption = None,
    port: Annotated[
        int | None, typer.Option(help="The gateway's port: 8080 with --serve, or else a free one.")
    ] = None,
    changes: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="As for train.")
    ] = None,
    sample: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            help="Only write a tenth of the customers' purchases there, as events.csv and "
            "items.csv, to try the other commands on.",
        ),
    ] = None,
) -> None:
    """Train on real purchases, export, serve, and show recommendations, quality and latency."""
    if sample is not None:
        if keep_serving or engine or port is not None or changes:
            raise typer.BadParameter("--sample trains nothing, so it takes no other option.")
        _write_sample(sample)
        return

    from rankline_client import Client
    from rankline_server.common.ports import LOOPBACK, require_free
    from rankline_server.serve import Options, Supervisor
    from rankline_training.config.loading import parse_overrides

    chosen = _usable_engine(engine.value if engine else None)
    port, grpc_port = (8080, 8001) if keep_serving and port is None else (port or 0, 0)
    # Better to hear of a taken port before training than after.
    require_free(LOOPBACK, port, "--port")
    require_free(LOOPBACK, grpc_port, "--port (gRPC then takes a free one)")
    with stopping_on_signals(), tempfile.TemporaryDirectory(prefix="rankline-demo-") as scratch:
        run, repository = Path(scratch, "run"), Path(scratch, "model_repository")
        tell(
            "1/3 Training on a year of a UK gift shop's purchases (Online Retail, Daqing Chen, UCI)"
        )
        events, items, users = (DATA / f"{name}.csv.xz" for name in ("events", "items", "users"))
        functions.train(
            events, run, items=items, users=users, settings=parse_overrides(changes or [])
        )
        tell("2/3 Exporting to ONNX")
        functions.export(run, repository)
        tell("3/3 Starting the servers")
        options = Options(repository, chosen, port=port, triton_grpc_port=grpc_port)
        with Supervisor(options, tell) as server, Client(server.url) as client:
            typer.echo(report_text(functions.evaluate(run)))
            _show_customer(client, server.release)
            typer.echo(f"\n{_latency(client, server.release)}, on the {server.engine} engine.")
            if keep_serving:
                announce(server)
                tell(f"""Try: curl {server.url}/v1/recommend -d '{{"user_id": "{_CUSTOMER}"}}'""")
                with suppress(KeyboardInterrupt):
                    server.watch()


def _write_sample(folder: Path) -> None:
    from rankline_contract.base.files import replacing
    from rankline_contract.errors import StorageError

    events, items = folder / "events.csv", folder / "items.csv"
    if taken := next((path for path in (events, items) if path.exists()), None):
        raise StorageError(f"{taken} exists already. Give --sample another folder.")
    (event_header, *purchases), (item_header, *products) = (
        lzma.decompress((DATA / f"{path.name}.xz").read_bytes()).splitlines(keepends=True)
        for path in (events, items)
    )
    # Those whose id ends in the same digit as that of the customer in the examples.
    purchases = [row for row in purchases if row.split(b",")[0].endswith(_CUSTOMER[-1].encode())]
    bought = {row.split(b",")[1] for row in purchases}
    products = [row for row in products if row.split(b",")[0] in bought]
    folder.mkdir(parents=True, exist_ok=True)
    for path, rows in ((events, [event_header, *purchases]), (items, [item_header, *products])):
        with replacing(path) as scratch:
            scratch.write_bytes(b"".join(rows))
    typer.echo(
        f"Wrote {len(purchases):,} purchases to {events} and {len(products):,} products to {items}."
    )
    tell(
        "They are from Online Retail, by Daqing Chen (UCI Machine Learning Repository, CC BY 4.0)."
    )


def _usable_engine(asked: str | None) -> str | None:
    """Settled before training, which takes minutes."""
    from rankline_contract.errors import ServingError
    from rankline_server.supervisor.triton.install import obstacle

    if asked == "local" or (reason := obstacle()) is None:
        return asked
    if asked is not None:
        raise ServingError(reason)
    tell(f"The demo runs on the local engine, since Triton cannot run here. {reason}")
    return "local"


def _show_customer(client: Client, release: Release) -> None:
    from rankline_training.reading import read_attributes

    items = read_attributes(DATA / "items.csv.xz", "item")
    titles = dict(zip(items.ids, items.text["Description"], strict=True))
    history = release.open_snapshot().find(_CUSTOMER).items
    bought = [release.pipeline.catalogue.ids[item] for item in history[::-1]]
    lists = {
        f"Customer {_CUSTOMER} recently bought": bought[:_SHOWN],
        "Recommended": client.recommend(_CUSTOMER, k=_SHOWN).ids,
        "Recommended, new to this customer": client.recommend(
            _CUSTOMER, k=_SHOWN, exclude_seen=True
        ).ids,
    }
    for heading, ids in lists.items():
        typer.echo(f"\n{heading}\n{table([(f'{id_:7}', titles[id_] or '') for id_ in ids])}")


def _latency(client: Client, release: Release) -> str:
    milliseconds = []
    for customer in list(release.open_snapshot().user_ids())[:_TIMED_CUSTOMERS]:
        started = time.perf_counter()
        client.recommend(customer)
        milliseconds.append((time.perf_counter() - started) * 1000)
    cuts = statistics.quantiles(milliseconds, n=100)
    return (
        f"Latency over HTTP for {len(milliseconds)} customers, one at a time: "
        f"p50 {cuts[49]:.1f} ms, p99 {cuts[98]:.1f} ms"
    )
