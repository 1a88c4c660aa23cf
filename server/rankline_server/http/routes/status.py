"""The routes that tell how the gateway is: health, metrics and releases."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from itertools import chain
from typing import Any

import orjson
from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.responses import Response

from rankline_contract.base.times import iso_seconds
from rankline_contract.errors import StorageError
from rankline_contract.manifest.live import read_live
from rankline_contract.manifest.release import RECOMMENDER, Manifest, Release
from rankline_server.loading.served import Served
from rankline_server.telemetry.ledger import Entry, read_ledgers
from rankline_server.telemetry.metrics import MEDIA_TYPE, exposition

from ..json_routes import Call, Gateway, Route
from ..problems import RETRY_SOON
from ..replies import ReleaseList
from ..runtime import Runtime


def add_status_routes(app: Gateway) -> None:
    runtime = app.runtime

    async def releases(served: Served, _: Call) -> bytes:
        routes = {key: each.release.name for key, each in runtime.releases.traffic.loaded.items()}
        listing = await asyncio.to_thread(_listing, served.release, routes)
        return orjson.dumps(listing | {"refused": runtime.releases.refused})

    summary = "The repository's releases and variants, and which are served"
    app.add_json_route(Route("GET", "/v1/releases", releases, summary, ReleaseList, kind=None))

    # Some load balancers probe with HEAD.
    @app.head("/health/live", include_in_schema=False)
    @app.get("/health/live", summary="Whether the process runs")
    async def live() -> Response:
        return _json({"status": "live"})

    @app.head("/health/ready", include_in_schema=False)
    @app.get("/health/ready", summary="Whether requests get an answer")
    async def ready() -> Response:
        served = runtime.served
        # A recommender falls back on popular items, so it stays in the load balancer.
        if not served.engine.healthy and served.kind != RECOMMENDER:
            detail = f"The models of release {served.name} are not ready in Triton."
            raise HTTPException(503, detail, RETRY_SOON)
        faults = {"model": not served.engine.healthy, "events": runtime.changes.failing}
        faults["writes"] = not faults["events"] and runtime.writes_fail
        degraded = [name for name, is_missing in faults.items() if is_missing]
        state = {"status": "ready", "release": served.name}
        return _json(state | {"degraded": degraded} if degraded else state)

    @app.get("/metrics", summary="Prometheus metrics of all workers", response_class=Response)
    async def metrics(request: Request) -> Response:
        runtime.keys.check_read(request.scope["headers"])
        folder = runtime.options.metrics_folder
        counts = [loaded.state.meter.ledger for loaded in runtime.releases.loaded]
        own = [ledger for ledger in (*counts, runtime.gauges) if not ledger.is_shared]
        shared = read_ledgers(folder) if folder else ()
        entries = chain(_present_state(runtime), shared, *(ledger.entries() for ledger in own))
        return Response(await asyncio.to_thread(exposition, entries), media_type=MEDIA_TYPE)


def _present_state(runtime: Runtime) -> list[Entry]:
    """What every worker would say alike."""
    served, status = runtime.served, runtime.releases.status
    values = {
        "erasure_pending": bool(runtime.eraser.pending),
        "release_behind": status.behind,
        "variants_behind": status.variants_behind,
        "release_switches": status.switches,
        "release_refusals": status.refusals,
        "worker_restarts": status.worker_restarts,
        "triton_restarts": status.triton_restarts,
    }
    if status.triton_up is not None:
        values["triton_up"] = status.triton_up and served.engine.healthy
    if runtime.store is not None:
        values["store_up"] = not (runtime.changes.failing or runtime.writes_fail)
    age = time.time() - iso_seconds(served.release.manifest.created)
    entries: list[Entry] = [(name, (), [float(value)]) for name, value in values.items()]
    return [*entries, ("release_age_seconds", (served.name,), [round(age)])]


def _listing(serving: Release, routes: dict[str, str]) -> dict[str, Any]:
    live, manifests = None, []
    with suppress(StorageError):
        live = read_live(serving.repository)
    for folder in (serving.repository / serving.manifest.entry_model).glob("[0-9]*"):
        with suppress(StorageError):
            manifests.append(Manifest.read(folder))
    releases = [
        {
            "release": str(manifest.number),
            "created": manifest.created,
            "kind": manifest.kind,
            "format": manifest.model_format,
            "live": live is not None and live.number == manifest.number,
        }
        for manifest in sorted(manifests, key=lambda manifest: manifest.number)
    ]
    variants = live.listing() if live else []
    return {
        "serving": serving.name,
        "live": live and str(live.number),
        "held": live is not None and live.held,
        "releases": releases,
        "variants": [row | {"serving": routes.get(row["variant"])} for row in variants],
    }


def _json(content: dict[str, Any]) -> Response:
    return Response(orjson.dumps(content), media_type="application/json")
