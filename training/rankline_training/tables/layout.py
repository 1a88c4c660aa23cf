"""What a row holds."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rankline_contract.errors import ConfigError

from .config import TableConfig

HEAD = np.dtype(
    [
        ("key", "<u8"),
        ("show", "<f8"),  # A float32 counter would stop counting at 2^24.
        ("click", "<f8"),
        ("earned", "<f4"),  # The score of all pushes, never decayed or reset.
        ("block", "<u4"),  # Where its vector lies in the pool, or 0 before admission.
        ("feature", "<u2"),
        ("unseen_days", "<u2"),
    ]
)
HEAD_CELLS = HEAD.itemsize // 4


class Layout:
    """In memory a row is a HEAD, then its first-order weight and that weight's optimiser state.
    Its vector and the vector's state lie in a pool."""

    def __init__(self, config: TableConfig, widths: Sequence[int]) -> None:
        self.widths = np.array(widths)
        most = np.iinfo(HEAD["feature"]).max
        if not (
            self.widths.ndim == 1
            and self.widths.dtype.kind in "iu"
            and 0 < len(self.widths) <= most
            and self.widths.min() > 0
        ):
            raise ConfigError(
                f"Tables need a positive whole width for each of 1 to {most:,} features, "
                f"not {widths!r}."
            )
        self.widths = self.widths.astype(np.int64)
        self.widest = int(self.widths.max())
        self.sizes = np.array([config.embedx.size(width) for width in self.widths], np.int32)
        self.embed_size = config.embed.size(1)
        # The columns of a row outside memory.
        self.record = np.dtype(
            [
                *((name, HEAD[name]) for name in HEAD.names or () if name != "block"),
                ("size", "<i4"),
                ("embed", "<f4", (self.embed_size,)),
            ]
        )
