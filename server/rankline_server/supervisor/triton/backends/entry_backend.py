"""Runs an entry model on the installed code, and small ONNX models in its own process."""

from __future__ import annotations

import gc

from rankline_contract.base.arrays import Arrays
from rankline_contract.base.tensor_calls import flattened
from rankline_contract.entry_model import TritonPythonModel
from rankline_contract.errors import ServingError
from rankline_server.engines.runners import small_models

# A second copy of such a model costs less memory than the process that holds it.
_MOST_BYTES = 64 << 20


class EntryBackend(TritonPythonModel):
    """This Triton has no GPU, so a call to a tensor model would only add two hops."""

    def initialize(self, arguments: dict[str, str]) -> None:
        super().initialize(arguments)
        self._sessions = small_models(self.release, self.release.manifest.inputs, _MOST_BYTES)
        # A full collection over the imported libraries would stall a batch for milliseconds.
        gc.freeze()

    def _call(self, stage: str, inputs: Arrays) -> Arrays:
        if stage not in self._sessions:
            return super()._call(stage, inputs)
        try:
            return self._sessions[stage](flattened(inputs))
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise ServingError(str(error)) from error
