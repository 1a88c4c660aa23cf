"""A recommender's report."""

from __future__ import annotations

from typing import Any

from rankline_contract.base.tensor_calls import RANK
from rankline_training.fit.schedule import NDCG
from rankline_training.runs import html
from rankline_training.runs.conclusion import UNCLEAR, Comparison, convergence
from rankline_training.runs.curves import learning_curves
from rankline_training.runs.html import heading, paragraph, table
from rankline_training.runs.record import RunRecord, served_row

from .lists import RANKER, RETRIEVAL

# A tree is built again for its second round.
_FITS = {RETRIEVAL: "Retrieval", "second-round": "Retrieval's second round", RANKER: "The ranker"}
_MODELS = {RANKER: "retrieval with the ranker", RETRIEVAL: "retrieval"}
# Validation has a few thousand requests at most, so a smaller rise is within its noise.
_GAIN = 0.02
_SPLITS = {
    "last-basket": "The test holds out each user's last basket.",
    "last-item": "The test holds out each user's last item.",
    "time": "The test holds out the newest events.",
}


def render_report(record: RunRecord, name: str) -> str:
    data, evaluation, curves = record.data, record.evaluation, record.training.curves
    if evaluation["users"]:
        verdicts, tests = _verdicts(evaluation), _tests(evaluation)
    else:
        untested = "This run was not tested.", "Its log had no events to hold out for a test."
        verdicts, tests = [html.verdict(UNCLEAR, *untested)], []
    fits = {title: curves[fit] for fit, title in _FITS.items() if curves.get(fit)}
    return html.page(
        name,
        record,
        f"{data.events:,} events of {data.users:,} users and {data.items:,} items",
        [*verdicts, *map(paragraph, _convergence(record))],
        [*tests, *learning_curves(fits, NDCG)],
    )


def _verdicts(evaluation: dict[str, Any]) -> list[str]:
    served = served_row(evaluation)
    scores = {name: row[NDCG] for name, row in evaluation["metrics"].items()}
    baselines = [name for name in scores if name not in _MODELS and name != served]
    rival = max(baselines, key=scores.__getitem__)

    def against(other: str, ours: str, theirs: str) -> str:
        error = _difference_error(evaluation, other)
        found = Comparison(NDCG.upper(), scores[served], scores[other], error, evaluation["users"])
        evidence = found.evidence()
        if error is not None and "difference_errors" not in evaluation:
            evidence += " This run recorded no paired standard error, so this is a cautious one."
        return html.verdict(found.outcome, found.verdict(ours, theirs), evidence)

    if served in _MODELS:
        ours = f"The model that will be served ({_MODELS[served]})"
        return [against(rival, ours, f"the best baseline, {rival}")]
    ours = f"The baseline {served} will be served, and no trained model. It"
    return [
        against(rival, ours, f"the best other baseline, {rival}"),
        *(
            against(model, f"The baseline {served}", f"the trained model ({_MODELS[model]})")
            for model in [name for name in _MODELS if name in scores][:1]
        ),
    ]


def _difference_error(evaluation: dict[str, Any], other: str) -> float | None:
    """For an older run, as if the two scores were independent and equally uncertain."""
    if "difference_errors" in evaluation:
        return float(evaluation["difference_errors"][other])
    return evaluation["standard_error"] * 2**0.5 if "standard_error" in evaluation else None


def _convergence(record: RunRecord) -> list[str]:
    curves = record.training.curves
    validated = any(NDCG in each for curve in curves.values() for each in curve)
    if record.data.warm_start and curves and not validated:
        return [
            "This run is a warm start. It continued the earlier run's models without validation "
            "and kept the last epoch, so it does not show whether they have converged."
        ]
    last_retrieval = "second-round" if "second-round" in curves else RETRIEVAL
    settings = {last_retrieval: "retrieval.epochs"}
    settings |= {RANKER: "ranker.epochs"} if RANK in record.models else {}
    found = [
        convergence(_FITS[fit], curves[fit], NDCG, setting, _GAIN)
        for fit, setting in settings.items()
        if curves.get(fit)
    ]
    if again := curves.get("ranker-with-validation"):
        found[-1] += (
            " For serving, it was then trained again with the validation users included, "
            f"up to epoch {again[-1]['epoch']}."
        )
    return found


def _tests(evaluation: dict[str, Any]) -> list[str]:
    served, metrics = served_row(evaluation), evaluation["metrics"]
    marks = {
        name: [html.SERVED] * (name == served) + [html.BASELINE] * (name not in _MODELS)
        for name in metrics
    }
    parts = [
        heading(f"Test results on {evaluation['users']:,} requests"),
        _main_table(evaluation, marks),
        paragraph(
            f"{_SPLITS.get(evaluation['split'], '')} HR@10 is the share of requests with a right "
            "item in the top ten, and NDCG@10 also rewards putting it near the top. The difference "
            "is in NDCG@10, from the served row on the same requests, with one standard error. "
            "Coverage is the share of the catalogue that is in some top ten."
        ),
    ]
    for key, title in (
        ("first_time", "First-time visitors"),
        ("new_items", "Only items that are new to the user"),
    ):
        if part := evaluation.get(key):
            parts += [heading(f"{title}, on {part['users']:,} requests")]
            parts += [_scores("Model", part["metrics"], marks)]
    if times := evaluation.get("request_times"):
        parts += [heading("What is served, when times are missing or the history is old")]
        parts += [_scores("The request", times, {})]
    for key, title, column in (
        ("by_history_length", "length of history", "Events in the history"),
        ("by_item_popularity", "popularity of the held-out items", "Events of the median item"),
    ):
        if groups := evaluation.get(key):
            parts += [heading(f"NDCG@10 by {title}"), _groups(column, groups, marks)]
    return parts


def _main_table(evaluation: dict[str, Any], marks: dict[str, list[str]]) -> str:
    served, metrics = served_row(evaluation), evaluation["metrics"]
    coverage, rows = evaluation.get("coverage", {}), []
    for name, own in metrics.items():
        if name == served:
            score, difference = (
                _with_error(f"{own[NDCG]:.4f}", evaluation.get("standard_error")),
                "",
            )
        else:
            gap, error = own[NDCG] - metrics[served][NDCG], _difference_error(evaluation, name)
            score, difference = f"{own[NDCG]:.4f}", _with_error(f"{gap:+.4f}", error)
        covered = f"{coverage[name]:.1%}" if name in coverage else ""
        rows.append([name, f"{own['hr@10']:.4f}", score, difference, covered])
    return table(["Model", "HR@10", "NDCG@10", "Difference", "Coverage"], rows, marks)


def _with_error(figure: str, error: float | None) -> str:
    return figure if error is None else f"{figure} ± {error:.4f}"


def _scores(title: str, metrics: dict[str, Any], marks: dict[str, list[str]]) -> str:
    rows = ([name, f"{own['hr@10']:.4f}", f"{own[NDCG]:.4f}"] for name, own in metrics.items())
    return table([title, "HR@10", "NDCG@10"], rows, marks)


def _groups(title: str, groups: list[dict[str, Any]], marks: dict[str, list[str]]) -> str:
    rows = [["Requests", *(f"{group['users']:,}" for group in groups)]]
    rows += [
        [name, *(f"{group['metrics'][name][NDCG]:.4f}" for group in groups)]
        for name in groups[0]["metrics"]
    ]
    return table([title, *(f"{g['from']:,} to {g['to']:,}" for g in groups)], rows, marks)
