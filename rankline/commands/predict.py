"""`rankline predict`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from .terminal import RepositoryOption, tell

_USERS_AT_ONCE = 2048


def predict(
    repository: RepositoryOption,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .csv or .parquet file.")],
    users: Annotated[
        str | None, typer.Argument(metavar="[INPUT]", help="User ids. By default every user.")
    ] = None,
    k: Annotated[int, typer.Option("-k", "--k", help="Items for each user.")] = 10,
    exclude_seen: Annotated[
        bool | None,
        typer.Option("--exclude-seen/--include-seen", help="By default as the release says."),
    ] = None,
    user_column: Annotated[str | None, typer.Option(help="The ids' column in INPUT.")] = None,
) -> None:
    """Write recommendations to a file, as user_id, rank, item_id and score."""
    import polars as pl

    from rankline_contract.pipeline import FROM_MODEL
    from rankline_contract.query import Query, check_k
    from rankline_contract.release import Release
    from rankline_server.engines import LocalEngine
    from rankline_training.progress import Progress
    from rankline_training.reading import read_user_ids, write_table

    check_k(k)
    release = Release.live(repository)
    snapshot, engine = release.open_snapshot(), LocalEngine(release, threads=0)
    listed = None if users is None else read_user_ids(users, user_column)
    total = len(snapshot if listed is None else listed)
    schema = {"user_id": pl.String, "rank": pl.Int32, "item_id": pl.String, "score": pl.Float32}
    unknown = 0

    def frames() -> Iterator[pl.DataFrame]:
        nonlocal unknown
        remaining, done = snapshot.user_ids() if listed is None else iter(listed), 0
        yield pl.DataFrame(schema=schema)
        with Progress().bar("Recommending") as show:
            while ids := list(islice(remaining, _USERS_AT_ONCE)):
                queries = [Query(snapshot.find(id_), k, exclude_seen=exclude_seen) for id_ in ids]
                answers = engine.run_now(release.pipeline.recommend(queries))
                unknown += sum(answer.source != FROM_MODEL for answer in answers)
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
