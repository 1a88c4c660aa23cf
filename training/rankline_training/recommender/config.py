"""Typed training settings. A value of None is chosen from the data, and the run records it."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, SerializeAsAny, ValidationInfo, field_validator, model_validator

from rankline_contract.recommender.baselines import BASELINES

from ..config.base import (
    WEIGHT_BYTES,
    Count,
    Depth,
    Device,
    Factor,
    FactorOrZero,
    NotNegative,
    Precision,
    Section,
    Seed,
    Share,
    Width,
)
from ..config.registry import ModelSettings, Registry

_MODELS = f"{__package__}.models"
ENCODERS = Registry(
    "retrieval.model",
    _MODELS,
    "encoder:Encoder",
    {
        "hstu": "hstu:Hstu",
        "sasrec": "sasrec:SasRec",
        "two-tower": "two_tower:TwoTower",
        "tdm": "tdm.model:Tdm",
        "hllm": "hllm:Hllm",
        "llm-id": "llm_id:LlmId",
    },
)
RANKERS = Registry(
    "ranker.model",
    _MODELS,
    "ranker:Ranker",
    {
        "dlrm": "dlrm:DlrmRanker",
        "hstu": "hstu_ranker:HstuRanker",
    },
)


class Split(Section):
    AUTOMATIC = ("method",)

    method: Literal["last-basket", "last-item", "time"] | None = None
    """How validation and test events are held out. `last-basket` takes each user's last two
    baskets, `last-item` their last two events, and `time` the end of the log. Automatic: `time` if
    the log moves fast, as news does, or has over 4 million events, and otherwise `last-basket`."""
    share: Annotated[float, Field(gt=0, lt=0.5)] = 0.1
    """With the `time` split, the share of all events for the test, and again for validation."""


class Events(Section):
    KEPT = AUTOMATIC = ("targets", "seen")

    targets: list[str] | None = None
    """The event types to predict. Automatic: the purchases, or all types if there are none."""
    seen: list[str] | None = None
    """The event types whose items `exclude_seen` leaves out. Automatic: the same as `targets`."""
    days: Count | None = None
    """Keep only the events of this many days, counted back from the newest. Without it, all are
    kept."""


class Loss(Section):
    AUTOMATIC = ("temperature",)

    kind: Literal["softmax", "hinge"] = "softmax"
    """The loss over cosine scores. `hinge` is max(0, margin - positive + negative), averaged over
    each position's negatives, which must be sampled."""
    temperature: Annotated[float, Field(ge=1e-6, le=1000)] | None = None
    """The softmax temperature. Automatic: 0.1 * sparsity^0.25, and at least 0.05. Sparsity is 12
    divided by the mean events per item, and at most 1."""
    margin: Factor = 0.1
    """The margin of the hinge loss."""
    negatives: Literal["full", "shared", "per-position", "in-batch"] | None = None
    """`full` is the whole catalogue, `shared` one sample for each batch, `per-position` a sample
    for each position, and `in-batch` the batch's other targets. Automatic: `full` up to 20,000
    items (500,000 on a GPU) and otherwise `shared`, but `in-batch` for two towers and a fine-tuned
    text encoder."""
    count: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    """How many negatives to sample. Automatic: 2,048 shared, 128 per position, or 1,024 in
    batch."""
    popularity_power: Annotated[float, Field(ge=0, le=10)] = 0.0
    """Sample negatives in proportion to (events + 1) to this power. Weighted and in-batch samples
    get the logQ correction."""
    hard_count: Annotated[int, Field(ge=0, le=10_000)] = 0
    """Hard negatives for each position, on top of the sampled ones. Each epoch mines them from the
    50 best-scored items that the user never chose."""
    hard_file: str | None = None
    """A file of user and item pairs to take the hard negatives from. It needs `hard_count`."""
    skip_seen: bool = True
    """With `exclude_seen` and `full` negatives, leave the user's last 1,000 items out of the
    softmax. The model may then rank them first in a request that does not exclude them."""

    @model_validator(mode="after")
    def _fit_together(self) -> Loss:
        if self.negatives == "full" and self.needs_sampling:
            raise ValueError(
                "the hinge, hard negatives and popularity_power need sampled negatives"
            )
        if self.hard_file and not self.hard_count:
            raise ValueError("hard_file needs hard_count, the number to draw for each position")
        return self

    @property
    def needs_sampling(self) -> bool:
        return self.kind == "hinge" or bool(self.hard_count or self.popularity_power)


