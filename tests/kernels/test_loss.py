import pytest
import torch
from torch.nn import functional

from rankline_kernels import force_implementation, softmax_loss


def problem(device, count, items, size, sampled=0, corrected=False):
    """Few items, so that targets and negatives repeat and collide."""
    targets = torch.randint(items, (count,), device=device)
    negatives = torch.randint(items, (sampled,), device=device) if sampled else None
    log_q = torch.randn(items, device=device) if corrected else None

    def loss(queries, vectors, temperature=0.1):
        return softmax_loss(queries, vectors, targets, temperature, negatives, log_q)

    def formula(queries, vectors, temperature=0.1):
        logits = queries @ vectors.T / temperature - (log_q if corrected else 0)
        if not sampled:
            return functional.cross_entropy(logits, targets)
        others = logits[:, negatives].masked_fill(negatives == targets[:, None], -torch.inf)
        logits = torch.cat((logits.gather(1, targets[:, None]), others), dim=1)
        return functional.cross_entropy(logits, torch.zeros_like(targets))

    loss.formula = formula
    return loss, [functional.normalize(torch.randn(rows, size)) for rows in (count, items)]


@pytest.mark.parametrize("sampled", [0, 40])
def test_twin_follows_the_formula(agree, device, sampled):
    loss, inputs = problem(device, 70, 9000 if not sampled else 30, 12, sampled, corrected=True)
    agree(loss, [*inputs, torch.tensor(0.2)], reference=loss.formula)


@pytest.mark.parametrize(("count", "items"), [(1, 2), (65, 257), (257, 33)])
def test_full_softmax(agree, device, dtype, count, items):
    agree(*problem(device, count, items, 50), dtype)


def test_sampled_softmax(agree, device, dtype):
    agree(*problem(device, 70, 40, 32, sampled=130, corrected=True), dtype)


@pytest.mark.parametrize(("count", "items"), [(70, 95), (150, 17_000)])
def test_excluded_items_do_not_compete(agree, device, count, items):
    targets = torch.randint(items, (count,), device=device)
    hidden = torch.rand(count, items, device=device) < 0.6
    hidden[0] = True
    pairs = hidden.nonzero().repeat_interleave(2, dim=0).T.contiguous()

    def formula(queries, vectors):
        mask = hidden.scatter(1, targets[:, None], False)
        logits = (queries @ vectors.T / 0.1).masked_fill(mask, -torch.inf)
        return functional.cross_entropy(logits, targets)

    def loss(queries, vectors):
        return softmax_loss(queries, vectors, targets, 0.1, excluded=pairs)

    inputs = [functional.normalize(torch.randn(rows, 16)) for rows in (count, items)]
    agree(loss, inputs, reference=formula)
    if items < 100:
        agree(loss, inputs)


def test_the_twin_keeps_its_gradients_in_bfloat16():
    loss, inputs = problem("cpu", 201, 300, 16)
    inputs = [part.requires_grad_() for part in inputs]
    with force_implementation("pytorch"), torch.autocast("cpu", torch.bfloat16):
        rounded = loss(*inputs)
    exact = loss.formula(*inputs)
    assert rounded.item() == pytest.approx(exact.item(), rel=0.005)
    for ours, right in zip(
        *(torch.autograd.grad(x, inputs) for x in (rounded, exact)), strict=True
    ):
        assert (ours - right).norm() < 0.03 * right.norm()


@pytest.mark.parametrize("tile", range(3))
def test_every_tile(agree, device, use_tile, tile):
    use_tile(tile)
    agree(*problem(device, 129, 300, 16, corrected=True), torch.float16)


def test_vectors_wider_than_a_tile(agree, device, dtype):
    agree(*problem(device, 20, 40, 300, sampled=33), dtype)


def test_learned_temperature_and_strided_inputs(agree, device):
    loss, (queries, vectors) = problem(device, 20, 40, 16)
    inputs = [queries.T.contiguous(), vectors.repeat(1, 2), torch.tensor(0.3)]
    agree(lambda q, v, temperature: loss(q.T, v[:, 16:], temperature), inputs)


def test_logits_far_beyond_the_range_of_exp(agree, device):
    loss, inputs = problem(device, 20, 70, 16)
    agree(lambda q, v: loss(q, v, 0.002), inputs, torch.float16)


def test_frozen_items_and_no_gradients(agree, near, device):
    loss, inputs = problem(device, 20, 40, 16)
    queries, vectors = (x.to(device) for x in inputs)
    agree(lambda q: loss(q, vectors), [queries])
    with force_implementation("triton"):
        near(loss(queries, vectors), loss.formula(queries, vectors))


@pytest.mark.parametrize("count", [0, 3])
def test_no_queries_or_no_true_negative(each_implementation, device, count):
    inputs = [torch.randn(rows, 16, device=device, requires_grad=True) for rows in (count, 5)]
    same = torch.full((4,), 2, dtype=torch.int32, device=device)
    loss = softmax_loss(*inputs, same[:count], 0.1, same)
    assert loss.item() == 0
    assert not any(grad.any() for grad in torch.autograd.grad(loss, inputs))


def test_large_catalogue(agree, device):
    if device == "cpu":
        pytest.skip("needs a GPU: too slow for the interpreter")
    loss, inputs = problem(device, 700, 500_000, 128)
    agree(lambda q, v: loss(q, v) * 1024, inputs, torch.float16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"item_vectors": torch.zeros(5, 3)}, r"\[V, size\]"),
        ({"item_vectors": torch.zeros(0, 4)}, "not 0"),
        ({"targets": torch.zeros(2)}, "int32 or int64"),
        ({"targets": torch.tensor([1])}, "one target for each"),
        ({"targets": torch.tensor([1, 5])}, "not a known item"),
        ({"negatives": torch.ones(2, 3, dtype=torch.int64)}, "one row"),
        ({"log_q": torch.zeros(4)}, "each of 5 items"),
        ({"excluded": torch.tensor([1, 0])}, "two rows"),
        ({"excluded": torch.tensor([[1, 0], [3, 3]])}, "rising order"),
        ({"excluded": torch.tensor([[0, 1], [3, 5]])}, "known items"),
        ({"temperature": 0.0}, "positive"),
    ],
)
def test_bad_arguments(with_kernels, change, message):
    arguments = {"queries": torch.zeros(2, 4), "item_vectors": torch.zeros(5, 4)}
    arguments |= {"targets": torch.tensor([1, 2]), "temperature": 1.0}
    with pytest.raises(ValueError, match=message):
        softmax_loss(**arguments | change)
