import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rankline_training.fit.distributed.samplers import Consecutive, balanced_share
from rankline_training.recommender.config import Retrieval
from rankline_training.recommender.data.dataset import build_dataset
from rankline_training.recommender.tasks.batches import WindowBatcher

QUICK = settings(derandomize=True, deadline=None, max_examples=80)


@QUICK
@given(st.lists(st.integers(1, 200), max_size=40), st.integers(1, 6))
def test_shares_cover_a_batch_once_and_differ_by_less_than_one_entry(costs, ranks):
    costs = np.array(costs, np.int64)
    shares = [balanced_share(costs, rank, ranks) for rank in range(ranks)]
    assert sorted(np.concatenate(shares)) == list(range(len(costs)))
    loads = [costs[share].sum() for share in shares]
    assert max(loads) - min(loads) <= costs.max(initial=0)


@QUICK
@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 7))
def test_consecutive_batches_are_equally_many_and_in_order(rows, size, ranks):
    plans = [list(Consecutive(rows, size, rank, ranks)) for rank in range(ranks)]
    assert len(set(map(len, plans))) == 1
    batches = [batch for plan in plans for batch in plan]
    assert [row for start, stop, real in batches if real for row in range(start, stop)] == list(
        range(rows)
    )
    assert all(0 <= start < stop <= min(rows, start + size) for start, stop, _ in batches)


def test_ranks_split_the_same_batches_and_a_resume_skips_nothing(ring_log):
    config = Retrieval(max_length=10, batch_events=40)
    batcher = WindowBatcher(build_dataset(ring_log()), config, True, True, torch.device("cpu"))
    epoch, other = (batcher.epoch(np.random.default_rng(seed)) for seed in (0, 1))
    wholes = list(epoch)
    for number, whole in enumerate(wholes):
        parts = [epoch.batch(number, rank, 5) for rank in range(5)]
        targets = torch.cat([part.targets for part in parts if part.weight])
        assert sorted(targets.tolist()) == sorted(whole.targets.tolist())
        assert abs(sum(part.weight for part in parts) - 1) < 1e-9
        assert all(torch.equal(part.all_targets, whole.targets) for part in parts)

    def listed(batches):
        return [batch.targets.tolist() for batch in batches]

    assert listed(epoch.starting_at(7)) == listed(wholes[7:]) and listed(other) != listed(wholes)
