"""The whole default path on the bundled purchases, held to stored figures."""

import pytest

from rankline.api import functions

# NDCG@10 on each customer's last basket, and how far another CPU or seed may move it.
STORED = {"ranker": (0.310, 0.008), "retrieval": (0.211, 0.008), "buy-again": (0.284, 0.001)}


def test_the_demo_keeps_its_quality_and_beats_buy_again(command, monkeypatch):
    evaluate, results = functions.evaluate, []

    def recorded(run):
        results.append(evaluate(run))
        return results[-1]

    monkeypatch.setattr(functions, "evaluate", recorded)
    ended = command("demo", "--engine", "local")
    assert ended.returncode == 0, ended.stderr
    ndcg = {name: metrics["ndcg@10"] for name, metrics in results[0]["metrics"].items()}
    for name, (stored, tolerance) in STORED.items():
        assert ndcg[name] == pytest.approx(stored, abs=tolerance), name
    assert ndcg["ranker"] > 1.06 * ndcg["buy-again"]
