"""The tables against the same rules written with a dictionary and loops."""

import copy
import math
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from rankline_contract.served_tables import ServedTables
from rankline_training.tables import write_base, write_delta
from rankline_training.tables.config import RULES
from rankline_training.tables.rules import initial_vectors

WIDTHS = (3, 1, 9)
KEYS = np.array([*range(1, 90), *(n << 40 for n in range(1, 30)), 2**63, 2**64 - 1], np.uint64)


class Part:
    def __init__(self, rule, weights):
        self.rule, self.weights, self.steps = rule, np.array(weights, float), 0
        self.squares = self.mean = np.zeros(len(weights))

    def learn(self, gradient, shows):
        rule = self.rule
        if rule.optimizer == "naive":
            step = gradient
        elif rule.optimizer == "adam":
            self.steps += 1
            self.mean = 0.9 * self.mean + 0.1 * gradient
            self.squares = 0.999 * self.squares + 0.001 * gradient**2
            correction = math.sqrt(1 - 0.999**self.steps) / (1 - 0.9**self.steps)
            step = correction * self.mean / (np.sqrt(self.squares) + 1e-8)
        else:
            mean = gradient / shows
            step = mean * np.sqrt(3 / (3 + self.squares))
            self.squares = self.squares + (
                np.mean(mean**2) if rule.optimizer == "adagrad" else mean**2
            )
        self.weights = (self.weights - rule.learning_rate * step).clip(*rule.weight_bounds)


class Model:
    def __init__(self, config):
        self.config, self.rows = config, {}

    def score(self, row):
        return 0.1 * (row["show"] - row["click"]) + row["click"]

    def push(self, key, shows, clicks, gradient):
        new = {"show": 0, "click": 0, "embed": Part(self.config.embed, [0]), "embedx": None}
        row, width = self.rows.setdefault(key, new), WIDTHS[key % 3]
        row.update(show=row["show"] + shows, click=row["click"] + clicks, unseen_days=0)
        row["embed"].learn(gradient[:1], shows)
        if row["embedx"]:
            row["embedx"].learn(gradient[1 : 1 + width], shows)
        elif self.score(row) >= 3:
            [start] = initial_vectors(self.config.embedx, 0, np.array([key], np.uint64), width)
            row["embedx"] = Part(self.config.embedx, start)

    def shrink(self):
        for key, row in list(self.rows.items()):
            row.update(show=row["show"] * 0.7, click=row["click"] * 0.7)
            if self.score(row) < 0.8 or row["unseen_days"] > 3:
                del self.rows[key]

    def age(self):
        for row in self.rows.values():
            row["unseen_days"] += 1

    def end_day(self):
        self.shrink()
        self.age()

    def pull(self, keys, servable_only=False):
        values = np.zeros((len(keys), 1 + max(WIDTHS)))
        for place, key in enumerate(keys.tolist()):
            row = self.rows.get(key)
            if row and (not servable_only or (self.score(row) >= 1.5 and row["unseen_days"] <= 2)):
                weights = [*row["embed"].weights, *(row["embedx"].weights if row["embedx"] else [])]
                values[place, : len(weights)] = weights
        return values


ACTIONS = ["push"] * 4 + ["end_day"] * 4 + ["pull", "save", "load", "export"]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(RULES),
    st.sampled_from(RULES),
    st.sampled_from(["DownpourSparseTable", "DownpourSparseSSDTable"]),
    st.integers(0, 2**32),
)
def test_random_sequences(tables, small_chunks, embed, embedx, table_class, seed):
    random = np.random.default_rng(seed)

    def fresh():
        return tables(
            WIDTHS,
            accessor_class="DownpourUnitAccessor",
            table_class=table_class,
            shard_num=int(random.choice([1, 7, 1000])),
            compress_in_save=bool(random.integers(2)),
            embedx_threshold=3,
            show_click_decay_rate=0.7,
            delete_after_unseen_days=3,
            delta_keep_days=2,
            paddle={
                "embed_sparse_optimizer": embed,
                "embedx_sparse_optimizer": embedx,
                "embedx_sparse_initial_range": 0.2,
                "embedx_sparse_weight_bounds": [-0.15, 0.25],
            },
        )

    table = fresh()
    model, saved, chain = Model(table.config), None, []
    with tempfile.TemporaryDirectory() as name, small_chunks(32):
        folder = Path(name)
        for action in random.choice(ACTIONS, 25):
            keys = random.choice(KEYS, random.integers(60), replace=False)
            if action == "push":
                shows = random.integers(1, 9, len(keys))
                clicks = random.binomial(shows, 0.3)
                gradients = random.normal(size=(len(keys), 10)).astype(np.float32)
                table.give(keys, shows, clicks, gradients, (keys % np.uint64(3)).astype(int))
                for entry in zip(
                    keys.tolist(), shows, clicks, gradients.astype(float), strict=True
                ):
                    model.push(*entry)
            elif action == "pull":
                np.testing.assert_allclose(table.pull(*keys), model.pull(keys), atol=1e-5)
            elif action == "save":
                table.save(folder / "checkpoint")
                saved = copy.deepcopy(model), table.dump()
            elif action == "load" and saved:
                table, model = fresh(), copy.deepcopy(saved[0])
                table.load(folder / "checkpoint")
                assert table.dump() == saved[1]
            elif action == "export":
                target = folder / str(len(chain))
                if chain:
                    write_delta(table, ServedTables(chain), target, threshold=0)
                else:
                    write_base(table, target)
                chain.append(target)
                served = ServedTables(chain)
                found = np.column_stack(served.find(KEYS)[:2])
                np.testing.assert_allclose(found, model.pull(KEYS, True), atol=1e-5)
                assert len(served) == len(served.keys()) == table.statistics()["servable"]
            elif action != "load":
                getattr(table.whole_table(), action)()
                getattr(model, action)()
            assert len(table) == len(model.rows)
        for key, row in table.dump().items():
            for counter in ("show", "click", "unseen_days"):
                assert row[counter] == approx(model.rows[key][counter])
        np.testing.assert_allclose(table.pull(*KEYS), model.pull(KEYS), atol=1e-5)
