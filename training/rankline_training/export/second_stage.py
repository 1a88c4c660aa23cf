"""Adds a click model to a recommender's release, to order its candidates."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rankline_contract.base.cells import as_text, category
from rankline_contract.base.tensor_calls import SCORE
from rankline_contract.catalogue.items import Catalogue
from rankline_contract.clicks.items import ItemTable, attribute_of
from rankline_contract.clicks.objective import parse_objective
from rankline_contract.clicks.second_stage import HISTORY_FEATURES, PLACEMENT
from rankline_contract.errors import ConfigError, RequestError
from rankline_contract.manifest.release import CLICK
from rankline_releases.copies.survey import RANKER_PROVENANCE_FILE
from rankline_releases.repository import Repository

from ..clicks.data.side_files import SideSources
from ..clicks.run import ClickRun
from ..config.registry import is_own
from ..reading import Source
from ..reading.report import listed
from ..recommender.run import Run
from ..runs.provenance import Provenance
from ..runs.record import read_record
from .click import stage_scorer
from .staging import Staged


class SecondStage:
    def __init__(
        self,
        folder: Path,
        objective: Mapping[str, Any] | None,
        users: Source | None,
        models: Collection[str],
    ) -> None:
        if (record := read_record(folder)).kind != CLICK:
            raise ConfigError(
                f"--ranker takes a click model's run, and {folder} is a {record.kind}."
            )
        self.run = ClickRun.open(folder, {record.model_of(SCORE)[0]} & {*filter(is_own, models)})
        labels, self._users = self.run.schema.label_names, users
        if self.run.schema.item is None:
            raise ConfigError(
                f"The click model in {folder} has no item column, so it cannot tell candidates "
                "apart. Train it with --item-column."
            )
        self._objective = {labels[0]: 1} if objective is None else dict(objective)
        try:
            self._terms = parse_objective(self._objective, labels)
        except RequestError as error:
            raise ConfigError(str(error)) from None

    def stage(self, first: Run, staged: Staged, repository: Repository) -> dict[str, Any]:
        """Returns what the release's seal needs of it."""
        run, catalogue = self.run, Catalogue.open(first.folder)
        if staged.options.model_format != "onnx":
            run.require_classes(f"--format {staged.options.model_format}")
        of_items = {*catalogue.attributes.names, *ItemTable.open(run.folder, None).attributes.names}
        for term in self._terms:
            if term.times and term.times not in of_items:
                raise ConfigError(
                    f"--objective multiplies by {term.times!r}, and the items have "
                    f"{listed(sorted(of_items)) or 'no attributes'}."
                )
        scorer = stage_scorer(run, SideSources(self._users), staged, repository)
        self._require_shared_items(scorer.sample, catalogue)
        Provenance.of(run.folder, run.record, repository.root).write_to(
            staged.entry, RANKER_PROVENANCE_FILE
        )
        schema = run.schema
        given = {schema.user, schema.item, schema.position, PLACEMENT, *HISTORY_FEATURES}
        asked = [n for n in schema.columns if n not in {*given, *schema.user_columns}]
        if asked := [name for name in asked if attribute_of(name) not in of_items]:
            staged.say(f"The ranker reads {listed(asked)} from each request's context.")
        settings = replace(scorer.settings, objective=self._objective)
        return {"ranker": settings, "users": scorer.users, "borrowed": scorer.borrowed}

    def _require_shared_items(self, sample: list[dict[str, Any]], catalogue: Catalogue) -> None:
        ids = [as_text(row.get(self.run.schema.item or "")) for row in sample]
        if ids and not any(i in catalogue.index or category(i) in catalogue.index for i in ids):
            raise ConfigError(
                f"The ranker learned items such as {listed(ids[:3])}, and the recommender has "
                f"{listed(catalogue.ids[:3])}. Train both on the same ids."
            )
