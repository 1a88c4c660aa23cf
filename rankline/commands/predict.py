"""`rankline predict`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rankline_contract.errors import ConfigError, DataError

from ..api.erasure import writing_table
from .terminal import RepositoryOption, StoreOption, json_object, tell

if TYPE_CHECKING:
    from rankline_contract.recommender.query import Query
    from rankline_training.reading import Columns
    from rankline_training.reading.report import ReadReport

    from ..api.click_model import ClickModel
    from ..api.recommender import Recommender

_SCORE = "score"
_CLICKS = "Click models"


def _click_option(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel=_CLICKS)


def _list_option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Recommenders")


def predict(
    repository: RepositoryOption,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .csv or .parquet file to write.")],
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="INPUT",
            help="Rows for a click model to score, or a file of user ids. By default a "
            "recommender takes all of its users.",
        ),
    ] = None,
    k: Annotated[
        int | None,
        typer.Option(
            "-k",
            "--k",
            help="How many items to list for each user (10 by default), or users for --audience "
            "(1,000).",
            metavar="N",
        ),
    ] = None,
    exclude_seen: Annotated[
        bool | None,
        typer.Option(
            "--exclude-seen/--include-seen",
            help="Whether to leave out each user's own items. By default the release decides.",
        ),
    ] = None,
    placement: Annotated[
        str | None,
        _list_option("NAME", "Use this stored placement's fields. Other options override them."),
    ] = None,
    filter: Annotated[
        str | None, _list_option("JSON", "Conditions on item attributes, as in a request's filter.")
    ] = None,
    rules: Annotated[
        str | None,
        _list_option(
            "JSON", 'Any other fields of a request, such as {"max_seen": 2, "explain": true}.'
        ),
    ] = None,
    attributes: Annotated[
        list[str] | None,
        _list_option(
            "NAME", "Add a column for this item attribute, or `true` for all. Repeatable."
        ),
    ] = None,
    audience: Annotated[
        str | None,
        _list_option(
            "ITEM",
            "List the best users for this item instead. Of a list's options, only -k and "
            "--exclude-seen apply.",
        ),
    ] = None,
    user_column: Annotated[
        str | None, typer.Option(help="The column of user ids in INPUT.")
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(
            help="The encoding of INPUT, if it is not Unicode. It is detected unless given."
        ),
    ] = None,
    store: StoreOption = None,
    score_column: Annotated[
        str,
        _click_option(
            "The name of the column of scores. Several labels add one for each, with the "
            "label as a suffix."
        ),
    ] = _SCORE,
    delimiter: Annotated[str | None, _click_option("What separates INPUT's fields.")] = None,
    sheet: Annotated[str | None, _click_option("The sheet of an Excel workbook.")] = None,
) -> None:
    """Write recommendations (user_id, rank, item_id, score), or the input rows and a score.

    Lists are those that the gateway would give, with the events and item changes in its store.
    """
    from rankline_contract.manifest.release import CLICK, Release
    from rankline_releases.copies.registry import PREDICTIONS
    from rankline_training.reading import Columns, read_user_ids, write_table
    from rankline_training.reading.report import ReadReport

    fields = _list_fields(
        filter, rules, attributes, k=k, exclude_seen=exclude_seen, placement=placement
    )
    columns = Columns(delimiter=delimiter, encoding=encoding, sheet=sheet)
    release, report = Release.live(repository), ReadReport()
    if release.kind != CLICK:
        if delimiter or sheet or score_column != _SCORE:
            raise ConfigError("--score-column, --delimiter and --sheet are for click models.")
        from ..api.recommender import Recommender

        listed = None if source is None else read_user_ids(source, user_column, encoding, report)
        with writing_table(repository, PREDICTIONS, out, tell):
            recommender = Recommender(release, store, tell)
            if audience is None:
                _recommend(recommender, listed, fields, out)
            else:
                write_table(
                    [best := recommender.audience(audience, user_ids=listed, **fields)], out
                )
                tell(f"Wrote the best {len(best):,} users for {audience} to {out}.")
    elif source is None:
        raise ConfigError(f"{repository} holds a click model. Name a file of rows to score.")
    elif fields.keys() - {"k"} or user_column is not None or audience is not None:
        raise ConfigError(
            "--user-column, --audience and the options of a list are for recommenders."
        )
    else:
        from ..api.click_model import ClickModel

        _score(ClickModel(release, store, tell), source, columns, out, score_column, report)
    for note in report.notes:
        tell(note)


def _score(
    model: ClickModel, source: str, columns: Columns, out: Path, name: str, report: ReadReport
) -> None:
    import polars as pl

    from rankline_training.reading import write_table

    total = 0
    names = [name, *(f"{name}_{label}" for label in model.labels if len(model.labels) > 1)]

    def frames() -> Iterator[pl.DataFrame]:
        nonlocal total
        for frame, scores in model.batches(source, columns, report):
            if taken := set(names) & set(frame.columns):
                raise DataError(
                    f"{source} has a column named {min(taken)} already. Give the new one another "
                    "name with --score-column."
                )
            total += len(frame)
            emptied = pl.col(pl.String).replace("", None)
            yield frame.with_columns(emptied, *map(pl.Series, names, (scores[:, 0], *scores.T)))

    write_table(frames(), out)
    tell(f"Wrote {total:,} rows with their scores to {out}.")


def _list_fields(
    filter: str | None, rules: str | None, attributes: list[str] | None, **plain: Any
) -> dict[str, Any]:
    """As a request would have them."""
    fields = {} if rules is None else json_object(rules, "--rules")
    plain["filter"] = None if filter is None else json_object(filter, "--filter")
    plain["attributes"] = attributes == ["true"] or attributes or None
    return fields | {name: value for name, value in plain.items() if value is not None}


def _recommend(
    recommender: Recommender, listed: list[str] | None, fields: dict[str, Any], out: Path
) -> None:
    from rankline_training.fit.progress import Progress
    from rankline_training.reading import write_table

    users = recommender.user_ids() if listed is None else list(dict.fromkeys(listed))
    done = unknown = 0

    def count(batch: dict[str, Query]) -> None:
        nonlocal done, unknown
        done += len(batch)
        unknown += sum(not len(query.history.items) for query in batch.values())
        show(done / len(users))

    with Progress().bar("Recommending") as show:
        write_table(recommender.tables(users, fields, count), out)
    tell(f"Wrote recommendations for {len(users):,} users to {out}.")
    if unknown:
        release = recommender.release
        tell(f"{unknown:,} of them have no history in release {release}, and got popular items.")
