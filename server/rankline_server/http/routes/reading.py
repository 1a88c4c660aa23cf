"""The routes that answer from a release: lists of items, and click probabilities."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Annotated, Any
from urllib.parse import parse_qsl

import numpy as np
import orjson
from fastapi import Path
from pydantic_core import from_json
from starlette.exceptions import HTTPException

from rankline_contract.errors import RanklineError, RequestError, ServingError
from rankline_contract.manifest.release import CLICK
from rankline_contract.recommender.baselines import POPULAR
from rankline_contract.recommender.mapping import StoredEvent
from rankline_contract.recommender.query import DEFAULT_K, MAX_K, Answer, Query
from rankline_server.engines.heavy import HEAVY_VALUES, values_in
from rankline_server.engines.shedding import Overloaded
from rankline_server.experiments.assignment import text_of
from rankline_server.experiments.impression_log import list_line
from rankline_server.telemetry.logs import trace_of

from ..bodies import check_shape, parse
from ..queries import query_of
from ..replies import Reply, Scores
from ..routing import ApiCall, Policy, api_router
from ..schemas import ListRequest, RankRequest, ScoreRequest, SimilarRequest, TrendingRequest, Who

_MERGE_SECONDS = 1.0
# A thousand rows are an ordinary request for a click model, and any cell may be a list.
_LIGHT_ROWS, _LIGHT_ROWS_BYTES, _MOST_CELL_LISTS = 2_000, 1 << 20, 1_000_000
# Ranking and listing an item takes about as long as reading this many values.
_VALUES_AN_ITEM = 4
_SCORE_FIELDS = len(ScoreRequest.model_fields)
_TEXTS = {"type": "array", "items": {"type": "string"}}
_TIME = {"type": "string", "description": "Epoch seconds, or ISO 8601. By default now."}
_SIMILAR_QUERY = {
    "k": {"type": "integer", "minimum": 1, "maximum": MAX_K, "default": DEFAULT_K},
    "exclude": _TEXTS | {"description": "An id to leave out. Repeat it for more."},
    "filter": {"type": "string", "description": "A filter, as JSON."},
    "attributes": _TEXTS | {"description": "`true` for all, or a name. Repeat it for more."},
} | {name: {"type": "string", "description": f.description} for name, f in Who.model_fields.items()}

router = api_router()


@router.post("/v1/recommend", response_model=Reply, summary="Retrieve, then rank")
@Policy(by_variant=True)
async def recommend(call: ApiCall, body: ListRequest) -> bytes:
    return await _list(call, "recommend", body.k)


@router.post("/v1/retrieve", response_model=Reply, summary="Retrieve only")
@Policy(by_variant=True)
async def retrieve(call: ApiCall, body: ListRequest) -> bytes:
    return await _list(call, "retrieve", body.k)


@router.post("/v1/rank", response_model=Reply, summary="Order your own candidates")
@Policy(by_variant=True)
async def rank(call: ApiCall, body: RankRequest) -> bytes:
    return await _list(call, "rank", len(body.candidates))


def _read_query(schema: type[SimilarRequest], call: ApiCall) -> SimilarRequest:
    try:
        query = call.scope["query_string"].decode()
        pairs = parse_qsl(query, keep_blank_values=True, errors="strict")
    except UnicodeDecodeError:
        raise HTTPException(400, "The query is not percent-encoded UTF-8.") from None
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in ("exclude", "attributes"):
            fields.setdefault(name, []).append(value)
        elif name in fields:
            raise RequestError(f"{name[:80]} is given twice.")
        elif name in ("k", "filter"):
            try:
                fields[name] = from_json(value)
            except ValueError as error:
                form = "a whole number" if name == "k" else f"JSON: {error}"
                raise RequestError(f"{name} must be {form}.") from None
        else:
            is_seconds = name == "time" and re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", value)
            fields[name] = float(value) if is_seconds else value
    if fields.get("attributes") in (["true"], ["false"]):
        fields["attributes"] = fields["attributes"] == ["true"]
    return schema.model_validate(fields)


def _in_query(fields: dict[str, Any]) -> dict[str, Any]:
    return {"parameters": [{"name": n, "in": "query", "schema": s} for n, s in fields.items()]}


@router.get(
    "/v1/items/{id:path}/similar",
    response_model=Reply,
    summary="The items most like one item",
    openapi_extra=_in_query(_SIMILAR_QUERY),
)
@Policy(by_variant=True, read=partial(_read_query, SimilarRequest))
async def similar(
    call: ApiCall, id: Annotated[str, Path(description="The item, percent-encoded.")]
) -> bytes:
    query, degraded = await _query_without_history(call)
    answer = await call.loaded.batchers["similar"].submit(((id, query), call.arrived))
    if answer is None:
        raise HTTPException(404, f"Release {call.loaded.name} has no item {id[:80]!r}.")
    return _list_reply(call, answer, len(query.exclude), degraded)


@router.get(
    "/v1/trending",
    response_model=Reply,
    summary="The items with the most visitors lately",
    openapi_extra=_in_query(_SIMILAR_QUERY | {"time": _TIME}),
)
@Policy(by_variant=True, read=partial(_read_query, TrendingRequest))
async def trending(call: ApiCall) -> bytes:
    query, degraded = await _query_without_history(call)
    call.loaded.refresh()
    (answer,) = call.loaded.pipeline.baseline(POPULAR, [query])
    return _list_reply(call, answer, len(query.exclude), degraded)


async def _query_without_history(call: ApiCall) -> tuple[Query, list[str]]:
    """And what it has to do without."""
    loaded, sent = call.loaded, call.scope["query_string"]
    values = sum(map(sent.count, (b"&", b",", b"%2C", b"%2c")))
    if (values := values + _values_of_reply(call, call.asked.k)) > HEAVY_VALUES:
        await call.take_turn(values)
    await loaded.changes.catch_up()
    degraded: list[str] = []
    stored = await _stored_events(call, degraded)
    loaded.apply_changes()
    return await call.run(query_of, loaded, call.asked, stored), degraded


def _read_rows(call: ApiCall) -> ScoreRequest:
    """Validation would copy every row, so for them it runs only to explain what is wrong."""
    if call.is_heavy:
        check_shape(ScoreRequest, call.content, _MOST_CELL_LISTS)
    try:
        content = from_json(call.content, cache_strings="keys")
        rows = content["rows"]
        if len(content) <= _SCORE_FIELDS and type(rows) is list and set(map(type, rows)) <= {dict}:
            request = ScoreRequest.model_validate(content | {"rows": []})
            request.rows = rows
            return request
    except (ValueError, KeyError, TypeError):
        pass
    return parse(ScoreRequest, call.content)


@router.post("/v1/score", response_model=Scores, summary="Click probabilities")
@Policy(CLICK, by_variant=True, max_bytes=16 << 20, light_bytes=_LIGHT_ROWS_BYTES, read=_read_rows)
async def score(call: ApiCall, body: ScoreRequest) -> bytes:
    loaded = call.loaded
    if len(body.rows) > _LIGHT_ROWS:
        await call.take_turn(values_in(call.content))
    encoded = await call.run(loaded.release.scorer.encode_rows, body.rows)
    loaded.meter.time_stage("parse", monotonic() - call.arrived - call.waited_for_turn)
    try:
        scores = await loaded.batchers["score"].submit((encoded, call.arrived))
    except Exception as error:
        raise _engine_failure(call, error) from None
    loaded.meter.series("rows_scored").inc(len(scores))
    column = np.ascontiguousarray(scores)
    reply = {"scores": column, "release": loaded.name, "variant": call.variant}
    return _finished(call, reply, [], {"rows": len(scores)})


async def _list(call: ApiCall, stage: str, k: int) -> bytes:
    request, loaded, changes = call.asked, call.loaded, call.loaded.changes
    stored: Sequence[StoredEvent] = ()
    degraded: list[str] = []
    waited = 0.0
    has_id = request.user_id is not None or request.session_id is not None
    if has_id or call.arrived > changes.trusted_until:
        started = monotonic()
        if started > changes.trusted_until:
            await changes.catch_up()
        stored = await _stored_events(call, degraded)
        loaded.meter.time_stage("store", waited := monotonic() - started)
    if (values := len(stored) + _values_of_reply(call, k)) > HEAVY_VALUES:
        await call.take_turn(values)
    loaded.apply_changes()
    query = await call.run(query_of, loaded, request, stored)
    loaded.meter.time_stage("parse", monotonic() - call.arrived - waited - call.waited_for_turn)
    try:
        answer = await loaded.batchers[stage].submit((query, call.arrived))
    except Exception as error:
        failure = _engine_failure(call, error)
        if stage != "recommend" or (isinstance(error, Overloaded) and loaded.engine.healthy):
            raise failure from None
        loaded.refresh()
        (answer,) = loaded.pipeline.baseline(POPULAR, [query])
        loaded.meter.series("fallbacks").inc()
        call.note = {"detail": str(failure)} | (call.note or {})
        degraded.append("model")
    ids = len(request.history or stored) + len(query.exclude) + len(query.candidates)
    return _list_reply(call, answer, ids, degraded)


async def _stored_events(call: ApiCall, degraded: list[str]) -> list[StoredEvent]:
    """Also for a request with its own history, or for similar items: dislikes still hold."""
    runtime = call.runtime
    user, session = text_of(call.asked.user_id), text_of(call.asked.session_id)
    if (found := await runtime.read_events(user, session)) is None:
        degraded.append("events")
    of_user, of_session = found or ([], [])
    if user and of_session and runtime.store and runtime.keys.may_write(call.scope["headers"]):
        # The answer is right either way, and the next request with both ids tries again.
        merging = asyncio.ensure_future(runtime.store.merge(session, user))
        merging.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.wait([merging], timeout=_MERGE_SECONDS)
    return of_user + of_session


def _list_reply(call: ApiCall, answer: Answer, ids_sent: int, degraded: list[str]) -> bytes:
    loaded, attributes = call.loaded, call.asked.attributes
    loaded.meter.add("answers", call.route, answer.source)
    loaded.meter.add("item_ids", call.route, amount=ids_sent)
    loaded.meter.add("unknown_items", call.route, amount=len(answer.unknown_items))
    pairs = zip(answer.item_ids, answer.scores, strict=True)
    items: list[dict[str, Any]] = [{"id": item_id, "score": score} for item_id, score in pairs]
    if attributes:
        names = None if attributes is True else attributes
        for item in items:
            item["attributes"] = loaded.catalogue.attributes_of(item["id"], names)
    reply = {
        "items": items,
        "release": loaded.name,
        "variant": call.variant,
        "source": answer.source,
        "unknown_items": answer.unknown_items,
    }
    if not loaded.changes.ever_read:
        degraded.append("item_changes")
    return _finished(call, reply, degraded, {"source": answer.source, "items": answer.item_ids})


def _finished(
    call: ApiCall, reply: dict[str, Any], degraded: list[str], impression: dict[str, Any]
) -> bytes:
    reply["request_id"] = call.request_id
    if call.wanted != call.variant:
        degraded.append("variant")
    if degraded:
        reply["degraded"], call.note = degraded, {"degraded": degraded} | (call.note or {})
        for missing in degraded:
            call.loaded.meter.series("degraded", missing).inc()
    content = orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)
    if (log := call.runtime.impressions) is not None:
        choice = call.asked, call.variant, call.wanted, log.split_of(call.routing)
        now, release = time.time(), call.loaded.name
        log.add(now, list_line(now, call.request_id, call.route, release, *choice, impression))
    return content


def _values_of_reply(call: ApiCall, k: int) -> int:
    asked = call.asked.attributes
    names = call.loaded.catalogue.attributes.names if asked is True else asked or ()
    return k * (_VALUES_AN_ITEM + len(names))


def _engine_failure(call: ApiCall, error: Exception) -> RanklineError:
    if isinstance(error, ServingError | RequestError):
        return error
    call.note = {"trace": trace_of(error)}
    return ServingError("The models failed on this request. The gateway's log has the cause.")
