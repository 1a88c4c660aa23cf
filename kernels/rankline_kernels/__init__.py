"""The hot operations of the models: Triton kernels on a GPU, PyTorch on a CPU and at export.

Importing this package does not import Triton. A kernel is loaded when it is first chosen.
"""

from .adagrad import RowwiseAdagrad
from .dispatch import force_implementation, implementation, take_choices
from .layout import TIME_BUCKETS, AttentionLayout, attention_layout, time_buckets
from .ops.attention import hstu_attention, jagged_hstu_attention, look_up
from .ops.embedding import embedding_bag
from .ops.interaction import dot_interaction
from .ops.loss import softmax_loss
from .ops.norm import dropout, norm_gate_dropout

__all__ = [
    "TIME_BUCKETS",
    "AttentionLayout",
    "RowwiseAdagrad",
    "attention_layout",
    "dot_interaction",
    "dropout",
    "embedding_bag",
    "force_implementation",
    "hstu_attention",
    "implementation",
    "jagged_hstu_attention",
    "look_up",
    "norm_gate_dropout",
    "softmax_loss",
    "take_choices",
    "time_buckets",
]
