"""Names for the columns of MovieLens's attribute files, which have no header."""

from __future__ import annotations

import polars as pl

from ..report import PLACE

_GENRES = (
    *("unknown", "Action", "Adventure", "Animation", "Children's", "Comedy", "Crime"),
    *("Documentary", "Drama", "Fantasy", "Film-Noir", "Horror", "Musical", "Mystery"),
    *("Romance", "Sci-Fi", "Thriller", "War", "Western"),
)
# `:token` marks a number that is a category, as in a RecBole header.
_HEADERS = {
    "movies.dat": ("movie_id", "title", "genres"),
    "users.dat": ("user_id", "gender", "age", "occupation:token", "zip_code"),
    "u.user": ("user_id", "age", "gender", "occupation", "zip_code"),
    "u.item": ("movie_id", "title", "release_date", "video_release_date", "url", *_GENRES),
}


def named(file_name: str, frame: pl.DataFrame) -> pl.DataFrame:
    """`frame` with MovieLens's names if it has the name and width of such a file."""
    header, numbered = _HEADERS.get(file_name, ()), frame.drop(PLACE).columns
    if len(header) != len(numbered):
        return frame
    frame = frame.rename(dict(zip(numbered, header, strict=True)))
    if file_name == "u.item":
        flagged = [pl.when(pl.col(genre) == "1").then(pl.lit(genre)) for genre in _GENRES]
        frame = frame.with_columns(genres=pl.concat_list(flagged)).drop(_GENRES)
    return frame
