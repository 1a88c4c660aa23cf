"""The routes that answer from a release: lists of items, and click probabilities."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import numpy as np
import orjson
from pydantic_core import from_json
from starlette.exceptions import HTTPException

from rankline_contract.errors import RanklineError, RequestError, ServingError
from rankline_contract.manifest.release import CLICK
from rankline_contract.recommender.mapping import StoredEvent
from rankline_contract.recommender.query import DEFAULT_K, MAX_K, Answer, Query
from rankline_server.engines.heavy import HEAVY_VALUES, values_in
from rankline_server.engines.shedding import Overloaded
from rankline_server.experiments.assignment import text_of
from rankline_server.experiments.impression_log import NO_SPLIT, list_line
from rankline_server.loading.served import Served
from rankline_server.store.base import StoreError
from rankline_server.telemetry.logs import trace_of

from ..bodies import check_shape, parse
from ..json_routes import Call, Route
from ..replies import Reply, Scores
from ..runtime import Runtime
from ..schemas import Context, ListRequest, RankRequest, Rules, ScoreRequest, SimilarRequest, Who

MAX_ROWS_BYTES = 16 << 20
_SIMILAR, _SCORE = "/v1/items/{id}/similar", "/v1/score"
_MERGE_SECONDS = 1.0
# A thousand rows are an ordinary request for a click model, and any cell may be a list.
_LIGHT_ROWS, _LIGHT_ROWS_BYTES, _MOST_CELL_LISTS = 2_000, 1 << 20, 1_000_000
# Ranking and listing an item takes about as long as reading this many values.
_VALUES_AN_ITEM = 4
_SCORE_FIELDS = len(ScoreRequest.model_fields)


def id_parameter(meaning: str) -> dict[str, Any]:
    schema = {"type": "string", "description": f"{meaning}, percent-encoded."}
    return {"name": "id", "in": "path", "required": True, "schema": schema}


_TEXTS = {"type": "array", "items": {"type": "string"}}
_SIMILAR_QUERY = {
    "k": {"type": "integer", "minimum": 1, "maximum": MAX_K, "default": DEFAULT_K},
    "exclude": _TEXTS | {"description": "An id to leave out. Repeat it for more."},
    "filter": {"type": "string", "description": "A filter, as JSON."},
    "attributes": _TEXTS | {"description": "`true` for all, or a name. Repeat it for more."},
} | {name: {"type": "string", "description": f.description} for name, f in Who.model_fields.items()}


class _Rows(NamedTuple):
    rows: list[dict[str, Any]]
    user_id: str | int | None = None
    session_id: str | int | None = None
    variant: str | None = None


class ReadRoutes:
    def __init__(self, runtime: Runtime) -> None:
        self._store, self._changes = runtime.store, runtime.changes
        self._shown, self._keys = runtime.shown, runtime.keys
        self._lane = runtime.heavy_reads

    def routes(self) -> list[Route]:
        def listing(stage: str, body: type[Context], summary: str) -> Route:
            path = f"/v1/{stage}"
            handle, read = partial(self._list, stage, path), lambda call: parse(body, call.body)
            return Route("POST", path, handle, summary, Reply, body, read=read)

        parameters = [id_parameter("The item")]
        parameters += [{"name": n, "in": "query", "schema": s} for n, s in _SIMILAR_QUERY.items()]
        return [
            listing("recommend", ListRequest, "Retrieve, then rank"),
            listing("retrieve", ListRequest, "Retrieve only"),
            listing("rank", RankRequest, "Order your own candidates"),
            Route(
                "GET",
                _SIMILAR,
                self._similar,
                "The items most like one item",
                Reply,
                openapi={"parameters": parameters},
                read=_similar_request,
            ),
            Route(
                "POST",
                _SCORE,
                self._score,
                "Click probabilities",
                Scores,
                ScoreRequest,
                kind=CLICK,
                max_bytes=MAX_ROWS_BYTES,
                light_bytes=_LIGHT_ROWS_BYTES,
                read=_rows,
            ),
        ]

    async def _list(self, stage: str, path: str, served: Served, call: Call) -> bytes:
        request, changes = call.request, self._changes
        stored: Sequence[StoredEvent] = ()
        degraded: list[str] = []
        waited = 0.0
        if (
            request.user_id is not None
            or request.session_id is not None
            or call.arrived > changes.trusted_until
        ):
            started = monotonic()
            if started > changes.trusted_until:
                await changes.catch_up()
            stored = await self._stored_events(call, degraded)
            served.observe_store(waited := monotonic() - started)
        k = len(request.candidates) if stage == "rank" else request.k
        if (values := len(stored) + _values_of_reply(k, request, served)) > HEAVY_VALUES:
            await call.take_turn(self._lane, values)
        served.apply_changes()
        make = served.queries.for_ranking if stage == "rank" else served.queries.for_list
        query = await call.run(make, request, stored) if call.is_heavy else make(request, stored)
        served.observe_parsing(monotonic() - call.arrived - waited - call.waited_for_turn)
        try:
            answer = await served.batchers[stage].submit(query, call.arrived)
        except Exception as error:
            failure = _engine_failure(error, call)
            if stage != "recommend" or (isinstance(error, Overloaded) and served.engine.healthy):
                raise failure from None
            (answer,) = served.release.pipeline.popular([query])
            served.meter.count("fallbacks")
            call.note = {"detail": str(failure)} | (call.note or {})
            degraded.append("model")
        ids = len(request.history or stored) + len(query.exclude) + len(query.candidates)
        served.meter.listed(path, answer.source, ids, len(answer.unknown_items))
        return self._reply(path, served, call, answer, degraded)

    async def _stored_events(self, call: Call, degraded: list[str]) -> list[StoredEvent]:
        """Also for a request with its own history, or for similar items: dislikes still hold."""
        user, session = text_of(call.request.user_id), text_of(call.request.session_id)
        if self._store is None or not (user or session):
            return []
        try:
            if self._changes.failing:
                raise StoreError
            of_user, of_session = await self._store.read(user, session)
        except StoreError:
            degraded.append("events")
            return []
        if user and of_session and self._keys.may_write(call.scope["headers"]):
            # The answer is right either way, and the next request with both ids tries again.
            merging = asyncio.ensure_future(self._store.merge(session, user))
            merging.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.wait([merging], timeout=_MERGE_SECONDS)
        return of_user + of_session

    async def _similar(self, served: Served, call: Call) -> bytes:
        request, sent = call.request, call.scope["query_string"]
        values = sum(map(sent.count, (b"&", b",", b"%2C", b"%2c")))
        if (values := values + _values_of_reply(request.k, request, served)) > HEAVY_VALUES:
            await call.take_turn(self._lane, values)
        await self._changes.catch_up()
        degraded: list[str] = []
        stored = await self._stored_events(call, degraded)
        served.apply_changes()
        query: Query = await call.run(served.queries.for_similar, request, stored)
        answer = await served.batchers["similar"].submit((call.path_id, query), call.arrived)
        if answer is None:
            raise HTTPException(404, f"Release {served.name} has no item {call.path_id[:80]!r}.")
        served.meter.listed(_SIMILAR, answer.source, len(query.exclude), len(answer.unknown_items))
        return self._reply(_SIMILAR, served, call, answer, degraded)

    def _reply(
        self, path: str, served: Served, call: Call, answer: Answer, degraded: list[str]
    ) -> bytes:
        request: Rules = call.request
        pairs = zip(answer.item_ids, answer.scores, strict=True)
        items: list[dict[str, Any]] = [{"id": item_id, "score": score} for item_id, score in pairs]
        if request.attributes:
            names = None if request.attributes is True else request.attributes
            for item in items:
                item["attributes"] = served.catalogue.attributes_of(item["id"], names)
        reply = {
            "items": items,
            "release": served.name,
            "variant": call.variant,
            "source": answer.source,
            "unknown_items": answer.unknown_items,
            "request_id": call.request_id,
        }
        if not self._changes.ever_read:
            degraded.append("item_changes")
        if degraded or call.wanted != call.variant:
            reply["degraded"] = _noted(degraded, served, call)
        content = orjson.dumps(reply)
        if self._shown is not None:
            self._record(path, served, call, {"source": answer.source, "items": answer.item_ids})
        return content

    async def _score(self, served: Served, call: Call) -> bytes:
        if len(call.request.rows) > _LIGHT_ROWS:
            await call.take_turn(self._lane, values_in(call.body))
        encoded = await call.run(served.release.scorer.encode_rows, call.request.rows)
        served.observe_parsing(monotonic() - call.arrived - call.waited_for_turn)
        try:
            scores = await served.batchers["score"].submit(encoded, call.arrived)
        except Exception as error:
            raise _engine_failure(error, call) from None
        served.meter.count("rows_scored", amount=len(scores))
        reply = {
            "scores": np.ascontiguousarray(scores),
            "release": served.name,
            "variant": call.variant,
            "request_id": call.request_id,
        }
        if call.wanted != call.variant:
            reply["degraded"] = _noted([], served, call)
        if self._shown is not None:
            self._record(_SCORE, served, call, {"rows": len(scores)})
        return orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)

    def _record(self, path: str, served: Served, call: Call, content: dict[str, Any]) -> None:
        shown, traffic, now = self._shown, call.traffic, time.time()
        assert shown is not None
        split = NO_SPLIT if traffic is None else shown.split_of(traffic.salt, traffic.slots)
        choice = call.request, call.variant, call.wanted, split
        shown.add(now, list_line(now, call.request_id, path, served.name, *choice, content))


def _values_of_reply(k: int, request: Rules, served: Served) -> int:
    if not request.attributes:
        return k * _VALUES_AN_ITEM
    names = served.catalogue.attributes.names if request.attributes is True else request.attributes
    return k * (_VALUES_AN_ITEM + len(names))


def _noted(degraded: list[str], served: Served, call: Call) -> list[str]:
    """All that the answer had to do without, once it is counted and noted for the log."""
    if call.wanted != call.variant:
        degraded.append("variant")
    call.note = {"degraded": degraded} | (call.note or {})
    for missing in degraded:
        served.meter.count("degraded", missing)
    return degraded


def _rows(call: Call) -> _Rows | ScoreRequest:
    """Validation would copy every row, so for them it runs only to explain what is wrong."""
    if call.is_heavy:
        check_shape(ScoreRequest, call.body, _MOST_CELL_LISTS)
    try:
        content = from_json(call.body, cache_strings="keys")
        rows = content["rows"]
        is_narrow = len(content) <= _SCORE_FIELDS
        if is_narrow and type(rows) is list and set(map(type, rows)) <= {dict}:
            del content["rows"]
            return _Rows(rows, **vars(Who.model_validate(content))) if content else _Rows(rows)
    except (ValueError, KeyError, TypeError):
        pass
    return parse(ScoreRequest, call.body)


def _engine_failure(error: Exception, call: Call) -> RanklineError:
    if isinstance(error, ServingError | RequestError):
        return error
    call.note = {"trace": trace_of(error)}
    return ServingError("The models failed on this request. The gateway's log has the cause.")


def _similar_request(call: Call) -> SimilarRequest:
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
            fields[name] = value
    if fields.get("attributes") in (["true"], ["false"]):
        fields["attributes"] = fields["attributes"] == ["true"]
    return SimilarRequest.model_validate(fields)
