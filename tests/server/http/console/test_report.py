"""The training report: what it concludes, and how it reads in headless Chromium."""

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import rankline
from rankline_training.clicks.evaluation.report import render_click_report
from rankline_training.clicks.metrics import auc, auc_difference_error
from rankline_training.recommender.evaluation.report import render_report
from rankline_training.recommender.run import Run
from rankline_training.runs.conclusion import Comparison, convergence
from rankline_training.runs.curves import draw
from rankline_training.runs.record import WarmStart, read_record

NDCG = "ndcg@10"
HOSTILE = '<img src=x onerror="document.title=1">&amp;'


@pytest.fixture(scope="module")
def show(program):
    """Opens a report, which must need nothing from the network and fit a tablet."""
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=flags)
        page, asked = browser.new_page(viewport={"width": 834, "height": 900}, offline=True), []
        page.on("request", lambda request: asked.append(request.url))

        def opened(html):
            page.set_content(html)
            assert [url for url in asked if not url.startswith("data:")] == []
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert page.evaluate("document.documentElement.scrollWidth") <= 834
            return page

        yield opened


def curve(*scores):
    return [
        {
            "epoch": epoch,
            "steps": 100 * epoch - (epoch == 4),
            "loss": 4.8 - epoch / 100,
            NDCG: score,
        }
        for epoch, score in enumerate(scores, 1)
    ]


def conclusion(page):
    return page.inner_text("#conclusion")


def marked(page, mark):
    rows = page.locator("table").first.locator(f"td:has(.mark:text-is('{mark}'))")
    return [text.split()[0] for text in rows.all_inner_texts()]


def test_a_recommenders_report_opens_with_its_conclusion(show, retail_run):
    record, page = read_record(retail_run), show((retail_run / "report.html").read_text())
    test = record.evaluation
    scores = {name: row[NDCG] for name, row in test["metrics"].items()}
    baselines = [name for name in scores if name not in ("ranker", "retrieval")]
    best = max(baselines, key=scores.get)
    lead, error = scores["ranker"] - scores[best], test["difference_errors"][best]
    # The two lists share much, which is what pairing gains.
    assert 0 < error < test["standard_error"]
    assert page.inner_text("h1") == f"Training report: {retail_run.name}"
    assert str(np.datetime64(int(record.training.began), "s"))[:10] in page.inner_text("h1 + p")
    assert page.locator("h2").first.inner_text() == "Conclusion"
    said = conclusion(page)
    assert f"the best baseline, {best}" in said and f"{lead:+.4f}" in said
    assert f"{abs(lead) / error:.1f} standard errors" in said
    kept = max(reversed(record.training.curves["ranker"]), key=lambda each: each[NDCG])["epoch"]
    assert f"epoch {kept} of 3, was kept" in said
    assert (marked(page, "served"), marked(page, "baseline")) == (["ranker"], baselines)
    assert f"± {test['standard_error']:.4f}" in page.locator("tr.served").first.inner_text()


def test_a_served_baseline_is_not_called_a_model(show, retail_run):
    record = read_record(retail_run)
    test = record.evaluation
    test["served"], test["metrics"]["buy-again"][NDCG] = "buy-again", 0.9
    test["difference_errors"]["ranker"] = 0.01
    page = show(render_report(record, "run"))
    assert "The baseline buy-again will be served" in conclusion(page)
    assert "beats the trained model" in conclusion(page)
    assert marked(page, "served") == ["buy-again"]


def test_older_untested_and_warm_runs_say_what_they_lack(show, retail_run):
    record = Run.open(retail_run).record
    del record.evaluation["difference_errors"]
    assert "no paired standard error" in conclusion(show(render_report(record, "run")))
    for key in ("standard_error", "served", "coverage"):
        del record.evaluation[key]
    record.training.began = None
    assert "recorded no standard error" in conclusion(show(render_report(record, "run")))
    record.evaluation = {"users": 0, "metrics": {}, "notes": []}
    record.data.warm_start = WarmStart(run="earlier", events=2, new=2)
    record.training.curves = {"retrieval": [{"epoch": 1, "steps": 1, "loss": 5.0}]}
    said = conclusion(show(render_report(record, "run")))
    assert "was not tested" in said and "is a warm start" in said


