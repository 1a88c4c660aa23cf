from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from rankline_contract.base.tensor_calls import drive, flattened
from rankline_contract.manifest.release import Release
from rankline_contract.recommender.history import History
from rankline_contract.recommender.query import Query
from rankline_server.engines.engine import LocalEngine

ELSEWHERE = torch.device("meta")


class Moved(torch.Tensor):
    """Says that it is on another device. Unlike a real meta tensor, it keeps its values."""

    def __new__(cls, values):
        moved = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), dtype=values.dtype, device=ELSEWHERE
        )
        moved.values_ = values
        return moved

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("Only OneDevice computes with these.")


class OneDevice(TorchDispatchMode):
    """Like a GPU, it refuses to mix its tensors with any of the CPU's but single numbers."""

    def __init__(self, module):
        super().__init__()
        constants = module.code_with_constants[1].const_mapping.values()
        loaded = [*module.parameters(), *module.buffers(), *constants]
        self.loaded = {tensor.data_ptr() for tensor in loaded if torch.is_tensor(tensor)}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        left = [t for t in tensors if type(t) is not Moved and t.data_ptr() not in self.loaded]
        moved = len(left) < len(tensors)
        assert not (moved and any(tensor.dim() for tensor in left)), f"{operator} mixes devices"
        if kwargs.get("device") is not None:
            moved, kwargs = kwargs["device"] == ELSEWHERE, kwargs | {"device": torch.device("cpu")}
        args, kwargs = tree_map(lambda leaf: getattr(leaf, "values_", leaf), (args, kwargs))
        results = operator(*args, **kwargs)
        return tree_map(lambda r: Moved(r) if moved and torch.is_tensor(r) else r, results)


@pytest.fixture(scope="session")
def check_on_another_device():
    """Runs a TorchScript release as Triton does on a GPU, with its weights and inputs moved."""

    def check(repository):
        release = Release.live(repository)
        engine = LocalEngine(release, threads=0)

        def call(stage, inputs):
            module, expected = torch.jit.load(release.model_file(stage)), engine.call(stage, inputs)
            tensors = [Moved(torch.from_numpy(array)) for array in flattened(inputs).values()]
            with torch.no_grad(), torch.jit.optimized_execution(False), OneDevice(module):
                results = module(*tensors)
            for result, right in zip(tree_leaves(results), expected.values(), strict=True):
                np.testing.assert_allclose(result.values_.detach(), right, atol=1e-4)
            return expected

        history = History(np.arange(5, dtype=np.int32))
        queries = [Query(history, k=3), Query(replace(history, items=history.items[2:]), k=3)]
        drive(release.pipeline.recommend(queries), call)

    return check
