import json
import shutil

import numpy as np
import pytest
import yaml

from rankline_contract.errors import DataError, StorageError
from rankline_training.clicks.data import describe, is_labelled, reopen_rows, scoring_batches
from rankline_training.reading import Columns

SIZES = {"small": 126, "edge": 127, "large": 40_000}
KINDS = {"small": "int8", "edge": "int16", "large": "int32"}
PARTS = {"train": 100, "validation": 20, "test": 30}


def arrays(count):
    rows = np.arange(count)
    codes = [(size - 1 - rows).astype(KINDS[name]) for name, size in SIZES.items()]
    return rows % 3 == 0, np.stack([rows / 4, -rows], axis=1).astype(np.float16), codes


@pytest.fixture(params=["feature_spec.yaml", "model_size.json"])
def folder(tmp_path, request):
    root = tmp_path / "binary"
    files = {"label": ["label"], "numerical": ["num_0", "num_1"]}
    files |= {f"cat_{n}": [name] for n, name in enumerate(SIZES)}
    for part, count in PARTS.items():
        (root / part).mkdir(parents=True)
        labels, numbers, codes = arrays(count)
        for name, array in zip(files, [labels, numbers, *codes], strict=True):
            array.tofile(root / part / f"{name}.bin")
    spec = {
        "feature_spec": {
            "label": {"dtype": "bool"},
            **{name: {"dtype": "torch.float16"} for name in files["numerical"]},
            **{name: {"dtype": KINDS[name], "cardinality": n} for name, n in SIZES.items()},
        },
        "source_spec": {
            part: [
                {"type": "split_binary", "features": held, "files": [f"{part}/{name}.bin"]}
                for name, held in files.items()
            ]
            for part in ("train", "test")
        },
        "channel_spec": {
            "label": ["label"],
            "numerical": files["numerical"],
            "categorical": [*SIZES],
        },
    }
    largest = json.dumps({name: size - 1 for name, size in SIZES.items()})
    (root / request.param).write_text(yaml.dump(spec) if "yaml" in request.param else largest)
    return root


def test_it_is_read_in_place_and_served_by_its_codes(folder, opened, tmp_path):
    data = opened(folder)
    assert is_labelled(folder, Columns()) and not list(tmp_path.glob("work0/*.rows"))
    assert {part: len(getattr(data, part)) for part in PARTS} == PARTS == describe(folder)["parts"]
    labels, numbers, _ = arrays(100)
    block = reopen_rows(tmp_path / "work0").train.read(7, 500)
    assert (block.labels[:, 0] == labels[7:]).all() and (block.numbers == numbers[7:]).all()
    assert data.sample[1] == {"num_0": 0.25, "num_1": -1, "small": 124, "edge": 125, "large": 39998}
    served = data.schema.encode_rows(data.sample[7:])
    assert np.array_equal(served[0], block.numbers) and np.array_equal(served[1], block.keys)
    ((frame, (_, keys)),) = scoring_batches(folder, data.schema)
    assert frame["large"][0] == 39_999 and np.array_equal(keys, data.test.read(0, 30).keys)

    fewer = opened(folder, ignore="num_0,edge")
    assert np.array_equal(fewer.train.read(7, 100).keys, block.keys[:, [0, 2]])
    assert np.array_equal(fewer.train.read(7, 100).numbers, block.numbers[:, 1:])
    with pytest.raises(DataError, match="same features"):
        opened(folder, schema=fewer.schema)


def test_an_absent_part_comes_from_the_end_of_training(folder, opened):
    shutil.rmtree(folder / "validation")
    data = opened(folder)
    assert (len(data.train), len(data.test)) == (90, 30)
    assert data.validation.read(0, 50).numbers[:, 1].tolist() == list(range(-90, -100, -1))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("test/cat_1.bin", bytes(58), r"label.bin has 30 rows, but .*test/cat_1.bin has 29\."),
        ("train/numerical.bin", bytes(398), r"differ in length.*label.bin.*numerical.bin"),
        ("train/cat_0.bin", b"\xff" * 100, r"cat_0.bin, row 1 holds -1.*0 to 125"),
        ("test/label.bin", b"\2" * 30, "label is 0 or 1"),
        ("test/label.bin", bytes(30), "test part .* all labelled 0"),
        ("train/cat_2.bin", None, "Cannot read .*cat_2.bin"),
        ("feature_spec.yaml", b"feature_spec: {}", "lacks the entry 'channel_spec'"),
        ("feature_spec.yaml", b"[", "does not describe"),
    ],
)
def test_a_broken_folder_is_refused(folder, opened, name, content, message):
    (folder / name).unlink() if content is None else (folder / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        opened(folder)


def test_a_change_after_opening_is_noticed(folder, opened, tmp_path):
    opened(folder)
    (folder / "test/cat_0.bin").write_bytes(bytes(30))
    with pytest.raises(StorageError, match="has changed"):
        reopen_rows(tmp_path / "work0")
