"""Real models, trained for a few steps through the kernels and through PyTorch."""

import copy

import pytest
import torch
from torch.nn import functional

from rankline_kernels import force_implementation, softmax_loss
from rankline_training.recommender.models.dlrm import DlrmRanker
from rankline_training.recommender.models.encoder import Sequences
from rankline_training.recommender.models.hstu import Hstu


def hstu(device, channels=False):
    model = Hstu(50, 24, heads=2, max_length=20, dropout=0.0, timed=True, channels=channels)
    items = torch.randint(50, (3, 19), device=device)
    times = torch.randint(10_000, (3, 19), device=device).cumsum(1)
    lengths = torch.tensor([18, 1, 7], device=device)
    real = (torch.arange(18, device=device) < lengths[:, None]).flatten().nonzero()[:, 0]
    batch = Sequences(items[:, :-1], lengths, times[:, :-1], times[:, 1:])

    def loss(model):
        queries, targets = model(batch).flatten(0, 1)[real], items[:, 1:].flatten()[real]
        return softmax_loss(queries, model.item_vectors(), targets, 0.2)

    return model.to(device), loss


def dlrm(device):
    model = DlrmRanker(5, 9, item_attributes=2, item_codes=4, user_attributes=2, user_codes=3)
    features = torch.randn(2, 6, 5, device=device)
    model.prepare(features.flatten(0, 1).cpu(), torch.randint(4, (9, 2)))
    items, users = torch.randint(9, (2, 6), device=device), torch.randint(3, (2, 2), device=device)

    def loss(model):
        scores = model(features, items, users)
        return functional.binary_cross_entropy_with_logits(scores, (items < 2).float())

    return model.to(device), loss


def train(implementation, model, loss, steps=3):
    """The losses, and the gradients of the last step."""
    torch.manual_seed(1)
    trained, losses = copy.deepcopy(model), []
    # Not Adam, which would hide a gradient that is wrong by a constant factor.
    optimizer = torch.optim.SGD(trained.parameters(), lr=0.02)
    with force_implementation(implementation):
        for _ in range(steps):
            optimizer.zero_grad()
            losses.append(loss(trained))
            losses[-1].backward()
            optimizer.step()
    return torch.stack(losses).detach(), [parameter.grad for parameter in trained.parameters()]


def assert_alike(actual, expected, tolerance):
    torch.testing.assert_close(actual[0], expected[0], rtol=tolerance, atol=0)
    for ours, theirs in zip(actual[1], expected[1], strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm() + 1e-6


@pytest.mark.parametrize("build", [hstu, lambda device: hstu(device, channels=True), dlrm])
def test_steps_match_the_pytorch_path(device, build):
    model, loss = build(device)
    actual = train("triton", model, loss)
    assert actual[0][-1] < actual[0][0]
    assert_alike(actual, train("pytorch", model, loss), 1e-3)


@pytest.mark.parametrize("build", [hstu, dlrm])
def test_compiled_step_under_autocast(device, build):
    model, loss = build(device)
    model.eval()

    def mixed(model):
        with torch.autocast(device, torch.float16):
            return loss(model)

    # Inductor's CPU code is slow to build, and has no part in how the operators are traced.
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(mixed, fullgraph=True, backend=backend)
    assert_alike(train("triton", model, compiled, 1), train("pytorch", model, loss, 1), 0.05)
