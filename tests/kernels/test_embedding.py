import pytest
import torch
from torch.nn import functional

from rankline_kernels import RowwiseAdagrad, embedding_bag, force_implementation

ROWS = (2, 40, 7)
TABLE_OF = (0, 1, 2, 1)
FORMS = ["single", "padded", "jagged"]


def batch_of(form, device, batch=9):
    """The positional arguments after the tables, and the same bags as lists by feature."""
    length = {"single": lambda: 1, "padded": lambda: 3, "jagged": lambda: torch.randint(5, ())}
    bags = [
        [torch.randint(ROWS[table], (length[form](),)).tolist() for _ in range(batch)]
        for table in TABLE_OF
    ]
    if form == "jagged":
        flat = [bag for feature in bags for bag in feature]
        offsets = torch.tensor([0, *map(len, flat)], device=device).cumsum(0)
        ids = torch.tensor([row for bag in flat for row in bag], dtype=torch.int32, device=device)
        return (ids, offsets), bags
    ids = torch.tensor(bags, dtype=torch.int64, device=device).transpose(0, 1)
    return (ids[..., 0] if form == "single" else ids,), bags


def tables_of(size):
    return [torch.randn(rows, size) for rows in ROWS]


def by_feature(tables):
    return [tables[table] for table in TABLE_OF]


@pytest.mark.parametrize("form", FORMS[1:])
def test_twin_follows_the_formula(agree, device, form):
    arguments, bags = batch_of(form, device)

    def formula(*tables):
        def mean(table, bag):
            rows = [row for row in bag if row != 1]
            return table[rows].sum(0) / max(len(rows), 1)

        pairs = zip(by_feature(tables), bags, strict=True)
        return torch.stack([torch.stack([mean(t, bag) for bag in own]) for t, own in pairs], dim=1)

    def pooled(*tables):
        return embedding_bag(by_feature(tables), *arguments, mode="mean", padding_idx=1)

    agree(pooled, tables_of(5), reference=formula)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("options", [{}, {"mode": "mean", "padding_idx": 0}], ids=["sum", "mean"])
def test_dense_gradients(agree, device, dtype, form, options):
    arguments, _ = batch_of(form, device)
    size = 16 if options else 10
    agree(lambda *t: embedding_bag(by_feature(t), *arguments, **options), tables_of(size), dtype)


def test_one_table_with_runs_across_many_tiles(agree, device):
    ids = torch.tensor([0] * 40 + [1] * 8 + [2] * 16 + [3] * 600 + [5] * 17 + [6])
    ids = ids[torch.randperm(682)].view(-1, 2).to(device)
    agree(lambda table: embedding_bag(table, ids, padding_idx=0), [torch.randn(8, 20)])


@pytest.mark.parametrize("size", [1, 1000])
def test_narrow_and_wide_rows(agree, device, size):
    ids = torch.randint(5, (7, 1, 3), device=device)
    agree(lambda table: embedding_bag(table, ids), [torch.randn(5, size)])


@pytest.mark.parametrize("shape", [(0, 2), (3, 2, 0)])
def test_no_ids(agree, device, shape):
    ids = torch.zeros(shape, dtype=torch.int64, device=device)
    agree(lambda *tables: embedding_bag(tables, ids), tables_of(4)[:2])


@pytest.mark.parametrize("form", FORMS)
def test_fused_update_sums_repeats_before_it_squares(each_implementation, near, device, form):
    tables = [torch.nn.Parameter(table.to(device)) for table in tables_of(12)]
    optimizer = RowwiseAdagrad(tables, lr=0.1)
    expected = [table.detach().clone().requires_grad_() for table in tables]
    squares = [torch.zeros(rows, device=device) for rows in ROWS]
    for optimizer.lr in (0.1, 0.3):
        arguments, _ = batch_of(form, device, batch=20)
        options = {"mode": "mean", "padding_idx": 1}
        out = embedding_bag(by_feature(tables), *arguments, optimizer=optimizer, **options)
        upstream = torch.randn_like(out)
        out.backward(upstream)
        with force_implementation("pytorch"):
            dense = embedding_bag(by_feature(expected), *arguments, **options)
        grads = torch.autograd.grad(dense, expected, upstream)
        for table, square, grad in zip(expected, squares, grads, strict=True):
            square += grad.square().mean(1)
            table.data -= optimizer.lr * grad / (square.sqrt() + 1e-8)[:, None]
    for table, wanted, square in zip(tables, expected, squares, strict=True):
        assert table.grad is None
        near(table, wanted)
        near(optimizer.squares_of(table), square)


