from functools import partial

import numpy as np
import pytest
import torch

import rankline
from rankline_contract.clicks.scoring import dynamic_keys
from rankline_training.clicks import building
from rankline_training.clicks.data import Block
from rankline_training.clicks.run import ClickRun
from rankline_training.clicks.task import ClickTask


@pytest.fixture(scope="session")
def click_runs(click_log, tmp_path_factory):
    """A run of each recipe, with its log beside it."""
    root = tmp_path_factory.mktemp("clicks")
    click_log().write_csv(root / "log.csv")
    return {
        name: rankline.train(root / "log.csv", root / name, recipe=name, settings=own, quiet=True)
        for name, own in (("dlrm", {}), ("dlrm-dynamic", {"widths.visitor": 4}))
    }


@pytest.fixture(scope="session")
def offline():
    """Probabilities by the code that trains, with nothing of the export in the way."""

    def score(folder, rows):
        run = ClickRun.open(folder)
        if run.recipe.table == "static":
            tables = building.static_table(run.recipe, run.schema, run.vocabulary.size)
            ids = run.vocabulary.rows
        else:
            tables = building.dynamic_tables(run.recipe, run.schema, None)
            ids = partial(dynamic_keys, run.schema)
        tables.load(run.tables)
        raw, keys = run.schema.encode_rows(rows)
        labels = np.zeros((len(rows), len(run.schema.labels)), np.float32)
        block = Block(labels, run.schema.scale(raw), keys, len(rows))

        class Rows(list):
            def read(self, start, stop):
                return block

        task = ClickTask(run.dense_graph().model, tables, ids, None, run.recipe, run.schema)
        outputs = torch.from_numpy(task.predict(Rows(rows)).outputs)
        found = task.model.label_heads.expected(outputs).numpy()
        return found[:, 0] if found.shape[1] == 1 else found

    return score
