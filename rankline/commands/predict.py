"""`rankline predict`."""

from __future__ import annotations

import time
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rankline_contract.errors import ConfigError, DataError

from ..api.erasure import writing_table
from .terminal import RepositoryOption, StoreOption, tell

if TYPE_CHECKING:
    from rankline_contract.manifest.release import Release
    from rankline_training.reading import Columns
    from rankline_training.reading.report import ReadReport

_USERS_AT_ONCE = 2048
_SCORE = "score"
_CLICKS = "Click models"


def _click_option(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel=_CLICKS)


def predict(
    repository: RepositoryOption,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .csv or .parquet file.")],
    source: Annotated[
        str | None,
        typer.Argument(metavar="[INPUT]", help="Rows to score, or user ids: by default all."),
    ] = None,
    k: Annotated[int, typer.Option("-k", "--k", help="Items for each user.")] = 10,
    exclude_seen: Annotated[
        bool | None,
        typer.Option("--exclude-seen/--include-seen", help="By default as the release says."),
    ] = None,
    user_column: Annotated[str | None, typer.Option(help="The ids' column in INPUT.")] = None,
    encoding: Annotated[
        str | None, typer.Option(help="INPUT's, if it is not Unicode. Detected unless given.")
    ] = None,
    store: StoreOption = None,
    score_column: Annotated[str, _click_option("The name of the new column.")] = _SCORE,
    delimiter: Annotated[str | None, _click_option("What separates INPUT's fields.")] = None,
    sheet: Annotated[str | None, _click_option("The sheet of an Excel workbook.")] = None,
) -> None:
    """Write recommendations (user_id, rank, item_id, score), or the input rows and a score.

    Lists leave out what the store says that users have disliked.
    """
    from rankline_contract.manifest.release import CLICK, Release
    from rankline_contract.recommender.query import check_k
    from rankline_releases.copies.registry import PREDICTIONS
    from rankline_training.reading import Columns, read_user_ids
    from rankline_training.reading.report import ReadReport

    check_k(k)
    columns = Columns(delimiter=delimiter, encoding=encoding, sheet=sheet)
    release, report = Release.live(repository), ReadReport()
    if release.kind != CLICK:
        if delimiter or sheet or score_column != _SCORE:
            raise ConfigError("--score-column, --delimiter and --sheet are for click models.")
        listed = None if source is None else read_user_ids(source, user_column, encoding, report)
        with writing_table(repository, PREDICTIONS, out, tell):
            _recommend(release, listed, out, k, exclude_seen, store)
    elif source is None:
        raise ConfigError(f"{repository} holds a click model. Name a file of rows to score.")
    elif exclude_seen is not None or user_column is not None:
        raise ConfigError("--exclude-seen, --include-seen and --user-column are for recommenders.")
    else:
        _score(release, source, columns, out, score_column, report)
    for note in report.notes:
        tell(note)


def _score(
    release: Release, source: str, columns: Columns, out: Path, name: str, report: ReadReport
) -> None:
    import polars as pl

    from rankline_contract.clicks.scoring import Encoded
    from rankline_server.engines.engine import LocalEngine
    from rankline_training.clicks.data import scoring_batches
    from rankline_training.reading import write_table

    scorer, engine, total = release.scorer, LocalEngine(release, threads=0), 0

    def frames() -> Iterator[pl.DataFrame]:
        nonlocal total
        for frame, numbers, keys in scoring_batches(source, scorer.schema, columns, report):
            if name in frame.columns:
                raise DataError(
                    f"{source} has a column named {name} already. Give the new one another name "
                    "with --score-column."
                )
            (scores,) = engine.run_now(scorer.score([Encoded(numbers, keys)]))
            total += len(frame)
            emptied = pl.col(pl.String).replace("", None)
            yield frame.with_columns(emptied, pl.Series(name, scores))

    write_table(frames(), out)
    tell(f"Wrote {total:,} rows with their scores to {out}.")


def _disliked(store: str | None, repository: Path) -> dict[str, list[str]]:
    """The release knows only the dislikes that came before its training."""
    from rankline_contract.recommender.event_types import Meaning, meaning
    from rankline_server.store import DEFAULT_FILE, NO_STORE, open_scan
    from rankline_server.store.erasure import OTHER_STORE_FILE

    found: dict[str, list[str]] = {}
    if store is None and (repository / OTHER_STORE_FILE).exists():
        tell("The gateway's store is elsewhere. Give --store to leave out the latest dislikes.")
    if store != NO_STORE and (store or (repository / DEFAULT_FILE).exists()):
        for event in chain.from_iterable(open_scan(store, repository).pages(None)):
            if event.user_id and event.type and meaning(event.type) is Meaning.DISLIKE:
                found.setdefault(event.user_id, []).append(event.item_id)
    return found


def _recommend(
    release: Release,
    listed: list[str] | None,
    out: Path,
    k: int,
    exclude_seen: bool | None,
    store: str | None,
) -> None:
    import polars as pl

    from rankline_contract.recommender.history import read_erased
    from rankline_contract.recommender.query import Query
    from rankline_server.engines.engine import LocalEngine
    from rankline_training.fit.progress import Progress
    from rankline_training.reading import write_table

    snapshot = release.open_snapshot().without(read_erased(release.repository))
    engine, offer = LocalEngine(release, threads=0), release.follow_offer()
    disliked = _disliked(store, release.repository)
    total = len(snapshot if listed is None else listed)
    schema = {"user_id": pl.String, "rank": pl.Int32, "item_id": pl.String, "score": pl.Float32}
    unknown, now = 0, int(time.time())

    def frames() -> Iterator[pl.DataFrame]:
        nonlocal unknown
        remaining, done = snapshot.user_ids() if listed is None else iter(listed), 0
        yield pl.DataFrame(schema=schema)
        with Progress().bar("Recommending") as show:
            while ids := list(islice(remaining, _USERS_AT_ONCE)):
                offer.refresh()
                queries = [
                    Query(snapshot.find(id_), k, disliked.get(id_, ()), exclude_seen, now)
                    for id_ in ids
                ]
                answers = engine.run_now(release.pipeline.recommend(queries))
                unknown += sum(not len(query.history.items) for query in queries)
                rows = [
                    (user_id, rank, *item)
                    for user_id, answer in zip(ids, answers, strict=True)
                    for rank, item in enumerate(zip(answer.item_ids, answer.scores, strict=True), 1)
                ]
                yield pl.DataFrame(rows, schema, orient="row")
                done += len(ids)
                show(done / total)

    write_table(frames(), out)
    tell(f"Wrote recommendations for {total:,} users to {out}.")
    if unknown:
        tell(
            f"{unknown:,} of them have no history in release {release.name}, and got popular items."
        )