class Retrieval(ModelSettings):
    REGISTRY = ENCODERS
    KEPT: ClassVar[tuple[str, ...]] = (
        "model",
        "width",
        "blocks",
        "heads",
        "max_length",
        "time_bias",
    )
    AUTOMATIC: ClassVar[tuple[str, ...]] = ("max_length", "dropout")
    BY_CONTENT: ClassVar[bool] = False
    """Whether the model can retrieve an item that has no events, and so gets items' words too."""
    MOST_DROPOUT: ClassVar[float] = 0.5

    model: str = "hstu"
    """The retrieval model: `hstu`, `sasrec`, `two-tower`, `tdm`, `hllm`, `llm-id`, or your own as
    `package.module:Class`."""
    epochs: Count | None = None
    """Passes over the training events. Automatic: `effort` * 16 * (100,000 / events)^0.12 / (basket
    size)^0.4, and at least 3. With `channels`, a log of over 300,000 events gets (300,000 /
    events)^0.45 of those. More than 100,000 need `minutes` or `max_steps`."""
    width: Width = 64
    """The size of the embeddings. It must be a multiple of `heads`."""
    blocks: Depth = 2
    """The number of attention blocks."""
    heads: Depth = 1
    """The number of attention heads in a block."""
    max_length: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    """How many of a user's latest events the model reads. Counts and `exclude_seen` use the whole
    history. Automatic: the 99th percentile of history lengths, from 50 to 200, or to 64 if baskets
    average over 4 items."""
    dropout: Share | None = None
    """The dropout rate. Automatic: 0.5 (0.35 for SASRec) * sparsity^0.4, and at least 0.1. Sparsity
    is 12 divided by the mean events per item, and at most 1."""
    start: Literal["svd", "random"] = "svd"
    """How item embeddings are initialised: from an SVD of which items occur together, or at random.
    Two towers do not use it."""
    time_bias: bool = True
    """Use the events' times, if the log has them. HSTU gets its time channel or bias, and HSTU and
    `llm-id` get an embedding of the wait after each event."""
    time_dropout: Share = 0.15
    """The share of histories that are trained without times, since requests may come without
    them."""
    same_basket: Share = 0.3
    """The share of positions that learn to predict the rest of their own basket instead of the next
    one."""
    window_cuts: Share = 0.5
    """The share of training windows over 32 events long that each epoch cuts in two."""
    stochastic_length: Annotated[float, Field(gt=0, le=2)] = 2.0
    """HSTU's stochastic length, alpha: most longer windows are cut to `max_length`^(alpha / 2). The
    value 2 turns it off."""
    batch_events: Count | None = None
    """Events in a batch, over all processes. Automatic: the number of events / 150, from 128 to
    2,048 (4,096 on a GPU)."""
    effort: Factor = 1.0
    """Multiplies the automatic number of epochs."""
    stop_early: bool | None = None
    """After a fifth of the schedule, stop if the last three validations gained under 0.5%, or if
    there is a ranker and retrieval scores under 90% of the item-to-item counts. Automatic: true for
    a log of 50,000 events or more, unless you set `epochs`."""
    replay: NotNegative = 1.0
    """In a warm start, how many old events each epoch revisits. It is a multiple of the events in
    windows that have new ones, or of 12 batches if that is more."""
    loss: Loss = Loss()

    @property
    def items_are_costly(self) -> bool:
        """Whether a step should encode no item beyond those of its batch."""
        return False

    def epoch_share(self, events: int) -> float:
        """Of the automatic number of epochs, for a model that needs fewer."""
        return 1.0

    def settled(self, data: Any) -> Retrieval:
        """With what a new model's own settings leave to the training events filled in."""
        return self

    def memory_needs(self) -> dict[str, int]:
        return {"retrieval.width": WEIGHT_BYTES * 4 * self.width**2}

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Retrieval:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} is not a multiple of heads {self.heads}")
        return self


