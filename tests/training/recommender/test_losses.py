import numpy as np
import polars as pl
import pytest
import torch

from rankline_training.recommender.config import Loss
from rankline_training.recommender.data.dataset import build_dataset
from rankline_training.recommender.models.hstu import Hstu
from rankline_training.recommender.tasks.losses import RetrievalLoss
from rankline_training.recommender.tasks.negatives import NO_ITEM, HardNegatives, Sampler

# The chi-squared statistic with five degrees of freedom exceeds this once in a thousand.
CHI_SQUARED_LIMIT = 20.5


def chi_squared(draws, shares):
    expected = shares / shares.sum() * draws.numel()
    return ((torch.bincount(draws.flatten(), minlength=6) - expected) ** 2 / expected).sum()


@pytest.mark.parametrize("power", [0, 0.75, 1])
def test_the_sampler_draws_in_proportion(power):
    torch.manual_seed(0)
    counts = torch.tensor([0, 1, 5, 20, 100, 400])
    sampler = Sampler(counts, power)
    draws = sampler.draw(500, 100)
    assert chi_squared(draws, (counts + 1.0) ** power) < CHI_SQUARED_LIMIT
    assert chi_squared(draws, (counts + 1.0) ** (power + 0.1)) > CHI_SQUARED_LIMIT
    assert chi_squared(draws, sampler.log_q.exp()) < CHI_SQUARED_LIMIT


def test_hard_negatives_come_evenly_from_each_users_own_pool(tmp_path):
    torch.manual_seed(0)
    data = build_dataset(pl.DataFrame({"user": list("aabbccc"), "item": list("0123456")}))
    (tmp_path / "skipped.csv").write_text(
        "user,item\nc,6\n" + "".join(f"a,{item}\n" for item in "012345") + "a,gone\nz,1\n"
    )
    hard = HardNegatives.from_file(str(tmp_path / "skipped.csv"), data, torch.device("cpu"))
    of_a, of_b, of_c = hard.draw(torch.arange(3), 6000)
    assert chi_squared(of_a, torch.ones(6)) < CHI_SQUARED_LIMIT
    assert (of_b == NO_ITEM).all() and (of_c == 6).all()


def test_mining_takes_the_best_items_that_a_user_never_chose():
    ids = [str(item) for item in range(200)]
    data = build_dataset(
        pl.DataFrame({"user": ["all"] * 200 + ["few"] * 2, "item": [*ids, "199", "0"]})
    )
    hard = HardNegatives.mine(torch.ones(2, 1), torch.arange(200.0)[:, None], data)
    of_all, of_few = hard.draw(torch.arange(2), 3000)
    assert (of_all == NO_ITEM).all() and set(of_few.tolist()) == set(range(149, 199))


@pytest.mark.parametrize("items", [7, 900])
@pytest.mark.parametrize("with_hard", [False, True])
@pytest.mark.parametrize("kind", ["softmax", "hinge"])
@pytest.mark.parametrize(
    ("negatives", "power"), [("shared", 0), ("shared", 1), ("per-position", 0.5), ("in-batch", 0)]
)
def test_each_loss_equals_its_definition(items, with_hard, kind, negatives, power):
    torch.manual_seed(1)
    config = Loss(kind=kind, negatives=negatives, count=4, popularity_power=power, temperature=0.2)
    model, objective = Hstu(items, 8), RetrievalLoss(config, torch.randint(50, (items,)))
    queries, targets = torch.randn(60, 8) / 3, torch.randint(items, (60,))
    hard = torch.randint(-1, 7, (60, 2)) if with_hard else None
    torch.manual_seed(2)
    drawn = objective._draw(targets).expand(60, 4)
    torch.manual_seed(2)
    found = objective(model, queries, targets, hard).item()

    scores = (queries @ model.item_vectors().T).detach().numpy()
    log_q = np.zeros(items) if objective.log_q is None else objective.log_q.numpy()
    terms = []
    for row, target in enumerate(targets.tolist()):
        sampled = [item for item in drawn[row].tolist() if item != target]
        own = (
            [item for item in hard[row].tolist() if item not in (target, NO_ITEM)]
            if with_hard
            else []
        )
        leads = scores[row, sampled + own] - scores[row, target]
        corrections = np.append(log_q[sampled] - log_q[target], np.zeros(len(own)))
        if kind == "hinge":
            terms.append(np.maximum(0.1 + leads, 0).sum() / max(len(leads), 1))
        else:
            terms.append(np.log1p(np.exp(leads / 0.2 - corrections).sum()))
    assert found == pytest.approx(np.mean(terms), rel=1e-4)
