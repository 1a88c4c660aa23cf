"""Has a teacher write a title for the last item of each of some users."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl

from rankline_contract.errors import ConfigError, DataError
from rankline_contract.manifest.release import Release
from rankline_contract.recommender.history import read_erased, user_digest

from ..fit.progress import Progress
from ..reading import write_table
from .catalogue import item_texts
from .claims import fault_of
from .prompt import ItemText, Prompt
from .teacher import Teacher

_HISTORY, _SAVING_SECONDS = 50, 30
_TEXTS = (
    "original_title",
    "original_description",
    "user_profile",
    "prompt1",
    "prompt2",
    "response",
)
_SCHEMA: dict[str, Any] = {
    "user_id": pl.String,
    **dict.fromkeys(("title_list", "item_id_list"), pl.List(pl.String)),
    **dict.fromkeys(_TEXTS, pl.String),
}

Row = dict[str, Any]


def earlier_labels(out: Path, resume: bool) -> pl.DataFrame:
    if out.suffix.lower() != ".parquet":
        raise ConfigError("The labels hold lists, so --out must end in .parquet.")
    if not out.exists():
        return pl.DataFrame(schema=_SCHEMA)
    if not resume:
        raise ConfigError(f"{out} exists. Add to it with --resume, or choose another --out.")
    try:
        if (frame := pl.read_parquet(out, glob=False)).schema == _SCHEMA:
            return frame
    except pl.exceptions.PolarsError as error:
        raise DataError(f"{out} is damaged: {error}") from error
    raise DataError(f"{out} has other columns than `rankline label` writes. Choose another --out.")


def label(
    release: Release, teacher: Teacher, out: Path, users: int, parallel: int, progress: Progress
) -> None:
    """Users are taken in the order of their ids' hashes, so the file shows how far it has come."""
    done = earlier_labels(out, resume=True)
    reached = max(map(user_digest, done["user_id"]), default=-(2**63))
    cases = [row for row in islice(_cases(release), users) if user_digest(row["user_id"]) > reached]
    if not cases and done.is_empty():
        raise DataError(f"No user of release {release.name} has two events on items with titles.")
    rows: list[Row] = []
    skipped: Counter[str] = Counter()

    def save() -> float:
        write_table([pl.concat([done, pl.DataFrame(rows, _SCHEMA)])], out)
        return time.monotonic()

    # An unwritable file should cost no answers.
    saved, pool = save(), ThreadPoolExecutor(parallel)
    try:
        with progress.lines(f"Asking about {len(cases):,} users") as show:
            for found in pool.map(lambda case: _labelled(case, teacher), cases):
                skipped.update([found]) if isinstance(found, str) else rows.append(found)
                show((len(rows) + skipped.total()) / len(cases))
                if time.monotonic() > saved + _SAVING_SECONDS:
                    saved = save()
    finally:
        save()
        pool.shutdown(wait=False, cancel_futures=True)
        if done.is_empty() and not rows:
            out.unlink()
        for reason, count in skipped.most_common():
            progress.say(f"Left out {count:,} titles: {reason}")
    if not out.exists():
        raise DataError("The language model wrote no usable title. Try a stronger --model.")
    progress.say(f"{out} has {len(done) + len(rows):,} labelled titles")


def _cases(release: Release) -> Iterator[Row]:
    catalogue, snapshot = release.pipeline.catalogue, release.open_snapshot()
    texts, erased = item_texts(catalogue)[0], read_erased(release.repository)
    for user_id in sorted(snapshot.user_ids(), key=user_digest):
        items = snapshot.find(user_id).items[-_HISTORY - 1 :].tolist()
        titles = [texts[item].title for item in items]
        if user_digest(user_id) not in erased and any(titles[:-1]) and titles[-1]:
            yield {
                "user_id": user_id,
                "title_list": titles[:-1],
                "item_id_list": [catalogue.ids[item] for item in items[:-1]],
                "original_title": titles[-1],
                "original_description": texts[items[-1]].description,
            }


def _labelled(case: Row, teacher: Teacher) -> Row | str:
    """Or why there is no label."""
    item = ItemText(case["original_title"], case["original_description"])
    history, prompt = list(filter(None, case["title_list"])), Prompt()
    profile = teacher.profile(history)
    title = profile and teacher.title(profile, history, item)
    if not title:
        return "the answer was not the JSON that was asked for"
    prompts = {"prompt1": prompt.before, "prompt2": prompt.filled(item)}
    return fault_of(title, item) or case | prompts | {"user_profile": profile, "response": title}
