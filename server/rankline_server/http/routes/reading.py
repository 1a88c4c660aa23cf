"""The routes that answer from a release: lists of items, and click probabilities."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Callable, Sequence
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
from rankline_contract.recommender.query import Answer, Query
from rankline_server.engines.heavy import HEAVY_VALUES, values_in
from rankline_server.engines.shedding import Overloaded
from rankline_server.experiments.assignment import text_of
from rankline_server.experiments.features import features_as_shown
from rankline_server.experiments.impression_log import list_line
from rankline_server.telemetry.logs import trace_of

from ..bodies import check_shape, parse
from ..lists import query_of, refuse_idle_objective, reply_of
from ..placements import apply_placement
from ..replies import Reply, Scores
from ..routing import ApiCall, Policy, api_router
from ..schemas import ItemRequest, ListRequest, RankRequest, ScoreRequest, TrendingRequest

_MERGE_SECONDS = 1.0
# A thousand rows are an ordinary request for a click model, and any cell may be a list.
_LIGHT_ROWS, _LIGHT_ROWS_BYTES, _MOST_CELL_LISTS = 2_000, 1 << 20, 1_000_000
# Ranking and listing an item takes about as long as reading this many values.
_VALUES_AN_ITEM = 4
_SCORE_FIELDS = len(ScoreRequest.model_fields)
# How a query string spells a field: once for each value, as plain text, or else as JSON.
_REPEATED = ("exclude", "attributes", "basket")
_PLAIN = ("user_id", "session_id", "variant", "placement", "cursor", "time")
_VALUES_A_VARIED_ITEM = 40

ItemId = Annotated[str, Path(description="The item, percent-encoded.")]

router = api_router()


@router.post("/v1/recommend", response_model=Reply, summary="Retrieve, then rank")
@Policy(by_variant=True)
async def recommend(call: ApiCall, body: ListRequest) -> bytes:
    return await _list(call, "recommend")


@router.post("/v1/retrieve", response_model=Reply, summary="Retrieve only")
@Policy(by_variant=True)
async def retrieve(call: ApiCall, body: ListRequest) -> bytes:
    return await _list(call, "retrieve")


@router.post("/v1/rank", response_model=Reply, summary="Order your own candidates")
@Policy(by_variant=True)
async def rank(call: ApiCall, body: RankRequest) -> bytes:
    return await _list(call, "rank")


def _read_query(schema: type[ItemRequest], call: ApiCall) -> ItemRequest:
    try:
        query = call.scope["query_string"].decode()
        pairs = parse_qsl(query, keep_blank_values=True, errors="strict")
    except UnicodeDecodeError:
        raise HTTPException(400, "The query is not percent-encoded UTF-8.") from None
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in _REPEATED:
            fields.setdefault(name, []).append(value)
        elif name in fields:
            raise RequestError(f"{name[:80]} is given twice.")
        elif name in schema.model_fields and name not in _PLAIN:
            try:
                fields[name] = from_json(value)
            except ValueError as error:
                form = "a whole number" if name in ("k", "max_seen") else f"JSON: {error}"
                raise RequestError(f"{name} must be {form}.") from None
        else:
            is_seconds = name == "time" and re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", value)
            fields[name] = float(value) if is_seconds else value
    if fields.get("attributes") in (["true"], ["false"]):
        fields["attributes"] = fields["attributes"] == ["true"]
    return schema.model_validate(fields)


def _by_get(path: str, summary: str, schema: type[ItemRequest]) -> Callable[[Any], Any]:
    """The route of a list whose fields are in the query string."""
    parameters = []
    for name, field in schema.model_fields.items():
        text = {"type": "string"}
        form = {"type": "array", "items": text} if name in _REPEATED else text
        spelling = "Repeat it for more." if name in _REPEATED else "As JSON." * (name not in _PLAIN)
        described = {"description": f"{field.description or ''} {spelling}".strip()}
        parameters.append({"name": name, "in": "query", "schema": form, **described})
    extra = {"parameters": parameters}
    route = router.get(path, response_model=Reply, summary=summary, openapi_extra=extra)
    return lambda handler: route(
        Policy(by_variant=True, read=partial(_read_query, schema))(handler)
    )


@_by_get("/v1/items/{id:path}/similar", "The items most like one item", ItemRequest)
async def similar(call: ApiCall, id: ItemId) -> bytes:
    return await _item_list(call, "similar", id)


@_by_get("/v1/items/{id:path}/together", "What is bought with one item", ItemRequest)
async def together(call: ApiCall, id: ItemId) -> bytes:
    return await _item_list(call, "together", id)


@_by_get("/v1/trending", "The items with the most visitors lately", TrendingRequest)
async def trending(call: ApiCall) -> bytes:
    query, degraded = await _query_of_get(call)
    call.loaded.refresh()
    (answer,) = call.loaded.pipeline.baseline(POPULAR, [query])
    return _list_reply(call, query, answer, len(query.exclude), degraded)


async def _item_list(call: ApiCall, name: str, item_id: str) -> bytes:
    query, degraded = await _query_of_get(call)
    answer = await call.loaded.batchers[name].submit(((item_id, query), call.arrived))
    if answer is None:
        raise HTTPException(404, f"Release {call.loaded.name} has no item {item_id[:80]!r}.")
    return _list_reply(call, query, answer, len(query.exclude), degraded)


async def _query_of_get(call: ApiCall) -> tuple[Query, list[str]]:
    """And what it has to do without."""
    loaded, sent = call.loaded, call.scope["query_string"]
    await loaded.changes.catch_up()
    if call.asked.placement is not None:
        apply_placement(call.asked, loaded, call.route)
    values = sum(map(sent.count, (b"&", b",", b"%2C", b"%2c")))
    if (values := values + _values_of_reply(call)) > HEAVY_VALUES:
        await call.take_turn(values)
    degraded: list[str] = []
    stored = await _stored_events(call, degraded)
    loaded.apply_changes()
    return await call.run(query_of, loaded, call.asked, stored), degraded


def _read_rows(call: ApiCall) -> ScoreRequest:
    """Validation would copy every value, so for them it runs only to explain what is wrong."""
    if call.is_heavy:
        check_shape(ScoreRequest, call.content, _MOST_CELL_LISTS)
    try:
        content = from_json(call.content, cache_strings="keys")
        rows = content.get("rows") if len(content) <= _SCORE_FIELDS else None
        if type(rows) is list and set(map(type, rows)) <= {dict}:
            request = ScoreRequest.model_validate(content | {"rows": []})
            request.rows = rows
            return request
        columns = content["columns"]
        if len(content) <= _SCORE_FIELDS and set(map(type, columns.values())) <= {list}:
            request = ScoreRequest.model_validate(content | {"columns": {}})
            request.columns = columns
            return request
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    return parse(ScoreRequest, call.content)


@router.post("/v1/score", response_model=Scores, summary="Click probabilities")
@Policy(CLICK, by_variant=True, max_bytes=16 << 20, light_bytes=_LIGHT_ROWS_BYTES, read=_read_rows)
async def score(call: ApiCall, body: ScoreRequest) -> bytes:
    loaded = call.loaded
    scorer, given = loaded.release.scorer, body.columns if body.rows is None else body.rows
    if given is None or (body.rows is not None and body.columns is not None):
        raise RequestError("Give either rows or columns.")
    if max(map(len, (body.rows or (), *(body.columns or {}).values()))) > _LIGHT_ROWS:
        await call.take_turn(values_in(call.content))
    if call.arrived > loaded.changes.trusted_until:
        await loaded.changes.catch_up()
    encoded = await call.run(scorer.encode_rows, given, body.context, body.user_id)
    loaded.meter.time_stage("parse", monotonic() - call.arrived - call.waited_for_turn)
    try:
        scores = await loaded.batchers["score"].submit((encoded, call.arrived))
    except Exception as error:
        raise _engine_failure(call, error) from None
    loaded.meter.series("rows_scored").inc(len(scores))
    labels = dict(zip(scorer.schema.label_names, np.ascontiguousarray(scores.T), strict=True))
    reply = {"scores": labels[scorer.schema.label_names[0]], "labels": labels}
    reply |= {"release": loaded.name, "variant": call.variant}
    degraded = [] if loaded.changes.ever_read or not scorer.schema.item else ["item_changes"]
    return _finished(call, reply, degraded, {"rows": len(scores)})


async def _list(call: ApiCall, stage: str) -> bytes:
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
    refuse_idle_objective(request, loaded, stage)
    if request.placement is not None:
        loaded.apply_changes()
        degraded += apply_placement(request, loaded, stage)
    if (values := len(stored) + _values_of_reply(call)) > HEAVY_VALUES:
        await call.take_turn(values)
    loaded.apply_changes()
    query = await call.run(query_of, loaded, request, stored, call.runtime.impressions is not None)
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
    return _list_reply(call, query, answer, ids, degraded)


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


def _list_reply(
    call: ApiCall, query: Query, answer: Answer, ids_sent: int, degraded: list[str]
) -> bytes:
    loaded, request = call.loaded, call.asked
    loaded.meter.add("answers", call.route, answer.source)
    loaded.meter.add("item_ids", call.route, amount=ids_sent)
    loaded.meter.add("unknown_items", call.route, amount=len(answer.unknown_items))
    reply = reply_of(loaded, request, query, answer, call.variant)
    if not loaded.changes.ever_read:
        degraded.append("item_changes")
    impression: dict[str, Any] = {"source": answer.source, "items": answer.item_ids}
    if call.runtime.impressions is not None:
        impression |= features_as_shown(loaded, query, answer, request.context)
    if request.placement is not None:
        impression["placement"] = request.placement
        is_full = len(answer.item_ids) >= len(query.candidates or range(query.k))
        result = "full" if is_full else "short" if answer.item_ids else "empty"
        loaded.meter.count_for_placement(request.placement, result, monotonic() - call.arrived)
    return _finished(call, reply, degraded, impression)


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


def _values_of_reply(call: ApiCall) -> int:
    request, asked = call.asked, call.asked.attributes
    names = call.loaded.catalogue.attributes.names if asked is True else asked or ()
    count = len(request.candidates) if type(request) is RankRequest else request.k
    each = _VALUES_A_VARIED_ITEM if request.diversity else _VALUES_AN_ITEM
    return count * (each + len(names))


def _engine_failure(call: ApiCall, error: Exception) -> RanklineError:
    if isinstance(error, ServingError | RequestError):
        return error
    call.note = {"trace": trace_of(error)}
    return ServingError("The models failed on this request. The gateway's log has the cause.")