class Ranking(ModelSettings):
    REGISTRY = RANKERS
    KEPT = ("model", "width", "hidden")

    model: str = "dlrm"
    """The ranker: `dlrm`, `hstu`, which scores all candidates in one pass over the history, or your
    own as `package.module:Class`."""
    epochs: Count | None = None
    """Passes over the ranker's candidate lists. Automatic: 4."""
    width: Width = 16
    """The size of the embeddings."""
    hidden: Annotated[int, Field(ge=2, le=16_384)] = 64
    """The hidden size of the MLPs."""
    dropout: Share = 0.5
    """The dropout rate. DLRM drops whole attributes."""
    learning_rate: Factor = 4e-3
    weight_decay: FactorOrZero = 0.1
    batch_lists: Count = 32
    """Candidate lists in a batch."""
    max_users: Count = 10_000
    """The most validation requests to learn from. Only those with a hit among their candidates
    count, and up to four times as many are tried."""
    keep: Literal["if-better", "always"] = "if-better"
    """`if-better` keeps the ranker only if it beats retrieval on validation. `always` keeps it
    anyway, and serves the models even if a baseline is better."""

    def memory_needs(self) -> dict[str, int]:
        return {"ranker.width": WEIGHT_BYTES * self.width**2}


class Recipe(Section):
    model_config = Section.model_config | {"validate_default": True}
    AUTOMATIC = ("exclude_seen",)

    retrieval: SerializeAsAny[Retrieval] = Retrieval()
    ranker: SerializeAsAny[Ranking] | None = Ranking()
    """The second stage. `null` leaves it out, and `{}` adds one to a recipe that has none."""
    serve: Literal["best", "models", "popular", "recently-viewed", "buy-again", "transitions"] = (
        "best"
    )
    """What the release serves. `best` is the models if they beat the baselines on validation, and
    otherwise the best baseline. `models` is always the models. With a baseline's name, no model is
    trained."""
    candidates: Annotated[int, Field(ge=1, le=1000)] = 200
    """How many items the ranker orders for each request."""
    split: Split = Split()
    events: Events = Events()
    exclude_seen: bool | None = None
    """Whether lists leave out the user's own items, unless a request says otherwise. Automatic:
    true if under 2% of events repeat an item from an earlier basket."""
    refit: bool = True
    """After the test, also train on the test events. With false, serving reproduces the test."""
    seed: Seed = 0
    """The random seed."""
    device: Device | None = None
    """Where to train: `cpu`, `cuda` or `cuda:N`. Automatic: `cuda` if there is a GPU."""
    precision: Precision | Literal["auto"] = "auto"
    """The number format for training; evaluation and export always use float32. `tf32` needs a GPU.
    `auto` trains HSTU and the DLRM ranker in `bf16` if the hardware supports it and the log has
    50,000 events or more."""

    @field_validator("retrieval", "ranker", mode="before")
    @classmethod
    def _by_model(cls, value: Any, info: ValidationInfo) -> Any:
        kind = Retrieval if info.field_name == "retrieval" else Ranking
        # A default stands for the default model's own settings.
        given = value.model_dump(exclude_unset=True) if type(value) is kind else value
        return kind.of(given, info.context or ())

    def model_names(self) -> list[str]:
        return [part.model for part in (self.retrieval, self.ranker) if part]

    def memory_needs(self) -> dict[str, int]:
        return self.retrieval.memory_needs() | (self.ranker.memory_needs() if self.ranker else {})


def _alone(model: str, **settings: Any) -> dict[str, Any]:
    return {"ranker": None, "serve": "models", "retrieval": {"model": model, **settings}}


# Each retrieval model is a recipe too, and some have better settings for standing alone.
RECIPES: dict[str, dict[str, Any]] = {"default": {}} | {n: _alone(n) for n in ENCODERS.built_in}
RECIPES |= {
    "hstu": _alone("hstu", effort=1.5),
    "hstu-large": _alone("hstu", blocks=8, heads=2, learning_rate=6e-3, effort=1.5),
    "sasrec": _alone("sasrec", heads=2),
    "hllm": _alone("hllm", effort=1.5),
    "llm-id": _alone("llm-id", heads=2),
}
# A baseline's models are never trained. They only hold the item vectors that `similar` reads.
RECIPES |= {name: _alone("hstu", blocks=1) | {"serve": name} for name in BASELINES}
