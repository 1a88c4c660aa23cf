"""Runs an entry model on the installed code, and small ONNX models in its own process."""

from __future__ import annotations

import gc
import os

from rankline_contract.base.arrays import Arrays
from rankline_contract.base.tensor_calls import flattened
from rankline_contract.entry_model import TritonPythonModel
from rankline_contract.errors import ServingError
from rankline_server.engines.runners import small_models

from .. import DEVICE_VARIABLE

# A second copy of such a model costs less memory than the process that holds it.
_MOST_BYTES = 64 << 20


class EntryBackend(TritonPythonModel):
    """A tensor model is a Python process here too, so a call to it would only add two hops."""

    def initialize(self, arguments: dict[str, str]) -> None:
        super().initialize(arguments)
        stages, device = self.release.manifest.inputs, os.environ[DEVICE_VARIABLE]
        self._sessions = small_models(self.release, stages, _MOST_BYTES, device)
        # A full collection over the imported libraries would stall a batch for milliseconds.
        gc.freeze()

    def _call(self, stage: str, inputs: Arrays) -> Arrays:
        if stage not in self._sessions:
            return super()._call(stage, inputs)
        try:
            return self._sessions[stage](flattened(inputs))
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise ServingError(str(error)) from error
