"""A user's own model as the ONNX graph that its run stores, which needs none of their code."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

_DOMAIN = "rankline"


class StoredGraph(nn.Module):
    """Stands in for the model. In a trace it is one node, which `fill_in` replaces by the graph."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])

    def forward(self, *inputs: Tensor | None) -> Tensor:
        return _StoredCall.apply(self.session, *(tensor for tensor in inputs if tensor is not None))

    def fill_in(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        stored = onnx.compose.add_prefix_graph(onnx.load(self.path).graph, "stored/")
        ((place, call),) = (pair for pair in enumerate(graph.node) if pair[1].domain == _DOMAIN)
        inputs = zip(call.input, (value.name for value in stored.input), strict=True)
        nodes = [
            *graph.node[:place],
            *(onnx.helper.make_node("Identity", [outer], [inner]) for outer, inner in inputs),
            *stored.node,
            onnx.helper.make_node("Identity", [stored.output[0].name], call.output),
            *graph.node[place + 1 :],
        ]
        del graph.node[:]
        graph.node.extend(nodes)
        graph.initializer.extend(stored.initializer)
        model.opset_import.remove(next(o for o in model.opset_import if o.domain == _DOMAIN))


class _StoredCall(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, session: Any, *inputs: Tensor) -> Tensor:
        pairs = zip(session.get_inputs(), inputs, strict=True)
        return torch.from_numpy(session.run(None, {i.name: t.numpy() for i, t in pairs})[0])

    @staticmethod
    def symbolic(graph: Any, session: Any, *inputs: Any) -> Any:
        matrix = torch._C.TensorType.get().with_dtype(torch.float32).with_sizes([None, None])
        return graph.op(f"{_DOMAIN}::Stored", *inputs).setType(matrix)
