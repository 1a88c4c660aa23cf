"""Writes the files of a recommender's release."""

from __future__ import annotations

import shutil

from rankline_contract.attributes import ATTRIBUTES_FILE
from rankline_contract.catalogue import ARRAYS_FILE, IDS_FILE
from rankline_contract.release import Manifest

from ..run import HISTORY_FILE, Run
from .artifacts import check_parity, write_artifact
from .configs import write_tensor_config
from .samples import load_test_data, record_calls, sample_histories
from .staging import Staged


def stage_recommender(run: Run, staged: Staged) -> Manifest:
    eager, histories = run.eager(), sample_histories(run.snapshot())
    pipeline = eager.pipeline
    for stage, calls in record_calls(eager, histories).items():
        path = staged.model_file(stage)
        write_artifact(eager.graphs[stage], stage, calls[0], path)
        check_parity(stage, path, calls, pipeline.catalogue.vectors)
        write_tensor_config(path.parent.parent, stage, calls[0], staged.options)
    for file in {IDS_FILE, ARRAYS_FILE, ATTRIBUTES_FILE} & run.record["checksums"].keys():
        shutil.copyfile(run.folder / file, staged.entry / file)
    requests = load_test_data(histories, pipeline)
    return staged.seal(pipeline.settings, requests, run.folder / HISTORY_FILE)
