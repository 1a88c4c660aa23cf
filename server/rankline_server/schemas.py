"""The bodies of requests and replies."""

from __future__ import annotations

import re
from datetime import datetime, timezone
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from typing_extensions import NotRequired, TypedDict

from rankline_contract.errors import RequestError
from rankline_contract.query import DEFAULT_K, MAX_K, MAX_LIST, check_time

_STRICT = ConfigDict(extra="forbid", strict=True)
_IN_ORDER = Field(union_mode="left_to_right")
_DATETIME = TypeAdapter(datetime)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
# Pydantic names each member of a union in an error's path.
_UNION_MEMBERS = {"str": "a string", "int": "an integer", "float": "a number", "Event": "an object"}

Id = Annotated[str | int, _IN_ORDER]
Time = Annotated[
    int | float | str,
    Field(union_mode="left_to_right", description="Epoch seconds, or ISO 8601 (UTC by default)."),
]


class Event(TypedDict):
    __pydantic_config__ = _STRICT  # type: ignore[misc]

    item_id: Id
    time: NotRequired[Time | None]
    type: NotRequired[str | None]


class Context(BaseModel):
    model_config = _STRICT

    user_id: Id | None = Field(None, description="Uses this user's history from the training log.")
    history: list[Annotated[str | Event | int, _IN_ORDER]] | None = Field(
        None, max_length=MAX_LIST, description="Oldest first. It replaces the stored history."
    )
    time: Time | None = None


class ListRequest(Context):
    model_config = ConfigDict(json_schema_extra={"examples": [{"user_id": "12347", "k": 5}]})

    k: int = Field(DEFAULT_K, ge=1, le=MAX_K)
    exclude: list[Id] | None = Field(None, max_length=MAX_LIST)
    exclude_seen: bool | None = Field(None, description="The default is the release's.")


class RankRequest(Context):
    candidates: list[Id] = Field(max_length=MAX_LIST)


class Item(BaseModel):
    id: str
    score: float | None = Field(description="Null for a candidate that the release does not know.")


class Reply(BaseModel):
    items: list[Item] = Field(description="Best first. Scores compare only within one reply.")
    release: str
    source: str = Field(description="`model`, or the fallback that answered, such as `popular`.")
    unknown_items: list[str]
    request_id: str


class Problem(BaseModel):
    """An error, as RFC 9457 gives it."""

    type: str
    title: str
    status: int
    detail: str


def seconds(time: float | str | None) -> int | None:
    if not isinstance(time, str):
        return None if time is None else check_time(time)
    try:
        moment = _DATETIME.validate_python(time if _ISO_DATE.match(time) else "")
    except ValidationError:
        raise RequestError(
            f"{time[:40]!r} is not a time. Use epoch seconds as a number, or ISO 8601 such as "
            "2011-12-09T12:50:00Z."
        ) from None
    return check_time(moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp())


def explain(error: ValidationError) -> str:
    """The first thing that is wrong with a body, in one sentence."""
    problems = error.errors(include_url=False)
    paths = [_path(problem) for problem in problems]
    # Of a union's complaints, the deepest is about the member that was meant.
    path = max((path for path in paths if path.startswith(paths[0])), key=len)
    here = [problem for problem, at in zip(problems, paths, strict=True) if at == path]
    if here[0]["type"] == "extra_forbidden":
        return f"{path} is not a field of this request."
    if len(here) > 1:
        kinds = [_UNION_MEMBERS.get(str(problem["loc"][-1]), "another type") for problem in here]
        return f"{path} must be {', '.join(kinds[:-1])} or {kinds[-1]}."
    return f"{path or 'The body'}: {here[0]['msg']}."


def _path(problem: Any) -> str:
    steps = problem["loc"][:1] + tuple(s for s in problem["loc"][1:] if s not in _UNION_MEMBERS)
    return "".join(f"[{s}]" if isinstance(s, int) else f".{s[:80]}" for s in steps).lstrip(".")
