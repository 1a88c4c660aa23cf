import re
import subprocess
import sys
from pathlib import Path

import pytest

from rankline_contract.errors import ConfigError
from rankline_training.tables import TableConfig, paddle
from rankline_training.tables.config import DenseConfig, SparseRule

UNIT = {"sparse_accessor_class": "DownpourUnitAccessor"}
PLAIN = {"sparse_accessor_class": "DownpourSparseValueAccessor"}


def test_the_example_of_paddles_own_test():
    config = TableConfig.from_paddle(
        {
            "sparse_accessor_class": "DownpourCtrDymfAccessor",
            "sparse_shard_num": 67,
            "sparse_base_threshold": 0,
            "embedx_sparse_initial_range": "2e-2",  # As YAML reads it.
            "use_ps_gpu": 0,
        }
    )
    embedx = SparseRule(initial_range=0.02)
    assert config == TableConfig(shard_num=67, base_threshold=0, embedx=embedx)
    assert config.notes == ("use_ps_gpu has no effect: it is an option of Paddle's launcher.",)


def test_accessors_choose_which_rules_are_read():
    given = {"sparse_learning_rate": 0.2, "embedx_sparse_optimizer": "adam"}
    shared, parts, plain = (TableConfig.from_paddle(given | kind) for kind in ({}, UNIT, PLAIN))
    assert shared.embed == shared.embedx == SparseRule("adagrad", 0.2)
    assert (parts.embed, parts.embedx) == (SparseRule("adagrad", 0.05), SparseRule("adam", 0.001))
    assert plain.embedx == SparseRule("adam", 0.2)
    assert "embedx_sparse_optimizer has no effect" in shared.notes[0]
    assert "set embed_sparse_learning_rate and embedx_sparse_learning_rate" in parts.notes[0]
    assert TableConfig.from_paddle({"dense_optimizer": "naive"}).dense == DenseConfig("naive", 2e-4)


def test_a_plain_embedding_has_no_thresholds_and_no_first_order_weight(tables):
    table = tables(paddle=PLAIN)
    table.give(7, gradients=1)
    for _ in range(40):
        table.end_day()
    assert table.statistics()["servable"] == table.statistics()["admitted"] == 1
    assert table.pull(7)[0, 0] == 0


def unusual_value(key):
    kind = paddle._TYPES[key]
    for value in (0.375, 3, False, [-1, 1], "naive", "DownpourSparseSSDTable"):
        try:
            return paddle._checked(key, value)
        except ConfigError:
            continue
    return kind.__args__[0]


@pytest.mark.parametrize(
    "context",
    [{}, UNIT, PLAIN, UNIT | {"embed_sparse_optimizer": "adam", "dense_optimizer": "naive"}],
)
def test_every_key_changes_the_config_or_is_reported(context):
    plain = TableConfig.from_paddle(context)
    assert not plain.notes
    for key in paddle._TYPES.keys() - context.keys() - {"sparse_accessor_class"}:
        config = TableConfig.from_paddle(context | {key: unusual_value(key)})
        reported = [note for note in config.notes if note.startswith(f"{key} has no effect")]
        assert (config != plain) != bool(reported), key


def test_converters_are_only_reported(tmp_path):
    config = TableConfig.from_paddle({"sparse_converter": f"touch {tmp_path}/ran"})
    assert config == TableConfig() and "never run" in config.notes[0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sparse_embedx_dims": 4}, "Did you mean sparse_embedx_dim?"),
        ({"embedx_sparse_ada_epsilon": 1e-6}, "is not a table setting"),
        ({3: 4}, "3 is not a table setting"),
        ({"sparse_embedx_dim": 2.5}, "sparse_embedx_dim cannot be 2.5"),
        ({"sparse_embedx_dim": True}, "it is not a switch"),
        ({"sparse_shard_num": 0}, "greater than or equal to 1"),
        ({"sparse_learning_rate": float("nan")}, "finite"),
        ({"sparse_learning_rate": None}, "valid number"),
        ({"sparse_weight_bounds": [1, -1]}, "lower bound first"),
        ({"sparse_weight_bounds": 10}, "two numbers"),
        ({"embed_sparse_optimizer": "sgd"}, "'naive', 'adagrad', 'std_adagrad' or 'adam'"),
        (["sparse_embedx_dim"], "go by name"),
    ],
)
def test_mistakes_are_explained(given, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        TableConfig.from_paddle(given)


def test_the_manual_names_every_key():
    manual = (Path(__file__).parents[3] / "docs/reference/tables.md").read_text()
    assert [key for key in paddle._TYPES if re.sub("^embedx?_", "", key) not in manual] == []


def test_a_config_needs_neither_numba_nor_torch():
    code = (
        "import sys; from rankline_training.tables import TableConfig; TableConfig.from_paddle({});"
        "assert not {'numba', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
