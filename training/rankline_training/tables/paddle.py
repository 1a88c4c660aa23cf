"""Reads the table settings of PaddlePaddle's PSLib. Which keys count depends on the accessor."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from rankline_contract.errors import ConfigError

from ..config.base import Count, NotNegative, Positive, Share

OLDEST = 65_535  # Ages are 16 bits, and stop here.

_Fraction = Annotated[float, Field(ge=0, le=1)]
_Decay = Annotated[float, Field(gt=0, le=1)]
_Days = Annotated[int, Field(ge=0)]
_Optimizer = Literal["naive", "adagrad", "std_adagrad", "adam"]
_Accessor = Literal[
    "DownpourCtrAccessor",
    "DownpourCtrDoubleAccessor",
    "DownpourFeatureValueAccessor",
    "DownpourUnitAccessor",
    "DownpourDoubleUnitAccessor",
    "DownpourCtrDymfAccessor",
    "DownpourSparseValueAccessor",
]
_RULE_PER_PART = ("DownpourUnitAccessor", "DownpourDoubleUnitAccessor", "DownpourCtrDymfAccessor")
_PLAIN = "DownpourSparseValueAccessor"

_RULE = {
    "optimizer": _Optimizer,
    "learning_rate": NotNegative,
    "initial_g2sum": Positive,
    "initial_range": NotNegative,
    "weight_bounds": tuple[float, float],
    "beta1_decay_rate": Share,
    "beta2_decay_rate": Share,
}
_LIFE_CYCLE = {
    "embedx_threshold": NotNegative,
    "nonclk_coeff": NotNegative,
    "click_coeff": NotNegative,
    "show_click_decay_rate": _Fraction,
    "delete_threshold": NotNegative,
    "delete_after_unseen_days": _Days,
    "base_threshold": NotNegative,
    "delta_threshold": NotNegative,
    "delta_keep_days": _Days,
}
_NO_THRESHOLDS: dict[str, Any] = {
    **{name: 0.0 for name in _LIFE_CYCLE if name.endswith("threshold")},
    **{name: OLDEST for name in _LIFE_CYCLE if name.endswith("days")},
}
_TYPES: dict[str, Any] = {
    **{
        f"{part}sparse_{name}": kind
        for part in ("", "embed_", "embedx_")
        for name, kind in _RULE.items()
    },
    **{f"sparse_{name}": kind for name, kind in _LIFE_CYCLE.items()},
    **{f"{table}_compress_in_save": bool for table in ("sparse", "dense", "datanorm")},
    **{f"{table}_table_class": Literal["DownpourDenseTable"] for table in ("dense", "datanorm")},
    "dense_accessor_class": Literal["DownpourDenseValueAccessor"],
    "datanorm_accessor_class": Literal["DownpourDenseValueAccessor"],
    "sparse_table_class": Literal["DownpourSparseTable", "DownpourSparseSSDTable"],
    "sparse_accessor_class": _Accessor,
    "sparse_ada_epsilon": Positive,
    "sparse_shard_num": Annotated[int, Field(ge=1, le=65_536)],
    "sparse_embedx_dim": Count,
    "sparse_ssd_unseenday_threshold": _Days,
    "sparse_enable_cache": bool,
    "sparse_cache_rate": _Fraction,
    "sparse_cache_file_num": Count,
    "sparse_converter": str,
    "sparse_deconverter": str,
    "dense_optimizer": Literal["adam", "naive"],
    "dense_learning_rate": NotNegative,
    "dense_naive_lr": NotNegative,
    "dense_ada_decay": _Fraction,
    "dense_mom_decay": Share,
    "dense_ada_epsilon": Positive,
    "dense_avg_decay": _Fraction,
    "datanorm_operation": Literal["summary"],
    "datanorm_decay_rate": _Decay,
    "window": Count,
    "a_sync": bool,
    "launch_barrier": bool,
    "use_ps_gpu": bool,
    "nodeid_slot": int,
    "feature_learning_rate": float,
}
_NEVER_USED = {
    key: reason
    for reason, keys in {
        "saves are binary, and converters are never run": "sparse_converter sparse_deconverter",
        "dense weights are saved with the model": "dense_compress_in_save "
        "datanorm_compress_in_save",
        "there is only this one": "dense_table_class dense_accessor_class datanorm_table_class "
        "datanorm_accessor_class datanorm_operation",
        "no average of the weights is kept": "dense_avg_decay",
        "the first-order weight starts at 0": "embed_sparse_initial_range",
        "it is an option of Paddle's launcher": "a_sync launch_barrier use_ps_gpu",
        "it is for graph learning": "nodeid_slot feature_learning_rate",
    }.items()
    for key in keys.split()
}


def read_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `TableConfig`, with a dict of fields for each of its parts."""
    if not isinstance(settings, Mapping):
        raise ConfigError("Table settings go by name, such as `sparse_embedx_dim: 16`.")
    given = _Given({key: _checked(key, value) for key, value in settings.items()})
    accessor = given.take("sparse_accessor_class", "DownpourCtrAccessor")
    fields = given.group("sparse_", "embedx_dim", "shard_num", "compress_in_save", "enable_cache")
    fields |= given.group("", "datanorm_decay_rate", "window")
    fields |= _NO_THRESHOLDS if accessor == _PLAIN else given.group("sparse_", *_LIFE_CYCLE)
    fields["embed"], fields["embedx"] = _rules(given, accessor)
    fields["disk_tier"] = given.take("sparse_table_class", "") == "DownpourSparseSSDTable"
    if not fields["disk_tier"]:
        given.ignore("only DownpourSparseSSDTable has a disk", "sparse_ssd_unseenday_threshold")
    if not fields.get("enable_cache", True):
        given.ignore("sparse_enable_cache is off", "sparse_cache_rate", "sparse_cache_file_num")
    fields |= given.group("sparse_", "ssd_unseenday_threshold", "cache_rate", "cache_file_num")
    fields["dense"] = _dense(given)
    for key in list(given.left):
        given.ignore(_NEVER_USED.get(key, f"{accessor} does not read it{_hint(key)}"), key)
    return fields | {"notes": tuple(given.notes)}


