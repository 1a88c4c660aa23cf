"""Groups of like users, each of which gets one title for an item."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

CLUSTERS = 32
_ITERATIONS, _RESTARTS = 40, 2


def centres_of(users: Tensor, count: int = CLUSTERS) -> Tensor:
    """By k-means. There are fewer than `count` if there are fewer distinct users."""
    import faiss

    points = users.float().cpu().numpy()
    if len(distinct := np.unique(points, axis=0)) <= count:
        return torch.from_numpy(distinct).to(users.device)
    limits = {"min_points_per_centroid": 1, "max_points_per_centroid": len(points)}
    means = faiss.Kmeans(points.shape[1], count, niter=_ITERATIONS, nredo=_RESTARTS, **limits)
    means.train(points)
    return torch.from_numpy(means.centroids).to(users.device)


def affinities(vectors: Tensor, centres: Tensor) -> Tensor:
    """Highest for the nearest centre. A weighted mean of vectors has that mean of theirs."""
    return vectors @ centres.T - centres.square().sum(1) / 2
