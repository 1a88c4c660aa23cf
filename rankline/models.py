"""The base classes for a model of your own. docs/guides/own-models.md describes them."""

from rankline_training.clicks.models.network import ClickNetwork
from rankline_training.recommender.models.encoder import (
    Encoder,
    NewItems,
    SequenceEncoder,
    SequenceInput,
    Sequences,
    unpack,
)
from rankline_training.recommender.models.ranker import Ranker
from rankline_training.titles.creator import Creator

__all__ = [
    "ClickNetwork",
    "Creator",
    "Encoder",
    "NewItems",
    "Ranker",
    "SequenceEncoder",
    "SequenceInput",
    "Sequences",
    "unpack",
]
