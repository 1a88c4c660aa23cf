"""Stopping early, and the budget of a whole run. The clock is the test's own."""

from itertools import count
from types import SimpleNamespace

import pytest
import torch

import rankline
from rankline_training.config.base import Optimisation
from rankline_training.fit import budget, trainer
from rankline_training.fit.budget import Budget
from rankline_training.fit.progress import Progress
from rankline_training.recommender import defaults
from rankline_training.runs.record import read_record


class Steps:
    """Each step takes a second, and moves one weight by the learning rate."""

    def __init__(self):
        self.model, self.now, self.weights = torch.nn.Linear(1, 1, bias=False), 0, []
        torch.nn.init.zeros_(self.model.weight)

    def batches(self, random):
        return range(10)

    def loss(self, batch):
        self.now += 1
        self.weights.append(self.model.weight.item())
        return -self.model.weight.sum()

    def last_rate(self):
        return self.model.weight.item() - self.weights[-1]


@pytest.fixture
def fit(tmp_path, monkeypatch):
    def run(task, validate=None, seconds=float("inf"), folder=tmp_path, **options):
        clock = SimpleNamespace(monotonic=lambda: task.now, perf_counter=lambda: task.now)
        for module in (trainer, budget):
            monkeypatch.setattr(module, "time", clock)
        parts = 0, torch.device("cpu"), "fp32", Progress(), Budget(seconds, reserve=0)
        config = Optimisation(epochs=20, learning_rate=1)
        return trainer.Trainer(folder, folder, *parts).fit(
            "steps", task, config, validate, **options
        )

    return run


@pytest.mark.parametrize(
    ("best", "rival", "epochs", "reason"),
    [
        (99, 0, 20, None),
        (99, 4.4, 20, None),
        (6, None, 20, None),
        (6, 0, 11, "validation has levelled off"),
        (99, 4.5, 6, "the item-to-item counts are well ahead"),
    ],
)
def test_a_fit_that_gains_too_little_cools_down_and_ends(fit, best, rival, epochs, reason):
    task = Steps()
    records = fit(task, lambda: min(task.now / 10, best), rival=rival)
    assert len(records) == epochs and task.last_rate() == pytest.approx(0.01, rel=0.01)
    assert [r["stopping"] for r in records if "stopping" in r] == [reason] * bool(reason)


def test_a_fit_that_is_stopped_while_it_cools_resumes_to_the_same_weights(fit, tmp_path):
    whole, resumed, calls = Steps(), Steps(), count()
    fit(whole, lambda: 1, folder=tmp_path / "whole", rival=0)
    with pytest.raises(ZeroDivisionError):
        fit(Steps(), lambda: 1 if next(calls) < 5 else 1 / 0, rival=0)
    fit(resumed, lambda: 1, rival=0)
    assert (whole.now, resumed.now) == (60, 10)
    assert resumed.model.weight.item() == whole.model.weight.item()


def test_a_fit_keeps_to_its_share_of_the_budget_with_validation_and_ends_cooled(fit):
    task = Steps()

    def validate():
        task.now += 5
        return task.now

    fit(task, validate, seconds=100, share=0.5)
    assert task.now == 50 + 1 + 5 and task.last_rate() == pytest.approx(0.01, rel=0.01)


def test_progress_tells_the_time_left_of_the_whole_run(fit, capsys):
    fit(Steps(), afterwards=lambda seconds: seconds / 4)
    lines = capsys.readouterr().err.splitlines()
    assert lines[0].endswith("10 s, about 4 min left") and lines[-1].endswith("about 50 s left")


@pytest.mark.parametrize("kind", ["events", "clicks"])
def test_with_no_time_at_all_a_run_is_still_whole(kind, ring_log, click_log, tmp_path, command):
    (ring_log(400) if kind == "events" else click_log(2000)).write_csv(log := tmp_path / "log.csv")
    ended = command("train", log, "--out", run := tmp_path / "run", "--minutes", "0.00001")
    assert ended.returncode == 0 and "more than --minutes allows" in ended.stdout + ended.stderr
    assert {curve[-1]["steps"] for curve in read_record(run).training.curves.values()} == {1}
    assert rankline.evaluate(run).get("users", 200) == 200
    assert rankline.export(run, tmp_path / "repository", quiet=True) == 1


@pytest.mark.parametrize("minutes", ["0", "-1", "nan"])
def test_minutes_must_be_above_zero(minutes, tmp_path, command):
    ended = command("train", "log.csv", "--out", tmp_path / "run", "--minutes", minutes)
    assert ended.returncode and "minutes must be above 0" in ended.stderr


@pytest.mark.parametrize(
    ("has_it", "recipe", "chosen"),
    [(True, "hstu", "bf16"), (False, "hstu", "fp32"), (True, "two-tower", "fp32")],
)
def test_bfloat16_is_chosen_anew_on_each_machine(
    has_it, recipe, chosen, ring_log, tmp_path, monkeypatch
):
    monkeypatch.setattr(defaults, "_COSTLY_EVENTS", 1)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_it})
    given = {"retrieval.max_steps": 1, "device": "cpu"}
    run = rankline.train(ring_log(40), tmp_path / "run", recipe=recipe, settings=given, quiet=True)
    record = read_record(run)
    assert (record.recipe["precision"], record.training.precision) == ("auto", chosen)
