import io

import onnxruntime
import pytest
import torch
from safetensors.torch import load, save
from torch import nn

from rankline_training.tables import DataNorm, DenseRule, TableConfig


def test_naive_is_plain_descent():
    weight, unused = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    config = TableConfig.from_paddle({"dense_optimizer": "naive", "dense_naive_lr": 0.25})
    DenseRule([weight, unused], config).step(lambda: (2 * weight).sum().backward())
    assert (weight.item(), unused.item()) == (0.5, 1)


def test_adam_resumes_exactly_from_plain_tensors():
    def start():
        torch.manual_seed(0)
        model = nn.Linear(3, 1)
        return model, DenseRule(
            model.parameters(), TableConfig.from_paddle({"dense_learning_rate": 1})
        )

    def step(model, rule):
        rule.zero_grad()
        model(torch.arange(3.0)).square().sum().backward()
        rule.step()

    first, second = start(), start()
    step(*first)
    second[0].load_state_dict(first[0].state_dict())
    saved = first[1].state_dict()
    saved["state"] = {index: load(save(state)) for index, state in saved["state"].items()}
    second[1].load_state_dict(saved)
    step(*first)
    step(*second)
    assert torch.equal(first[0].weight, second[0].weight)


@pytest.fixture
def trained():
    torch.manual_seed(0)
    norm = DataNorm(2, TableConfig.from_paddle({"datanorm_decay_rate": 0.9}))
    for _ in range(200):
        norm(torch.randn(500, 2) * torch.tensor([3, 0.5]) + torch.tensor([10, -1]))
    return norm


def test_data_norm_finds_mean_and_scale_and_passes_gradients(trained):
    values = torch.tensor([[13.0, -2.0]], requires_grad=True)
    output = trained(values)
    output.sum().backward()
    torch.testing.assert_close(output, torch.tensor([[1.0, -2.0]]), atol=0.05, rtol=0)
    torch.testing.assert_close(values.grad, torch.tensor([[1 / 3, 2.0]]), atol=0.05, rtol=0)


def test_data_norm_is_not_spoilt_by_nan_or_changed_by_evaluation(trained):
    before = trained.total.clone()
    trained(torch.tensor([[torch.nan, 1.0]]))
    assert (trained.total == before).tolist() == [True, False]
    before = trained.total.clone()
    trained.eval()(torch.ones(4, 2))
    assert torch.equal(trained.total, before)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_data_norm_exports(trained):
    file, values = io.BytesIO(), torch.randn(5, 2)
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(trained.eval(), (values[:2],), file, dynamo=False, **axes)
    [found] = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": values.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), trained(values))
