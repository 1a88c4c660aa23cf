"""How long the console's item search takes, and how long it holds the event loop at a time.

python -m benchmarks.console_search [ITEMS]
"""

import asyncio
import sys
from time import perf_counter

import numpy as np

from rankline_contract.base.strings import Strings, pack_strings
from rankline_contract.catalogue.attributes import ItemAttributes, pack_attributes
from rankline_contract.catalogue.items import Catalogue
from rankline_server.http.console.search import Search
from rankline_server.store.changes import Changes


def made_up_catalogue(count: int) -> Catalogue:
    random = np.random.default_rng(0)
    titles = [f"Word{a} word{b} word{c} word{d}" for a, b, c, d in random.zipf(1.3, (count, 4))]
    ids = Strings(pack_strings([f"sku{item}" for item in range(count)], "ids"), "ids")
    arrays = {
        "vectors": np.zeros((count, 1)),
        "moments": np.zeros(1),
        "popularity": random.random((1, count, 4), np.float32),
    }
    return Catalogue(
        ids, arrays, ItemAttributes(count, pack_attributes({"title": titles}, "title"))
    )


async def measure(catalogue: Catalogue) -> None:
    search = Search(Changes(None))
    for label, text in ("common word", "word7"), ("no match, first", "x"), ("no match, again", "y"):
        task, marks = asyncio.create_task(search.find(catalogue, text)), [perf_counter()]
        while not task.done():
            await asyncio.sleep(0)
            marks.append(perf_counter())
        holds = np.diff(marks) * 1000
        print(
            f"{label}: {holds.sum():,.1f} ms in all; the loop is held for "
            f"{np.percentile(holds, 99):.1f} ms at p99 and {holds.max():.1f} ms at most"
        )


if __name__ == "__main__":
    asyncio.run(measure(made_up_catalogue(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)))
