"""A GPU if there is one, and otherwise CPU tensors that are held to a GPU's rules."""

import contextlib
import os
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
CUDA = torch.device("cuda", 0)
# The host needs their result, or its size.
WAITING = {"item", "tolist", "nonzero", "unique", "masked_select", "bincount", "equal"}
WAITING |= {"__bool__", "__int__", "__float__", "__index__", "unique_consecutive"}
MIXING = {"__set__", "_has_compatible_shallow_copy_type", "backward", "grad"}


def on_gpu(value):
    is_dense = torch.is_tensor(value) and value.layout == torch.strided
    return is_dense and getattr(value.untyped_storage(), "on_gpu", False)


def marked(results, mark="on_gpu"):
    for tensor in filter(torch.is_tensor, tree_leaves(results)):
        setattr(tensor.untyped_storage(), mark, True)
    return results


class FakeGpu(TorchFunctionMode):
    """It sees each call that Python makes outside a backward pass. Values are real."""

    may_wait = True

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        tensors = list(filter(torch.is_tensor, tree_leaves((args, kwargs))))
        is_gpu = any(map(on_gpu, tensors))
        if name == "__get__" and is_gpu:
            facts = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if (fact := getattr(function.__self__, "__name__", "")) in facts:
                return facts[fact]
        if name == "pin_memory":
            return marked(args[0].clone(), "pinned")
        if name in ("to", "cpu"):
            return self._move(*args, **kwargs) if name == "to" else self._move(args[0], "cpu")
        if name in ("numpy", "__array__") and is_gpu:
            raise TypeError("A GPU's tensor cannot be read by NumPy.")
        if name in MIXING or name == "copy_":
            if name == "copy_" and on_gpu(args[0]) != on_gpu(args[1]):
                self._wait(name)
            return function(*args, **kwargs)
        if (device := kwargs.get("device")) is not None and name != "_parse_to":
            if torch.device(device).type != "cuda":
                return function(*args, **kwargs)
            made = function(*args, **kwargs | {"device": "cpu"})
            if "tensor" in name and made.numel():
                self._wait(name)
            return marked(made.clone() if name == "as_tensor" else made)
        if is_gpu:
            self._check(name, args, tensors)
        results = function(*args, **kwargs)
        return marked(results) if is_gpu else results

    def _check(self, name, args, tensors):
        if name in ("__getitem__", "__setitem__") and on_gpu(args[0]):
            index = args[1] if isinstance(args[1], tuple) else args[1:2]
            arrays = [part for part in index if hasattr(part, "__len__")]
            if not all(on_gpu(part) and part.dtype != torch.bool for part in arrays):
                self._wait("an index from the host, or a mask")
        elif any(tensor.dim() and not on_gpu(tensor) for tensor in tensors):
            raise RuntimeError(f"{name} mixes devices.")
        elif name in WAITING:
            self._wait(name)

    def _move(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        to_gpu = on_gpu(tensor) if device is None else device.type == "cuda"
        to_gpu |= any(map(on_gpu, args))
        crosses = to_gpu != on_gpu(tensor)
        if crosses and not (non_blocking and hasattr(tensor.untyped_storage(), "pinned")):
            self._wait("a blocking copy")
        moved = tensor.to(dtype or tensor.dtype, copy=copy or crosses)
        return marked(moved) if to_gpu else moved

    def _wait(self, cause):
        if not self.may_wait:
            raise RuntimeError(f"The host waits for the GPU, in {cause}.")

    def set_sync_debug_mode(self, mode):
        self.may_wait = mode != "error"


def interpreted(module):
    """TorchScript's own interpreter makes no call that Python sees."""

    def forward(*inputs):
        graph = module.forward.inlined_graph
        values = dict(zip(graph.inputs(), (module, *inputs), strict=True))
        for node in graph.nodes():
            given, (space, name) = [values[each] for each in node.inputs()], node.kind().split("::")
            if name in ("Constant", "GetAttr"):
                result = getattr(*given, node.s("name")) if given else node.output().toIValue()
                # `map_location` moves weights and constants, but no literal device.
                result = result.to(CUDA) if torch.is_tensor(result) else result
            elif space == "prim":
                result = PRIMITIVES[name](*given)
            else:
                result = call(name, node, given)
            outputs = list(node.outputs())
            spread = len(outputs) > 1 or name == "ListUnpack"
            values.update(zip(outputs, result if spread else [result], strict=True))
        return values[next(graph.outputs())]

    forward.schema = module.forward.schema
    loaded = SimpleNamespace(forward=forward, eval=lambda: loaded)
    return loaded


PRIMITIVES = {
    "device": lambda tensor: tensor.device,
    "NumToTensor": torch.tensor,
    "ListConstruct": lambda *values: list(values),
    "TupleConstruct": lambda *values: values,
    "ListUnpack": lambda values: values,
}


def call(name, node, given):
    schema = torch._C.parse_schema(node.schema())
    named = dict(zip((argument.name for argument in schema.arguments), given, strict=True))
    keywords = {each.name: named.pop(each.name) for each in schema.arguments if each.kwarg_only}
    operator = getattr(getattr(torch.ops.aten, name), schema.overload_name or "default")
    if name == "to" and (device := (named | keywords).get("device")) is not None:
        return torch.ops.aten.to.dtype(named["self"], (named | keywords)["dtype"]).to(device)
    return operator(*named.values(), **keywords)


@pytest.fixture
def gpu(monkeypatch):
    """`with gpu():` has one."""

    @contextlib.contextmanager
    def faked():
        from triton.runtime.interpreter import GridExecutor

        def launch(self, *args, run=GridExecutor.__call__, **kwargs):
            # Inside an operator, whose arguments were checked, new tensors get no mark.
            is_inside = not torch._C._is_torch_function_mode_enabled()
            with torch._C.DisableTorchFunction():
                places = set(map(on_gpu, filter(torch.is_tensor, (*args, *kwargs.values()))))
                assert is_inside or places == {True}, "A kernel is given the host's memory."
                return run(self, *args, **kwargs)

        def load(path, map_location="cpu", load=torch.jit.load):
            with torch._C.DisableTorchFunction():
                return load(path) if map_location == "cpu" else interpreted(load(path))

        def autocast(device_type, *args, autocast=torch.autocast, **kwargs):
            return autocast("cpu", *args, **kwargs)

        with monkeypatch.context() as patch, FakeGpu() as fake:
            for name, value in {
                "is_available": lambda: True,
                "device_count": lambda: 1,
                "current_device": lambda: 0,
                "is_bf16_supported": lambda **_: True,
                "get_device_properties": lambda _: SimpleNamespace(multi_processor_count=2),
                "set_sync_debug_mode": fake.set_sync_debug_mode,
            }.items():
                patch.setattr(torch.cuda, name, value)
            patch.setattr(GridExecutor, "__call__", launch)
            patch.setattr(torch.jit, "load", load)
            patch.setattr(torch, "autocast", autocast)
            yield

    return contextlib.nullcontext if HAS_GPU else faked