def test_users_text_stays_text(show, retail_run):
    record = read_record(retail_run)
    record.data.notes, record.recipe["device"] = [HOSTILE, "W" * 300], HOSTILE
    page = show(render_report(record, HOSTILE))
    assert page.title() == f"Training report: {HOSTILE}"
    assert page.inner_text("body").count(HOSTILE) == 3


def test_a_click_run_is_held_against_logistic_regression(show, click_log, tmp_path):
    run = rankline.train(click_log(), tmp_path / "clicks", recipe="dlrm", quiet=True)
    page, record = show((run / "report.html").read_text()), read_record(run)
    assert "(dlrm) beats the baseline, a logistic regression" in conclusion(page)
    assert "standard errors" in conclusion(page) and "was kept" in conclusion(page)
    assert (marked(page, "served"), marked(page, "baseline")) == (["dlrm"], ["logistic-regression"])
    labels = record.evaluation["labels"]
    labels[HOSTILE] = labels.pop("click")
    assert show(render_click_report(record, "run")).inner_text("body").count(HOSTILE) == 2
    del record.evaluation["labels"]
    assert "recorded no standard error" in conclusion(show(render_click_report(record, "run")))


@pytest.mark.parametrize(
    ("found", "verdict", "evidence"),
    [
        (Comparison("AUC", 0.33, 0.30, 0.01, 500), "beats", "+0.0300 (+10.0%). That is 3.0 stan"),
        (Comparison("AUC", 0.27, 0.30, 0.01, 500), "loses to", "-0.0300 (-10.0%). That is 3.0"),
        (Comparison("loss", 0.27, 0.30, 0.01, 500, False), "beats", "3.0 standard errors"),
        (Comparison("AUC", 0.31, 0.30, 0.01, 500), "no clear difference", "may be chance"),
        (Comparison("AUC", 0.29, 0.30, 0.01, 500), "no clear difference", "may be chance"),
        (Comparison("AUC", 1.0, 0.0, 0.0, 2), "no clear difference", "too small"),
        (Comparison("AUC", 0.0, 0.0, 0.0, 500), "no clear difference", "+0.0000."),
    ],
)
def test_the_verdict(found, verdict, evidence):
    assert verdict in found.verdict("Ours", "theirs") and evidence in found.evidence()


@pytest.mark.parametrize(
    ("records", "state", "kept"),
    [
        (curve(0.18, 0.20, 0.21, 0.22), "still improving", "epoch 4 of 4"),
        (curve(0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.701), "still improving", "epoch 8 of 8"),
        (curve(0.2, 0.25, 0.313, 0.314), "had converged:", "epoch 4 of 4"),
        (curve(0.313, 0.317, 0.315, 0.314), "had converged:", "epoch 2 of 4"),
        ([r | {"epoch": 1, "paused_at": 1} for r in curve(0.3, 0.2)], "converged:", "step 100 of"),
        (curve(0.3), "too few times", "epoch 1"),
        ([{"epoch": 2, "steps": 9, "loss": 1.0}], "not validated", "epoch 2"),
    ],
)
def test_convergence(records, state, kept):
    said = convergence("It", records, NDCG, "epochs", 0.02)
    assert state in said and kept in said


def test_noise_takes_little_of_an_axis():
    for axes in draw({"ranker": curve(0.313, 0.317, 0.315, 0.314)}, NDCG).axes:
        assert np.ptp(axes.lines[0].get_ydata()) < 0.05 * np.ptp(axes.get_ylim())


def test_the_error_of_an_auc_difference_is_its_spread_over_samples():
    random, gaps, errors = np.random.default_rng(0), [], []
    for _ in range(400):
        labels = (random.random(600) < 0.2).astype(float)
        ours = labels + random.normal(size=600)
        theirs = (ours + random.normal(0, 0.5, 600)).round()
        gaps.append(auc(labels, ours) - auc(labels, theirs))
        errors.append(auc_difference_error(labels, ours, theirs))
    assert np.mean(errors) == pytest.approx(np.std(gaps), rel=0.1)
    assert auc_difference_error(np.zeros(600), ours, theirs) is None
