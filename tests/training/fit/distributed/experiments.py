"""The same work on any number of ranks. Under torchrun, rank 0 saves what each experiment found."""

import sys
from pathlib import Path

import numpy as np
import polars as pl
import torch

import rankline
from rankline_training.clicks import building
from rankline_training.clicks.config import ClickRecipe
from rankline_training.clicks.data import reopen_rows
from rankline_training.clicks.stages import ClickStages
from rankline_training.config.base import Optimisation
from rankline_training.fit.distributed import ranks
from rankline_training.fit.progress import Progress
from rankline_training.fit.trainer import Trainer
from rankline_training.recommender.config import Recipe
from rankline_training.recommender.data.dataset import build_dataset
from rankline_training.recommender.data.part import Part
from rankline_training.recommender.data.split import split
from rankline_training.recommender.defaults import adapt
from rankline_training.recommender.evaluation.evaluate import evaluate
from rankline_training.recommender.models import two_tower
from rankline_training.recommender.stages import Stages
from rankline_training.recommender.tasks.ranking import CandidateLists, RankingTask, proposals

TEN_STEPS = Optimisation(epochs=1, max_steps=10)
RETRIEVAL = {
    "hstu": {},
    "hstu, shared negatives": {"loss": {"negatives": "shared", "count": 20}},
    "hstu, batches of one window": {"batch_events": 8},
    "two-tower": {"model": "two-tower", "loss": {"count": 50}},
    "two-tower, hinge": {"model": "two-tower", "loss": {"kind": "hinge", "count": 50}},
}
CLICKS = {
    "sharded DLRM": {"shard": True},
    "replicated DLRM": {"shard": False},
    "dynamic tables": {"table": "dynamic", "tables": {"sparse_embedx_threshold": 1}},
}
# One rank's share of such a batch is empty.
CLICKS |= {f"{name}, batches of one row": own | {"batch_size": 1} for name, own in CLICKS.items()}


def trainer_in(folder, name):
    folder = folder / f"{name}-{ranks.count()}"
    folder.mkdir(exist_ok=True)
    return Trainer(folder, folder, 0, torch.device("cpu"), "fp32", Progress(quiet=True))


def flat(model):
    return torch.cat([values.detach().flatten() for values in model.parameters()]).numpy()


def ten_steps(trainer, task, sparse=None):
    """How far each weight moved."""
    before, sgd = flat(task.model), torch.optim.SGD(task.model.parameters(), 0.02)
    (record,) = trainer.fit("steps", task, TEN_STEPS, optimiser=sgd, sparse=sparse)
    assert record["steps"] == 10
    return np.append(flat(task.model) - before, record["loss"])


def event_stages(folder, name, retrieval):
    data = build_dataset(pl.read_parquet(folder / "events.parquet"))
    settings = {"width": 16, "dropout": 0, "batch_events": 100} | retrieval
    recipe = Recipe(retrieval=settings, ranker={"dropout": 0}, candidates=20)
    parts = split(data, recipe.split)
    stages = Stages(adapt(recipe, Part.whole(data)), data, *parts, trainer_in(folder, name))
    stages._count_pairs()
    return stages


def click_stages(folder, name, settings):
    data = reopen_rows(folder / "rows")
    recipe = building.adapt(
        ClickRecipe.of({"dropout": 0, "batch_size": 101} | settings), data.train
    )
    return ClickStages(recipe, data, None, trainer_in(folder, name))


def training(folder):
    found = {}
    for name, settings in RETRIEVAL.items():
        stages = event_stages(folder, name, settings)
        found[name] = ten_steps(stages.trainer, stages._task(stages.early))

    stages = event_stages(folder, "ranker", {})
    ranker, cases = stages._build("rank"), stages.validation.cases(stages.data, 200)
    lists = CandidateLists.of(proposals(stages._validating(), cases, True), stages.trainer.device)
    task = RankingTask(ranker, lists, 3)
    ranker.prepare(task.feature_sample(), torch.from_numpy(stages.data.item_attributes.codes))
    found["ranker"] = ten_steps(stages.trainer, task)

    for name, settings in CLICKS.items():
        stages = click_stages(folder, name, settings)
        task = stages._task(stages.data.train)
        before = task.predict(stages.data.test).outputs
        moved = ten_steps(stages.trainer, task, stages.tables)
        found[name] = np.append(moved, task.predict(stages.data.test).outputs - before)
    return found


def evaluation(folder):
    stages, found = event_stages(folder, "evaluation", {}), {}
    stages._build("rank")
    for users in (1, 2, 101):
        cases = stages.test.cases(stages.data, users)
        backtest = stages.backtests.of(stages.whole, stages.before_test)
        report = evaluate(backtest, ["ranker", "retrieval"], stages.before_test, cases)[0]
        rows = [
            [*row.values(), report["coverage"][name]] for name, row in report["metrics"].items()
        ]
        found[f"{users} users"] = np.append(rows, report["users"])

    clicks = click_stages(folder, "click evaluation", {"shard": True})
    task, test = clicks._task(clicks.data.train), clicks.data.test
    for rows in (2, 101):
        found[f"{rows} rows"] = np.array(task.predict(FirstRows(test, rows)))
    return found


class FirstRows:
    def __init__(self, rows, count):
        self.read, self.count = rows.read, count

    def __len__(self):
        return self.count


def sharing(folder):
    found = {}
    for mode, window in (("sync", 1), ("async", 2)):
        run = rankline.train(
            folder / "clicks.parquet",
            folder / mode,
            recipe="dlrm-dynamic",
            settings={
                "sharing": mode,
                "tables.window": window,
                "holdout.test": 0.3,
                "refit": False,
            },
            quiet=True,
        )
        found[mode] = np.array(rankline.evaluate(run)["metrics"]["dlrm"]["auc"])
    return found


def seeds(folder):
    class Draws:
        model, drawn = torch.nn.Linear(1, 1), []

        def batches(self, random):
            return range(2)

        def loss(self, batch):
            self.drawn.append(torch.rand(1).item())
            return self.model.weight.sum()

    config = Optimisation(epochs=2, eval_steps=1)
    for name in ("seeds", "seeds again"):
        trainer_in(folder, name).fit("draws", Draws(), config)
    return {"draws": np.array(ranks.gather(Draws.drawn))}


def run(folder, names):
    # The last source of randomness in a step, with dropout off.
    alone, two_tower._ATTRIBUTES_ALONE = two_tower._ATTRIBUTES_ALONE, 0
    try:
        return {key: value for name in names for key, value in globals()[name](folder).items()}
    finally:
        two_tower._ATTRIBUTES_ALONE = alone


if __name__ == "__main__":
    with ranks.joined("cpu"):
        results = run(Path(sys.argv[1]), sys.argv[2:])
        if ranks.leads():
            np.savez(Path(sys.argv[1]) / f"{ranks.count()}.npz", **results)