def test_fused_update_of_a_large_batch_in_each_dtype(near, device, dtype):
    batch = 60 if device == "cpu" else 50_000
    ids = (1000 ** torch.rand(batch, 2, device=device)).long() - 1
    start, upstream = (torch.randn(n, device=device).to(dtype) for n in [(999, 96), (batch, 2, 96)])
    results = []
    for name, kind in [("triton", dtype), ("triton", dtype), ("pytorch", torch.float32)]:
        table = start.to(kind, copy=True)
        with force_implementation(name):
            out = embedding_bag(table, ids, optimizer=RowwiseAdagrad(table, lr=1.0))
        out.backward(upstream.to(kind))
        results.append(table)
    assert torch.equal(results[0], results[1])
    near(results[0], results[2], dtype)


def test_rows_beyond_32_bit_offsets(with_kernels, near, device):
    # On a CPU, only the pages that are touched take memory.
    table = torch.empty((1 << 21) + 2, 1024, dtype=torch.float16, device=device)
    table[-1], table[0] = 3.0, 1.0
    ids = torch.tensor([[[len(table) - 1, 0, len(table) - 1]]], device=device)
    out = embedding_bag(table, ids, optimizer=RowwiseAdagrad(table, lr=0.5))
    assert (out == 7).all()
    out.sum().backward()
    near(table[[0, -1]], torch.tensor([[0.5], [2.5]]).expand(2, 1024), torch.float16)


def test_optimizer_state_survives_a_round_trip(device):
    table, ids = torch.randn(4, 3, device=device), torch.tensor([[1], [1], [3]], device=device)
    optimizer, restored = RowwiseAdagrad(table, 0.1), RowwiseAdagrad(table, 0.1)
    embedding_bag(table, ids, optimizer=optimizer).sum().backward()
    restored.load_state_dict(optimizer.state_dict())
    assert restored.squares_of(table).tolist() == [0, 4, 0, 1]
    with pytest.raises(ValueError, match="other tables"):
        RowwiseAdagrad(table[:2], 0.1).load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="was not given"):
        embedding_bag(table.clone(), ids, optimizer=optimizer)


def test_trace_keeps_batch_and_bag_free(near):
    table = torch.randn(9, 4)
    traced = torch.jit.trace(
        lambda ids: embedding_bag(table, ids, mode="mean", padding_idx=0),
        torch.randint(9, (2, 3, 2)),
    )
    ids = torch.randint(9, (5, 3, 4))
    expected = functional.embedding_bag(ids.flatten(0, 1), table, padding_idx=0)
    near(traced(ids), expected.view(5, 3, 4))


@pytest.mark.parametrize("row", [-1, 2])
def test_id_outside_its_own_table(with_kernels, device, row):
    if device != "cpu":
        pytest.skip("a device assertion ends the process's use of the GPU")
    with pytest.raises(ValueError, match="outside its embedding table"):
        embedding_bag(tables_of(4)[:2], torch.tensor([[row, 30]]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mode": "max"}, "sum"),
        ({"tables": [torch.zeros(3, 4), torch.zeros(3, 5)]}, "share a size"),
        ({"ids": torch.zeros(1, 3, dtype=torch.int64)}, r"\[batch, 2\]"),
        ({"padding_idx": 3}, "not a row"),
        ({"ids": torch.tensor([0, 1]), "offsets": torch.tensor([0, 2])}, "batch \\+ 1"),
        ({"ids": torch.tensor([0, 1]), "offsets": torch.tensor([0, 3, 2])}, "must rise"),
    ],
)
def test_bad_arguments(each_implementation, change, message):
    arguments = {"tables": [torch.zeros(3, 4)] * 2, "ids": torch.tensor([[0, 1]])}
    with pytest.raises(ValueError, match=message):
        embedding_bag(**arguments | change)