class _Given:
    """Settings are taken out as they are used, so whatever is left has no effect."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.left = settings
        self.notes: list[str] = []

    def take(self, key: str, default: Any) -> Any:
        return self.left.pop(key, default)

    def group(self, prefix: str, *names: str) -> dict[str, Any]:
        return {name: self.left.pop(prefix + name) for name in names if prefix + name in self.left}

    def ignore(self, reason: str, *keys: str) -> None:
        self.notes += [f"{key} has no effect: {reason}." for key in self.group("", *keys)]


def _rules(given: _Given, accessor: str) -> tuple[dict[str, Any], dict[str, Any]]:
    if accessor in _RULE_PER_PART:
        given.ignore(_NEVER_USED["embed_sparse_initial_range"], "embed_sparse_initial_range")
        embed, embedx = (
            _rule(given, prefix, given.take(f"{prefix}optimizer", "adagrad"))
            for prefix in ("embed_sparse_", "embedx_sparse_")
        )
        return embed, embedx
    if accessor == _PLAIN:
        frozen = {"optimizer": "naive", "learning_rate": 0.0}
        return frozen, _rule(given, "sparse_", given.take("sparse_optimizer", "adam"))
    given.ignore(
        f"{accessor} always uses adagrad; DownpourUnitAccessor has a rule for each part",
        "sparse_optimizer",
    )
    shared = _rule(given, "sparse_", "adagrad")
    return shared, shared


def _rule(given: _Given, prefix: str, optimizer: str) -> dict[str, Any]:
    fields = given.group(prefix, "learning_rate", "initial_range", "weight_bounds")
    adam = ("beta1_decay_rate", "beta2_decay_rate", "ada_epsilon")
    if optimizer == "adam":
        fields = {"learning_rate": 0.001} | fields | given.group(prefix, *adam)
    elif optimizer != "naive":
        fields |= given.group(prefix, "initial_g2sum")
    given.ignore(f"the rule is {optimizer}", *(prefix + name for name in (*adam, "initial_g2sum")))
    return {"optimizer": optimizer, **fields}


def _dense(given: _Given) -> dict[str, Any]:
    adam = ("learning_rate", "ada_decay", "mom_decay", "ada_epsilon")
    if given.take("dense_optimizer", "adam") == "adam":
        given.ignore("dense_optimizer is adam", "dense_naive_lr")
        return {"optimizer": "adam", **given.group("dense_", *adam)}
    given.ignore("dense_optimizer is naive", *(f"dense_{name}" for name in adam))
    return {"optimizer": "naive", "learning_rate": given.take("dense_naive_lr", 0.0002)}


def _hint(key: str) -> str:
    if key.startswith("embed"):
        return "; DownpourUnitAccessor has a rule for each part"
    return f"; set embed_{key} and embedx_{key}" if f"embedx_{key}" in _TYPES else ""


def _checked(key: Any, value: Any) -> Any:
    if key not in _TYPES:
        close = difflib.get_close_matches(str(key), _TYPES, 1)
        advice = f"Did you mean {close[0]}?" if close else "docs/reference/tables.md lists them."
        raise ConfigError(f"{key!r} is not a table setting. {advice}")
    if isinstance(value, bool) and _TYPES[key] is not bool:
        raise ConfigError(f"{key} cannot be {value!r}: it is not a switch.")
    try:
        adapter = TypeAdapter(_TYPES[key], config=ConfigDict(allow_inf_nan=False))
        checked = adapter.validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].replace("Input", "it")
        if key.endswith("weight_bounds"):
            reason = "it should be two numbers, such as [-10, 10]"
        raise ConfigError(f"{key} cannot be {value!r}: {reason}.") from None
    if key.endswith("weight_bounds") and checked[0] >= checked[1]:
        raise ConfigError(f"{key} cannot be {value!r}: put the lower bound first, as in [-10, 10].")
    return checked
