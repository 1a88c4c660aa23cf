import numpy as np
import pytest
import torch

from rankline_training.tables import DynamicEmbedding, TableConfig
from rankline_training.tables.batches import Pushes
from rankline_training.tables.rows import Rows


class Tables(DynamicEmbedding):
    """With direct ways in and out, for tests that name exact counts and gradients."""

    def give(self, keys, shows=1, clicks=0, gradients=0.0, features=0):
        keys = np.array(keys, np.uint64, ndmin=1)
        sums = np.empty((len(keys), 3 + max(self.widths)), np.float32)
        sums[:, 0], sums[:, 1], sums[:, 2:] = shows, clicks, gradients
        self.whole_table().push(Pushes.summed(keys, np.broadcast_to(features, len(keys)), sums))

    def pull(self, *keys):
        return self.whole_table().pull(np.array(keys, np.uint64))

    def dump(self):
        """Each key's whole row, in plain Python values."""
        table = self.whole_table()
        rows = Rows.join([table._memory.copy(np.empty(0, np.int64)), *table.chunks()])
        vectors = np.split(rows.values, rows["size"].cumsum())
        found = {
            int(key): {name: column[place].tolist() for name, column in rows.columns.items()}
            | {"embedx": vectors[place].tolist()}
            for place, key in enumerate(rows["key"])
        }
        assert len(found) == len(rows) == len(self)
        return found

    def offline(self, keys):
        self.servable_only = True
        with torch.no_grad():
            outputs = [output.numpy() for output in self.eval()(keys)]
        self.train()
        return outputs


@pytest.fixture(scope="session")
def tables():
    """Settings go without their `sparse_`, and `paddle` takes whole keys."""

    def make(widths=(2,), slots=None, seed=0, paddle=(), options=(), **settings):
        given = {f"sparse_{name}": value for name, value in settings.items()} | dict(paddle)
        slots = range(len(widths)) if slots is None else slots
        return Tables(TableConfig.from_paddle(given), widths, slots, seed, **dict(options))

    return make


@pytest.fixture(scope="session")
def small_chunks():
    """A context in which a few rows already take several chunks and files."""
    from contextlib import contextmanager

    from rankline_training.tables import disk, memory, rows

    @contextmanager
    def patched(size):
        with pytest.MonkeyPatch.context() as patch:
            for module in (disk, memory, rows):
                patch.setattr(module, "CHUNK", size)
            yield

    return patched
