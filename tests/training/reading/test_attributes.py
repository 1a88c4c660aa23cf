import numpy as np
import polars as pl
import pytest

from rankline_contract.errors import DataError
from rankline_training.reading import read_attributes, read_user_ids


def test_columns_are_sorted_into_kinds(save):
    table = read_attributes(
        save(
            ";sku;Name;price;brand;genres;zip;shop_id;added;empty\n"
            "0;007;Red mug;1.234,50;Acme;Action|Comedy;01234;7;1970-01-02;\n"
            "1;7.0;Tea | 1 kg;n/a;NA;;20000;8;;\n"
        ),
        "item",
    )
    assert (table.ids, table.title) == (["007", "7"], "Name")
    np.testing.assert_equal(table.numeric, {"price": [1234.5, np.nan], "added": [86400, np.nan]})
    assert table.text == {"Name": ["Red mug", "Tea | 1 kg"]}
    assert table.multi == {"genres": [["Action", "Comedy"], []]}
    assert table.categorical == {
        "brand": ["Acme", "NA"],
        "zip": ["01234", "20000"],
        "shop_id": ["7", "8"],
    }


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (["1,234.5", "$2", "-1e2"], [1234.5, 2, -100]),
        (["1 234,5", "2,125", "3 €"], [1234.5, 2.125, 3]),
        (["(1.5)", "2-", "\u22123"], [-1.5, -2, -3]),
        (["1"] * 9 + ["ask"], [1] * 9 + [np.nan]),
    ],
)
def test_spellings_of_numbers(written, meant):
    frame = pl.DataFrame({"price": written}).with_row_index("id")
    np.testing.assert_equal(read_attributes(frame, "item").numeric["price"], meant)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id;price\n1;1,234\n2;5\n", "line 2.*decimals or thousands"),
        ("id;price\n1;1,5\n2;2.5\n", "decimal points or decimal commas"),
        ("name,price\nmug,1\n", "no item id column among 'name', 'price'"),
        ("Artikel\n1\n2\n", "no item id column among 'Artikel'"),
        ("sku,asin\n1,2\n", "more than one item id column"),
        ("sku,price\n,2\n", "is empty"),
    ],
)
def test_unclear_files_are_refused(save, content, cause):
    with pytest.raises(DataError, match=cause):
        read_attributes(save(content), "item")


def test_the_logs_name_for_the_id_comes_first(save):
    path = save("sku,Artikel\n1,a\n2,b\n")
    assert read_attributes(path, "item", "artikel").ids == ["a", "b"]
    assert read_attributes(path, "item", "StockCode").ids == ["1", "2"]
    assert read_attributes(save("1,Mug\n2,Tea\n"), "item", "column_2").ids == ["1", "2"]


def test_words_in_the_data_do_not_displace_the_header(save):
    table = read_attributes(save("sku,brand,kind\na,Acme,Toy\nb,Member,Book\n"), "item")
    assert table.ids == ["a", "b"]


def test_group_names_above_the_header_and_spellings_of_one_word(save):
    table = read_attributes(
        save("Keys,,More\nsku,size,city\na,\uff15,Nîmes\nb,6,Ni\u0302mes\n"), "item"
    )
    assert (list(table.numeric["size"]), table.categorical) == ([5, 6], {"city": ["Nîmes"] * 2})


def test_the_last_row_of_an_id_wins_with_a_note(save):
    table = read_attributes(save("id,price\n1,5\n2,6\n1,7\n,8\n"), "item")
    assert dict(zip(table.ids, table.numeric["price"], strict=True)) == {"1": 7, "2": 6}
    assert len(table.notes) == 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("movies.dat", "1::Léon, The (1994)::Action|Crime\n".encode("latin-1")),
        ("u.item", "1|Léon, The (1994)|01-Jan-1994||http://x|0|1|0|0|0|0|1" + "|0" * 12),
        (
            "a.item",
            "item_id:token\ttitle:token_seq\tgenres:token_seq\n1\tLéon, The (1994)\tAction Crime",
        ),
        ("a.jsonl", '{"id": 1, "title": "Léon, The (1994)", "genres": ["Action", "Crime"]}'),
        ("a.json", '{"1": {"title": "Léon, The (1994)", "genres": ["Action", "Crime"]}}'),
        ("a.csv", "movieId,title,genres\n1,\"Léon, The (1994)\",\"['Action', 'Crime']\""),
    ],
)
def test_layouts_of_one_film(save, name, content):
    table = read_attributes(save(content, name), "item")
    assert (table.ids, table.text[table.title]) == (["1"], ["Léon, The (1994)"])
    assert table.multi == {"genres": [["Action", "Crime"]]}


@pytest.mark.parametrize(
    ("content", "users"),
    [
        ("user_id\n007\n7.0\n007\n", ["007", "7"]),
        ("Ann Lee\nBob Ray\n", ["Ann Lee", "Bob Ray"]),
        ("username\nann\nbob\n", ["ann", "bob"]),
        ("17850\n", ["17850"]),
        ("sku,CustomerID\na,2\nb,1\nc,2\n", ["2", "1"]),
        ('["ann", 7]', ["ann", "7"]),
    ],
)
def test_lists_of_users(save, content, users):
    assert read_user_ids(save(content), None) == users
