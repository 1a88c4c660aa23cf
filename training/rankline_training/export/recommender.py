"""Writes the files of a recommender's release."""

from __future__ import annotations

import shutil
from typing import Any

import numpy as np
from safetensors.numpy import save

from rankline_contract.base.files import write_json
from rankline_contract.base.strings import pack_strings
from rankline_contract.catalogue.attributes import ATTRIBUTES_FILE
from rankline_contract.catalogue.items import ARRAYS_FILE, IDS_FILE, LOOKUP_FILE, Catalogue
from rankline_contract.catalogue.terms import TERMS_FILE, pack_terms
from rankline_contract.errors import StorageError
from rankline_contract.manifest.release import Manifest, Release
from rankline_contract.recommender.history import Erased, History, Snapshot
from rankline_contract.recommender.pipeline import Pipeline

from ..recommender.run import Run
from ..recommender.samples import record_calls, sample_histories
from ..runs.artifacts import check_parity, write_artifact
from .configs import write_tensor_config
from .index import with_index
from .quantise import store_as_int8, with_int8
from .staging import Staged

MEASUREMENTS_FILE = "measurements.json"
MEASUREMENTS_VERSION = 1
# Below this, a dict of the ids is small and quick to build, and it is the quicker to read.
_MAPPED_IDS = 100_000
_LOAD_TEST_EVENTS = 1_000


def stage_recommender(
    run: Run, staged: Staged, erased: Erased | None = None, **second_stage: Any
) -> Manifest:
    """Users who were `erased` from the repository do not come back with the run's histories."""
    snapshot = run.snapshot().without(erased or {})
    eager, histories = run.eager(), sample_histories(snapshot)
    if not np.isfinite(eager.pipeline.catalogue.vectors).all():
        raise StorageError(
            f"Some item vectors of {run.folder} are not finite, so its training diverged. Nothing "
            "was published. Train again with a lower retrieval.learning_rate."
        )
    if warning := run.record.evaluation.get("warning"):
        staged.say(warning)
    elif baseline := run.settings.baseline:
        staged.say(f"The release serves the baseline {baseline}")
    measured: dict[str, Any] = {"format_version": MEASUREMENTS_VERSION, "int8": None}
    eager, measured["index"] = with_index(eager, histories, staged)
    if staged.options.int8:
        eager, measured["int8"] = with_int8(eager, histories, staged)
    write_json(staged.entry / MEASUREMENTS_FILE, measured)

    pipeline = eager.pipeline
    for stage, calls in record_calls(eager, histories).items():
        path = staged.model_file(stage)
        write_artifact(eager.graphs[stage], stage, calls[0], path)
        if staged.options.int8 and staged.options.model_format == "onnx":
            store_as_int8(path)
        check_parity(
            stage, path, calls, pipeline.catalogue.vectors if eager.scores_by_cosine else None
        )
        write_tensor_config(path.parent.parent, stage, calls[0], staged.options)
    _write_catalogue(pipeline.catalogue, run, staged)
    requests = _load_test_data(histories, pipeline)
    withdrawn = len(pipeline.catalogue) - pipeline.catalogue.offered
    facts: dict[str, Any] = {"withdrawn": withdrawn, "log_read": run.record.training.began}
    return staged.seal(pipeline.settings, requests, snapshot.arrays, **facts, **second_stage)


def leave_out(staged: Staged, manifest: Manifest, erased: Erased) -> None:
    """Take from a staged release the users who were erased while it was built."""
    if not Snapshot.open(staged.repository.root / manifest.history_file).to_erase(erased):
        return
    release = Release(staged.repository.root, manifest.entry_model, manifest.number, check=False)
    snapshot = release.open_snapshot().without(erased)
    requests = _load_test_data(sample_histories(snapshot), release.pipeline)
    staged.write_personal(manifest, requests, snapshot.arrays)


def _write_catalogue(catalogue: Catalogue, run: Run, staged: Staged) -> None:
    for file in {IDS_FILE, ATTRIBUTES_FILE} & run.record.checksums.keys():
        shutil.copyfile(run.folder / file, staged.entry / file)
    (staged.entry / ARRAYS_FILE).write_bytes(save(catalogue.arrays))
    if catalogue.attributes.names:
        terms = pack_terms(catalogue.attributes, catalogue.trends.top(len(catalogue)))
        (staged.entry / TERMS_FILE).write_bytes(save(terms))
    if len(catalogue) >= _MAPPED_IDS:
        (staged.entry / LOOKUP_FILE).write_bytes(save(pack_strings(catalogue.ids, "ids")))


def _load_test_data(histories: list[History], pipeline: Pipeline) -> dict[str, Any]:
    """Requests for `recommend` in the format of perf_analyzer's --input-data."""
    ids, event_types = pipeline.catalogue.ids, pipeline.settings.event_types
    samples = []
    for history in histories:
        latest = slice(-_LOAD_TEST_EVENTS, None)
        inputs: dict[str, list[Any]] = {"history": [ids[i] for i in history.items[latest].tolist()]}
        if history.times is not None:
            inputs["times"] = history.times[latest].tolist()
        if history.types is not None and event_types is not None:
            inputs["types"] = [event_types.names[code] for code in history.types[latest]]
        samples.append({name: {"content": v, "shape": [len(v)]} for name, v in inputs.items()})
    return {"data": samples}
