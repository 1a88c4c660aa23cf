"""One model for four labels, on KuaiRand-Pure's last 14 days, and as a second stage.

python -m benchmarks.kuairand FOLDER quality|serving
FOLDER holds log.csv.gz, users.csv.gz and videos.csv.gz.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import rankline
from rankline_training.clicks.data import Features, Holdout, open_rows
from rankline_training.clicks.data.side_files import SideSources
from rankline_training.clicks.metrics import auc

from .servers import WRITE_KEY, rankline_server

LABELS = ["is_click", "long_view", "is_like", "is_profile_enter"]
OUTCOMES = ["play_time_ms", "profile_stay_time", "comment_stay_time"]
VALIDATION_FROM, TEST_FROM = 20220504, 20220506
SEEDS = range(3)


class KuaiRand:
    def __init__(self, folder: Path, scratch: Path) -> None:
        self.users, self.videos = folder / "users.csv.gz", folder / "videos.csv.gz"
        self.log = pl.read_csv(folder / "log.csv.gz").unique(maintain_order=True)
        self.log, self.scratch = self.log.sort("date", "time_ms", maintain_order=True), scratch
        later, test = (
            float((self.log["date"] >= day).sum()) for day in (VALIDATION_FROM, TEST_FROM)
        )
        shares = {"validation": (later - test) / len(self.log), "test": test / len(self.log)}
        self.holdout: dict[str, Any] = shares | {"method": "last"}

    def train(self, labels: list[str], recipe: str = "dlrm", **settings: Any) -> Path:
        return rankline.train(
            self.log,
            tempfile.mkdtemp(dir=self.scratch),
            users=self.users,
            items=self.videos,
            recipe=recipe,
            columns=rankline.Columns(label=labels),
            settings={"features.ignore": OUTCOMES, "holdout": self.holdout, **settings},
            quiet=True,
        )

    def scikit_learn(self) -> list[float]:
        """On the same features, with the penalty that does best on validation for each label."""
        asked = rankline.Columns(label=LABELS), Features(ignore=OUTCOMES), Holdout(**self.holdout)
        sides = SideSources(self.users, self.videos)
        data = open_rows(self.log, *asked, 0, self.scratch / "rows", sides=sides)
        parts = [part.read(0, len(part)) for part in (data.train, data.validation, data.test)]
        known = np.unique(np.vstack([part.keys for part in parts]))

        def design(part: Any) -> Any:
            ones, places = (part.keys != 0).ravel(), known.searchsorted(part.keys.ravel())
            starts = np.arange(len(part) + 1) * part.keys.shape[1]
            ids = sparse.csr_matrix((ones.astype(float), places, starts), (len(part), len(known)))
            return sparse.hstack((ids, part.numbers), "csr")

        (x, y), *held_out = ((design(part), part.labels) for part in parts)
        found = []
        for label in range(len(LABELS)):
            model, scores = LogisticRegression(solver="newton-cg", tol=1e-5, warm_start=True), []
            for strength in (0.1, 0.3, 0.6, 1, 2, 4):
                model.set_params(C=strength).fit(x, y[:, label])
                scores.append([auc(b[:, label], model.decision_function(a)) for a, b in held_out])
            found.append(max(scores)[1])
        return found


def quality(data: KuaiRand) -> None:
    def figures(labels: list[str], recipe: str, model: str, key: str = "auc") -> np.ndarray:
        for seed in SEEDS:
            if (*labels, recipe, seed) not in reports:
                run = data.train(labels, recipe, seed=seed, refit=False)
                reports[(*labels, recipe, seed)] = rankline.evaluate(run)["labels"]
        own = (reports[(*labels, recipe, seed)] for seed in SEEDS)
        return np.array([[each[n]["metrics"][model][key] for n in labels] for each in own])

    def show(name: str, scores: np.ndarray) -> None:
        cells = (f"{each.mean():.4f} ± {each.std():.4f}" for each in np.atleast_2d(scores).T)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    reports: dict[Any, Any] = {}
    show("dlrm", figures(LABELS, "dlrm", "dlrm"))
    show("dlrm, one for each", np.hstack([figures([name], "dlrm", "dlrm") for name in LABELS]))
    show("mmoe", figures(LABELS, "mmoe", "mmoe"))
    show("dlrm-dynamic", figures(LABELS, "dlrm-dynamic", "dlrm"))
    show("The run's logistic regression", figures(LABELS, "dlrm", "logistic-regression"))
    show("scikit-learn's", np.array(data.scikit_learn()))
    for key in ("gauc", "calibration"):
        show(f"dlrm's {key}", figures(LABELS, "dlrm", "dlrm", key))


def serving(data: KuaiRand) -> None:
    """The offline predictions are the click model's own release's, for whole rows of the log."""
    clicks = data.log.filter(pl.col("is_click") == 1).select("user_id", "video_id", "time_ms")
    quick = {"retrieval.epochs": 2, "ranker.epochs": 2, "refit": False}
    first = rankline.train(
        clicks, data.scratch / "first", items=data.videos, settings=quick, quiet=True
    )
    ranker, context = data.train(LABELS), {"tab": 1, "hourmin": 2000}
    rankline.export(ranker, data.scratch / "clicks", quiet=True)
    offline, users = rankline.load(data.scratch / "clicks"), data.log["user_id"].unique()[::125]
    objectives = [{label: 1} for label in LABELS] + [{"is_click": 1, "is_like": -20}]
    for model_format in ("onnx", "torchscript"):
        rankline.export(
            first, data.scratch / model_format, ranker=ranker, format=model_format, quiet=True
        )
        with (
            rankline_server(data.scratch / model_format, "triton") as server,
            rankline.Client(server.url, api_key=WRITE_KEY) as client,
        ):
            for objective in objectives:
                lists = [client.recommend(u, context=context, objective=objective) for u in users]
                served = [
                    (u, item) for u, own in zip(users, lists, strict=True) for item in own.items
                ]
                rows = [{"user_id": user, "video_id": item.id} for user, item in served]
                chances = offline.score(rows, context=context).labels
                expected = sum(weight * np.array(chances[n]) for n, weight in objective.items())
                gap = np.abs(expected - [item.score for _, item in served]).max()
                means = " | ".join(f"{np.mean(chances[label]):.3f}" for label in LABELS)
                print(f"| {model_format} | {objective} | {means} | {gap:.1e} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("what", choices=["quality", "serving"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        {"quality": quality, "serving": serving}[options.what](
            KuaiRand(options.folder, Path(scratch))
        )


if __name__ == "__main__":
    main()
