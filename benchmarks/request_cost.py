"""`python -m benchmarks.request_cost REPOSITORY`: what each field adds to /v1/recommend.

The requests take turns on one gateway in this process. There is no HTTP, which would hide the cost.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import statistics
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from benchmarks.splitting_cost import seconds_each
from rankline_server.common.options import GatewayOptions, WorkerSetup
from rankline_server.http.app import Gateway

_ROUNDS, _USERS = 40, 100


def fields(attribute: str, boosted: Any, item: str) -> dict[str, dict[str, Any]]:
    def boost(factor: float) -> dict[str, Any]:
        return {"boost": [{"filter": {attribute: boosted}, "factor": factor}]}

    capped = {"max_per": {attribute: 2}, "explain": True}
    return {
        "none": {},
        "none again": {},
        "titles": {"titles": True},
        "a boost of 2, a cap and reasons": boost(2) | capped,
        "a boost of 50, a cap and reasons": boost(50) | capped,
        "a basket": {"basket": [item]},
        "diversity": {"diversity": 0.5},
    }


async def measure(app: Gateway, attribute: str, boosted: Any) -> None:
    async with app.runtime.running():
        loaded = app.runtime.releases.current
        users = list(islice(loaded.snapshot.user_ids(), _USERS))
        kinds = fields(attribute, boosted, loaded.catalogue.ids[loaded.catalogue.trends.top(1)[0]])
        times: dict[str, list[float]] = {name: [] for name in kinds}
        for _ in range(_ROUNDS):
            for name, own in kinds.items():
                bodies = [json.dumps({"user_id": user} | own).encode() for user in users]
                times[name].append(await seconds_each(app, bodies, "/v1/recommend"))
    for name, spent in times.items():
        ratio = statistics.median(a / b for a, b in zip(spent, times["none"], strict=True))
        print(f"| {name} | {statistics.median(spent) * 1e6:,.0f} µs | {ratio - 1:+.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", type=Path)
    parser.add_argument("--attribute", default="UnitPrice")
    parser.add_argument("--boosted", type=json.loads, default={"max": 1}, metavar="CONDITION")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        app = Gateway(WorkerSetup(options.repository, Path(folder), GatewayOptions()))
        asyncio.run(measure(app, options.attribute, options.boosted))


if __name__ == "__main__":
    main()
