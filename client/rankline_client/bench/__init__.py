"""The load tester behind `rankline bench`. Only the names listed here are public."""

from .gateway import HttpTarget
from .method import Method
from .plotting import plot
from .results import Measurement
from .running import answers, sweep
from .samples import read_bodies, read_samples
from .triton import GrpcTarget

__all__ = [
    "GrpcTarget",
    "HttpTarget",
    "Measurement",
    "Method",
    "answers",
    "plot",
    "read_bodies",
    "read_samples",
    "sweep",
]
