"""Reads a JSON body, at a cost that its size bounds, and says what is wrong with it."""

from __future__ import annotations

import json
import re
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from rankline_contract.errors import RequestError
from rankline_contract.recommender.query import MAX_LIST

# Each is above what a valid body can hold. Only a score request may have more lists.
MOST_FIELDS, MOST_OBJECTS, MOST_LISTS = MAX_LIST, 50_000, 125_000
_HARMLESS_BYTES = MOST_FIELDS * len('"":0,')
_START_BYTES = 8 << 10
_PROBLEMS_READ = 100
_NO_MARKS = bytes(set(range(256)) - set(b'"{}[:'))
_BRACE = re.compile(rb"[{}]")
_MISSHAPEN = ("missing", "extra_forbidden", "model_type", "list_type", "dict_type")
# Pydantic names each member of a union in an error's path.
_UNION_MEMBERS = {
    "str": "a string",
    "int": "an integer",
    "float": "a number",
    "bool": "a boolean",
    "list[str]": "a short list of strings",
    "Event": "an object",
}

Body = TypeVar("Body", bound=BaseModel)


def parse(schema: type[Body], body: bytes) -> Body:
    if len(body) > _HARMLESS_BYTES:
        check_shape(schema, body)
    return schema.__pydantic_validator__.validate_json(body)


def parse_or_show_example(schema: type[Body], body: bytes) -> Body:
    """For a body of several levels, whose shape an example shows better than a complaint."""
    try:
        return parse(schema, body)
    except ValidationError as error:
        if _problems(error)[0]["type"] not in _MISSHAPEN:
            raise
        extra: Any = schema.model_config["json_schema_extra"]
        example = json.dumps(extra["examples"][0])
        raise RequestError(f"{explain(error)} A body looks like {example}.") from None


def check_shape(schema: type[BaseModel], body: bytes, most_lists: int = MOST_LISTS) -> None:
    """Refuse, unparsed, what would hold the interpreter for long.

    Pydantic reports every unknown field, and each list or object costs a hundred times its bytes.
    """
    if not (excess := _excess(body, most_lists)):
        return
    try:
        schema.model_validate(from_json(body[:_START_BYTES], allow_partial=True))
    except ValidationError as error:
        unknown = [each for each in _problems(error) if each["type"] == "extra_forbidden"]
        excess = f"{_not_a_field(unknown[0])} {excess}" if unknown else excess
    except ValueError:
        return  # It is not JSON, and the parser will stop at the same place.
    raise RequestError(excess)


def _excess(body: bytes, most_lists: int) -> str | None:
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = body.translate(None, _NO_MARKS)
    codes = np.frombuffer(marks, np.uint8)
    quotes = codes == ord('"')
    marks = codes[~(np.logical_xor.accumulate(quotes) | quotes)].tobytes()
    for mark, name, most in ((b"{", "objects", MOST_OBJECTS), (b"[", "lists", most_lists)):
        if marks.count(mark) > most:
            return f"A body may hold at most {most:,} {name}."
    if marks.count(b":") > MOST_FIELDS and _widest(marks.replace(b"[", b"")) > MOST_FIELDS:
        return f"An object may have at most {MOST_FIELDS:,} fields."
    return None


def _widest(marks: bytes) -> int:
    """The most colons that one pair of braces holds itself."""
    widest = fields = start = 0
    outer: list[int] = []
    for brace in _BRACE.finditer(marks + b"}"):
        fields += brace.start() - start
        widest, start = max(widest, fields), brace.end()
        if brace[0] == b"{":
            outer.append(fields)
            fields = 0
        elif outer:
            fields = outer.pop()
        else:
            break
    return widest


def explain(error: ValidationError) -> str:
    """The first thing that is wrong with a body, in one sentence."""
    problems = _problems(error)
    paths = [_path(problem) for problem in problems]
    # Of a union's complaints, the deepest is about the member that was meant.
    path = max((path for path in paths if path.startswith(paths[0])), key=len)
    here = [problem for problem, at in zip(problems, paths, strict=True) if at == path]
    if here[0]["type"] == "extra_forbidden":
        return _not_a_field(here[0])
    if len(here) > 1:
        kinds = [_UNION_MEMBERS.get(str(problem["loc"][-1]), "another type") for problem in here]
        return f"{path} must be {', '.join(kinds[:-1])} or {kinds[-1]}."
    return f"{path or 'The body'}: {here[0]['msg']}."


def _problems(error: ValidationError) -> list[dict[str, Any]]:
    """Through JSON, which is several times quicker than `errors` for thousands of them."""
    listed = error.json(include_url=False, include_context=False, include_input=False)
    return from_json(listed)[:_PROBLEMS_READ]


def _not_a_field(problem: dict[str, Any]) -> str:
    return f"{_path(problem)} is not a field of this request."


def _path(problem: dict[str, Any]) -> str:
    steps = problem["loc"][:1] + [s for s in problem["loc"][1:] if s not in _UNION_MEMBERS]
    return "".join(f"[{s}]" if isinstance(s, int) else f".{s[:80]}" for s in steps).lstrip(".")
