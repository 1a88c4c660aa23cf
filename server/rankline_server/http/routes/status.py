"""The routes that tell how the gateway is: health, metrics and releases."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from typing import Any

import orjson
from fastapi import APIRouter, Request
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from rankline_contract.errors import StorageError
from rankline_contract.manifest.live import read_live
from rankline_contract.manifest.release import RECOMMENDER, Manifest, Release
from rankline_server.telemetry.metrics import MEDIA_TYPE, exposition

from ..problems import RETRY_SOON
from ..replies import ReleaseList
from ..routing import ApiCall, Policy, api_router
from ..runtime import Runtime

# Probes and scrapes are never shed, counted or logged.
api, probes = api_router(), APIRouter()


@api.get(
    "/v1/releases",
    response_model=ReleaseList,
    summary="The repository's releases and variants, and which are served",
)
@Policy(kind=None)
async def releases(call: ApiCall) -> bytes:
    held = call.runtime.releases
    listing = await asyncio.to_thread(_listing, call.loaded.release, held.names_by_variant)
    if remote := held.status.remote:
        listing["remote"] = {"stale_seconds": _age(remote.current_at), "error": remote.error}
    return orjson.dumps(listing | {"refused": held.status.refused})


# Some load balancers probe with HEAD.
@probes.head("/health/live", include_in_schema=False)
@probes.get("/health/live", summary="Whether the process runs")
async def live() -> Response:
    return JSONResponse({"status": "live"})


@probes.head("/health/ready", include_in_schema=False)
@probes.get("/health/ready", summary="Whether requests get an answer")
async def ready(request: Request) -> Response:
    runtime: Runtime = request.app.runtime
    loaded = runtime.releases.current
    # A recommender falls back on popular items, so it stays in the load balancer.
    if not loaded.engine.healthy and loaded.kind != RECOMMENDER:
        detail = f"The models of release {loaded.name} are not ready in Triton."
        raise HTTPException(503, detail, RETRY_SOON)
    faults = {"model": not loaded.engine.healthy, "events": runtime.changes.failing}
    faults["writes"] = not faults["events"] and runtime.writes_fail
    faults["releases"] = bool((remote := runtime.releases.status.remote) and remote.error)
    degraded = [name for name, is_missing in faults.items() if is_missing]
    state = {"status": "ready", "release": loaded.name}
    return JSONResponse(state | {"degraded": degraded} if degraded else state)


@probes.get("/metrics", summary="Prometheus metrics of all workers", response_class=Response)
async def metrics(request: Request) -> Response:
    runtime: Runtime = request.app.runtime
    runtime.keys.check(request.scope["headers"], writes=False)
    loaded, status = runtime.releases.current, runtime.releases.status
    # Every worker would say these alike.
    values: dict[str, float] = {
        "erasure_pending": bool(runtime.eraser.pending),
        "release_behind": status.behind,
        "variants_behind": status.variants_behind,
        "release_switches": status.switches,
        "release_refusals": status.refusals,
        "worker_restarts": status.worker_restarts,
        "triton_restarts": status.triton_restarts,
    }
    if status.triton_up is not None:
        values["triton_up"] = status.triton_up and loaded.engine.healthy
    if status.remote is not None:
        values["remote_stale_seconds"] = _age(status.remote.current_at)
    if runtime.store is not None:
        values["store_up"] = not (runtime.changes.failing or runtime.writes_fail)
    present: list[tuple[str, list[str], float]] = [
        ("release_age_seconds", [loaded.name], round(time.time() - loaded.exported))
    ]
    present += [(name, [], value) for name, value in values.items()]
    # What this turn of the loop has counted is written in the next.
    await asyncio.sleep(0)
    text = await asyncio.to_thread(exposition, runtime.setup.metrics_folder, present)
    return Response(text, media_type=MEDIA_TYPE)


def _age(moment: float) -> float:
    return round(max(time.time() - moment, 0), 1)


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
