"""ranks.py FOLDER: trains alone, then on two ranks, then on three, and leaves what each saw in
FOLDER. The ranks are forked from this process, so that torch and the kernels load once."""

import json
import multiprocessing
import os
import sys
import threading
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
from torch import distributed
from torch.nn.functional import binary_cross_entropy_with_logits

from rankline_contract.errors import RanklineError
from rankline_training.tables import DataNorm, DynamicEmbedding, TableConfig, rows, write_base

SLOTS = [0, 1, 2, 2]
SETTINGS = {
    "sparse_embedx_threshold": 2,
    "sparse_initial_range": 0.1,
    "sparse_learning_rate": 0.3,
    "sparse_shard_num": 67,
    "sparse_table_class": "DownpourSparseSSDTable",
    "sparse_ssd_unseenday_threshold": 0,
}


def fresh(**options):
    return DynamicEmbedding(TableConfig.from_paddle(SETTINGS), [4, 4, 6], SLOTS, 1, **options)


def batch(seed, size=120):
    random = np.random.default_rng(seed)
    ids = random.zipf(1.2, (size, 4)) % 100 * 3 + SLOTS + 1
    ids[random.random(ids.shape) < 0.1] = 0
    labels = random.random(size) < 1 / (1 + np.exp(-np.sin(ids * 7.0).sum(1)))
    return ids.astype(np.uint64), labels.astype(np.float32)


def logits(table, keys):
    first_order, vectors = table(keys)
    return first_order.sum(1) + (vectors[:, :4] * vectors[:, 4:8]).sum(1) + vectors[:, 8:].mean(1)


def train(table, steps, rank=0, ranks=1):
    for step in steps:
        # Unequal shares, and on three ranks an empty one.
        cuts = {1: [], 2: [50], 3: [70, 70]}[ranks]
        keys, labels = (np.split(array, cuts)[rank] for array in batch(step))
        loss = binary_cross_entropy_with_logits(logits(table, keys), torch.from_numpy(labels))
        loss.backward()
        table.push(labels, len(labels))


def evaluate(table, batches):
    table.eval()
    scores = [logits(table, batch(1000 + number, 1000)[0]).tolist() for number in range(batches)]
    table.flush()
    table.train()
    return scores


def norm_sums(rank=0, ranks=1):
    norm = DataNorm(4, TableConfig())
    for step in range(3):
        norm(torch.tensor(batch(step)[0].astype(np.float32))[rank::ranks])
    return [buffer.tolist() for buffer in norm.buffers()]


def failure(action):
    try:
        action()
    except RanklineError as error:
        return str(error)


def alone(root):
    table, seen = fresh(), {"norm": norm_sums()}
    train(table, range(10))
    seen["ten steps"] = evaluate(table, 2)
    table.save(root / "alone")
    seen["day"], seen["morning"] = table.warm_start(root / "alone"), table.statistics()
    train(table, range(10, 15))
    seen["next day"], seen["statistics"] = evaluate(table, 2), table.statistics()
    seen["labels"] = [batch(1000 + number, 1000)[1].tolist() for number in range(4)]
    return seen


def two(root, rank):
    table, seen = fresh(sharing="sync"), {"norm": norm_sums(rank, 2)}
    train(table, range(10), rank, 2)
    seen["ten steps"], seen["rows"] = evaluate(table, 2 - rank), len(table)
    table.save(root / "two")
    seen["export"] = failure(lambda: write_base(table, root / "base"))
    seen["one bad folder"] = failure(lambda: table.load(root / ("missing" if rank else "two")))
    train(table, range(10, 100), rank, 2)
    seen["sync"] = evaluate(table, 4)
    seen["uneven"] = failure(table.flush if rank else lambda: train(table, [0]))

    table = fresh(sharing="async", window=2, staleness=2)
    train(table, range(100), rank, 2)
    table.flush()
    seen["async"] = evaluate(table, 4)
    return seen | held_up(root, rank)


def held_up(root, rank):
    """No push is delivered until the gate opens."""
    table, gate = fresh(sharing="async", staleness=2), threading.Event()
    table._holder._sender.submit(gate.wait)
    train(table, range(3), rank, 2)
    seen = {"rows after three pushes": len(table)}
    threading.Timer(0.3, gate.set).start()
    train(table, [3], rank, 2)
    seen["fourth pull waited"] = gate.is_set() and len(table) > 0
    table.save(root / "async")
    return seen | {"shows": sum(np.count_nonzero(batch(step)[0]) for step in range(4))}


def three(root, rank):
    table = fresh(sharing="sync")
    seen = {"day": table.warm_start(root / "two"), "morning": table.statistics(all_ranks=True)}
    train(table, range(10, 15), rank, 3)
    seen["next day"], seen["statistics"] = evaluate(table, rank), table.statistics(all_ranks=True)
    table.save(root / "three")
    return seen


def work(root, job, rank, ranks):
    meeting = f"file://{root}/meeting-{ranks}"
    distributed.init_process_group("gloo", meeting, timedelta(minutes=3), ranks, rank)
    (root / f"{job.__name__}-{rank}.json").write_text(json.dumps(job(root, rank), default=int))
    distributed.barrier()
    distributed.destroy_process_group()


def main(root):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    rows.CHUNK = 60
    (root / "alone-0.json").write_text(json.dumps(alone(root)))
    for job, ranks in [(two, 2), (three, 3)]:
        start = multiprocessing.get_context("fork").Process
        processes = [
            start(target=work, args=(root, job, rank, ranks), daemon=True) for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(200)
            if process.exitcode != 0:
                sys.exit(f"A rank of {ranks} ended with {process.exitcode}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
