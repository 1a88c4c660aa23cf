"""A title run's report."""

from __future__ import annotations

from ..runs import html
from ..runs.conclusion import Comparison, convergence
from ..runs.curves import learning_curves
from ..runs.html import heading, paragraph, table
from ..runs.record import RunRecord
from .evaluation import LIKELIHOOD

_GAIN = 0.02
_MARKS = {"cluster": [html.SERVED], "shuffled": [html.BASELINE], "zero": [html.BASELINE]}


def render_title_report(record: RunRecord, name: str) -> str:
    test, curves = record.evaluation, record.training.curves
    own, strangers = test["losses"]["user"], test["losses"]["shuffled"]
    found = Comparison(
        "loss", own["loss"], strangers["loss"], strangers["error"], test["rows"], False
    )
    headline = found.verdict(
        "Given the user's own embedding, the title model", "the same model given a stranger's"
    )
    served = (
        "A release writes its titles for clusters of users, and with a cluster's embedding the "
        f"loss is {test['losses']['cluster']['loss']:.4f}."
    )
    conclusion = [html.verdict(found.outcome, headline, found.evidence()), paragraph(served)]
    conclusion += [
        paragraph(convergence("The model", curve, LIKELIHOOD, "epochs", _GAIN))
        for curve in curves.values()
    ]
    losses = (
        [given, f"{row['loss']:.3f}", "" if row is own else f"{row['error']:.3f}"]
        for given, row in test["losses"].items()
    )
    rejected = [[why, f"{count:,}"] for why, count in test["rejected"].items()]
    parts = [
        heading(f"Test results on {test['rows']:,} rows of users that training never saw"),
        table(["Embedding", "Loss of a title", "Standard error of the difference"], losses, _MARKS),
        paragraph(
            "A lower loss is better, and each difference is from the first row. The model is given "
            "the user's own embedding, that of the user's cluster, a stranger's (shuffled) or "
            "zeros. The head that tells whether an item suits a user "
            f"has an AUC of {test['match_auc']:.3f}."
        ),
        heading("Generated titles"),
        paragraph(f"Of {test['written']:,}, {sum(test['rejected'].values()):,} were rejected."),
        *([table(["Reason", "Titles"], rejected)] if rejected else []),
        *([table(["Original", "Generated"], test["examples"])] if test["examples"] else []),
        *learning_curves(curves, LIKELIHOOD),
    ]
    return html.page(
        name, record, f"{record.data.rows['train']:,} training rows", conclusion, parts
    )
