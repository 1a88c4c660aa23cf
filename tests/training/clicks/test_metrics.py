import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from rankline_training.clicks import metrics


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 2**32 - 1), st.integers(2, 300), st.sampled_from([0.01, 1, 100]))
def test_auc_and_log_loss_equal_scikit_learns_with_ties(seed, rows, fineness):
    random = np.random.default_rng(seed)
    labels = np.append([0, 1], random.random(rows - 2) < 0.3).astype(np.float32)
    logits = (random.normal(labels, 2) * fineness).round() / fineness
    found = metrics.summary(labels, logits)
    assert found["auc"] == pytest.approx(roc_auc_score(labels, logits), abs=1e-12)
    assert found["logloss"] == pytest.approx(log_loss(labels, metrics.sigmoid(logits)), abs=1e-6)


def test_calibration_mends_overconfidence_and_leaves_honest_scores_alone():
    random = np.random.default_rng(0)
    true = random.normal(-1, 1, 20_000)
    labels = (random.random(len(true)) < metrics.sigmoid(true)).astype(np.float32)
    assert metrics.platt(labels, true) == (1, 0)
    assert metrics.platt(labels, true * 4 + 2) == pytest.approx((0.25, -0.5), abs=0.03)
    honest, high = metrics.summary(labels, true), metrics.summary(labels, true + 1)
    assert honest["calibration"] == pytest.approx(1, abs=0.03) and high["calibration"] > 1.5
    assert honest["calibration_error"] < 0.015 and high["calibration_error"] > 0.15


@pytest.mark.parametrize("logits", [[0, 0, 0, 0], [-30, -30, 30, 30], [5, 5, -5, -5]])
def test_calibration_never_turns_the_order_round(logits):
    labels, logits = np.repeat([0.0, 0, 1, 1], 50), np.repeat(np.array(logits, float), 50)
    scale, shift = metrics.platt(labels, logits)
    assert 0 < scale < np.inf and np.isfinite(shift)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 2**32 - 1), st.integers(0, 200))
def test_gauc_is_the_mean_over_the_users_who_have_both_labels(seed, rows):
    random = np.random.default_rng(seed)
    users, labels = random.integers(12, size=rows).astype(np.uint64), random.integers(2, size=rows)
    scores = random.normal(labels).round()
    own = [users == user for user in range(1, 12)]
    each = [roc_auc_score(labels[at], scores[at]) for at in own if len(set(labels[at])) == 2]
    score, counted = metrics.grouped_auc(labels, scores, users)
    assert counted == len(each) and score == pytest.approx(np.mean(each or 0.5))
