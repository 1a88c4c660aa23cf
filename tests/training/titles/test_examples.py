import json

import polars as pl
import pytest

from rankline_contract.errors import DataError
from rankline_training.reading import Columns
from rankline_training.titles.claims import fault_of
from rankline_training.titles.examples import read_examples
from rankline_training.titles.prompt import ItemText, Prompt, common_prompt

ITEM = ItemText(
    "Acme Alcohol-Free Toner, SPF 15, 4.5 Oz (Pack of 2)",
    "Non-greasy. With rose oil, for dry skin. No parabens. 100% vegan",
)


@pytest.mark.parametrize(
    ("title", "fault"),
    [
        ("For Dry Skin: Acme Alcohol Free Toner with Rose Oils, 4.5oz", None),
        ("100% Vegan Acme Toner, No Parabens, SPF 15 – Pack of 2", None),  # noqa: RUF001
        ("Acme Alcohol-Free Toner, SPF 50", "number"),
        ("Acme Alcohol-Free Toner, 15 Oz", "number"),
        ("Acme Alcohol-Free Toner, SPF 4.5 Oz", "number"),
        ("Acme Alcohol-Free Toner, Pack of 15", "number"),
        ("Acme Alcohol-Free Toner, 5 Oz", "number"),
        ("Acme Alcohol-Free Toner, $2", "number"),
        ("Organic Acme Alcohol-Free Toner", "claim"),
        ("Acme Alcohol Toner, SPF 15", "claim"),
        ("Acme Oil-Free Toner, SPF 15", "claim"),
        ("Greasy Acme Alcohol-Free Toner", "claim"),
        ("Acme Alcohol-Free Toner with Parabens", "claim"),
        ("Acme Alcohol-Free Toner, Not for Dry Skin", "claim"),
        ("Acme Alcohol-Free Toner ★★★★★", "claim"),
        ("<b>Acme Alcohol-Free Toner</b>", "claim"),
        ("Rose Oil for Dry Skin", "name"),
        ("", "name"),
        ("Acme Alcohol-Free Toner" + " Toner" * 20, "long"),
    ],
)
def test_a_title_says_only_what_the_item_does(title, fault):
    found = fault_of(title, ITEM)
    assert fault in (found or "") if fault else found is None


def test_the_prompt_is_recovered_from_rows_in_the_authors_form():
    def row(title, description):
        item = ItemText(title, description)
        return (
            "Profile:\n",
            f"Here is the title:\n{title}\nAbout {{it}}:\n{description}\nWrite:\n",
            item,
        )

    rows = [
        row("Dune", ""),
        row("Emma", ""),
        row("Ulysses", "Ulysses is long"),
        row("It", "A clown"),
    ]
    expected = "Here is the title:\n{title}\nAbout {it}:\n{description}\nWrite:\n"
    assert common_prompt(rows) == Prompt("Profile:\n", expected)
    assert Prompt().filled(ItemText("{description}", "x")).count("{description}") == 1
    with pytest.raises(DataError, match="original_title"):
        common_prompt([("", "Write a title", ItemText("Dune", ""))])


def read(source):
    return read_examples(source, Columns(), 5)


def test_each_way_of_saving_labels_reads_alike(labels, tmp_path):
    labels = labels.drop("item_id_list")
    labels.write_parquet(tmp_path / "a.parquet")
    labels.with_columns(user_profile=pl.struct(likes="user_profile")).write_ndjson(
        tmp_path / "a.jsonl"
    )
    as_text = pl.Series("title_list", map(json.dumps, labels["title_list"].to_list()))
    labels.with_columns(as_text).write_csv(tmp_path / "a.csv", separator=";")
    assert len({read(source)[0].fingerprint for source in (labels, *tmp_path.iterdir())}) == 1


def test_no_user_is_on_both_sides_of_the_split(labels):
    for rows in (pl.concat([labels] * 3), labels.drop("user_id")):
        data = read(rows)[0]
        users = [set(data.users[part]) for part in data.split(0).values()]
        assert all(users) and sum(map(len, users)) == len(set(data.users))


def test_a_few_empty_answers_are_left_out_and_many_are_refused(labels):
    def without(count):
        return labels.with_columns(
            response=pl.when(pl.int_range(pl.len()) >= count).then("response")
        )

    data, report = read(without(2))
    assert (len(data.items), report.skipped) == (298, {"no response": 2})
    with pytest.raises(DataError, match="row 1: column 'response' is empty"):
        read(without(100))
    with pytest.raises(DataError, match=r"row 1: column 'title_list' holds .* no JSON list"):
        read(labels.with_columns(pl.col("title_list").list.join(", ")))
