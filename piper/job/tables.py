"""The tables of a job file. Field names are the keys of the file, so none may change."""

import math
import re
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from piper.frameworks.catalogue import PIPER, Framework, framework_of

VERSION = 1
LOCAL = "local"
BYTES = "bytes"

Dtype = Literal["fp32", "bf16", "fp16", "fp64", "fp8", "fp8_row", "fp8_block", "mxfp8", "nvfp4"]
Name = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
Count = Annotated[int, Field(ge=1, le=2**24)]
Names = Name | Annotated[list[Name], Field(min_length=1)]
Steps = Annotated[int, Field(ge=1, le=2**53)]
Whole = Annotated[int, Field(ge=0, le=2**53)]
Positive = Annotated[float, Field(gt=0, le=1e9)]
Amount = Annotated[float, Field(ge=0, le=1e9)]
Share = Annotated[float, Field(ge=0, lt=1)]

_TORCH_LR = 1e-3
_COUNT = re.compile(r"(\d{1,3}(?:,\d{3}){2,6}|\d{0,20}\.?\d{1,20}(?:e\+?\d\d?)?) ?([kmbgt]?)")
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}

# For each optimizer: its class, and the keys of [train] that it takes.
OPTIMIZERS = {
    "adamw": ("AdamW", ("lr", "weight_decay", "betas", "eps")),
    "adam": ("Adam", ("lr", "weight_decay", "betas", "eps")),
    "sgd": ("SGD", ("lr", "weight_decay", "momentum")),
    "muon": ("Muon", ("lr", "weight_decay", "momentum", "betas", "eps")),
}


def function_in(name: str) -> tuple[str, str] | None:
    """The two parts of a name of the form `file.py:function`."""
    file, colon, function = name.rpartition(":")
    return (file, function) if colon and file.endswith(".py") else None


def options_in(value: Any) -> Any:
    """A flag gives `name=value` pairs with commas. A name alone turns a switch on."""
    if not isinstance(value, str):
        return value
    pairs = (word.partition("=") for word in value.replace(",", " ").split())
    return {name.replace("-", "_"): text if sign else True for name, sign, text in pairs}


def count_in(value: Any) -> Any:
    """A whole number from "2T", "300B", "1.5e12" or "2,000,000"."""
    if not isinstance(value, str | float):
        return value
    found = _COUNT.fullmatch(str(value).strip().lower().replace("_", ""))
    number = found and Decimal(found[1].replace(",", "")) * _SUFFIXES[found[2]]
    if number is None or number != int(number):
        raise ValueError("it must be a whole number, such as 2T, 300B, 50M or 1.5e12")
    return int(number)


class JobTable(BaseModel):
    """Once a job is loaded, the paths in its tables are absolute."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class LoraTable(JobTable):
    """Without `alpha`, it is twice the rank. Without `targets`, they are all linear layers but the
    head and the routers."""

    rank: Annotated[int, Field(ge=1, le=4096)] = 8
    alpha: Positive | None = None
    targets: Names | None = None
    dropout: Share = 0.0
    merge: bool = False


class ModelTable(JobTable):
    model_config = ConfigDict(extra="allow")

    name: Name
    seq_len: Count | None = None
    dtype: Dtype | None = None
    weights: Name | None = None
    args: dict[str, Any] | None = None
    broadcast: list[str | int] | None = None
    lora: LoraTable | None = None

    @property
    def shape(self) -> dict[str, Any]:
        """The other keys, which change a preset or a Hugging Face configuration."""
        return dict(self.model_extra or {})

    @property
    def function(self) -> tuple[str, str] | None:
        return function_in(self.name)


class ClusterTable(JobTable):
    profile: Name = LOCAL
    devices: Annotated[int, Field(ge=1, le=2**20)] | None = None
    devices_per_node: Count | None = None
    memory_gib: Positive | None = None
    inter_node_gbps: Positive | None = None
    host_memory_gib: Positive | None = None
    nvlink_domain: Count | None = None
    intra_node_gbps: Positive | None = None
    devices_per_link: Count | None = None
    oversubscription: Annotated[float, Field(ge=1, le=1e3)] | None = None
    fabric: Literal["infiniband", "roce", "efa", "ethernet", "omni-path"] | None = None
    price_per_hour: Amount | None = None


class GroupTable(JobTable):
    """Settings for parameters whose names match, and that have at most `max_ndim` dimensions."""

    match: Names = "*"
    max_ndim: Whole | None = None
    lr: Amount | None = None
    weight_decay: Amount | None = None

    @property
    def patterns(self) -> list[str]:
        return [self.match] if isinstance(self.match, str) else self.match

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_dump(include={"lr", "weight_decay"}, exclude_none=True)


class TrainTable(JobTable):
    global_batch: Count | None = None
    steps: Annotated[int, Field(ge=1)] = 10
    tokens: Annotated[int, Field(ge=1, le=10**18)] | None = None
    epochs: Positive | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    framework: Name = PIPER
    framework_options: dict[str, Any] | None = None
    grad_dtype: Literal["fp32", "bf16"] | None = None
    expert_load: Annotated[float, Field(ge=1, le=2**20)] = 1.0

    data: Names | None = None
    data_args: dict[str, Any] | None = None
    shuffle: bool = True
    tokenizer: Name | None = None
    text_key: Name | Annotated[list[Name], Field(min_length=2, max_length=2)] = "text"
    packing: bool = False
    token_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None

    eval_data: Names | None = None
    eval_data_args: dict[str, Any] | None = None
    eval_every: Steps | None = None
    eval_batches: Steps | None = None

    optimizer: Literal["adamw", "adam", "sgd", "muon"] = "adamw"
    lr: Amount | None = None
    weight_decay: Amount | None = None
    betas: Annotated[list[Share], Field(min_length=2, max_length=2)] | None = None
    eps: Amount | None = None
    momentum: Amount | None = None
    clip_norm: Positive | None = None
    groups: list[GroupTable] | None = None

    warmup_steps: Whole = 0
    lr_decay: Literal["none", "linear", "cosine"] = "none"
    decay_until: Steps | None = None
    min_lr: Amount | None = None

    checkpoint_every: Steps | None = None
    checkpoint_minutes: Amount | None = None
    checkpoint_dir: Name | None = None
    keep_checkpoints: Count = 3
    max_restarts: Whole = 3
    max_skipped_steps: Whole | None = None
    timeout: Positive | None = None

    log_to: list[Literal["tensorboard", "wandb"]] | None = None
    export_dtype: Literal["fp32", "bf16", "fp16"] | None = None

    @field_validator("log_to", mode="before")
    @classmethod
    def _text_as_list(cls, value: Any) -> Any:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("framework_options", mode="before")
    @classmethod
    def _text_as_table(cls, value: Any) -> Any:
        return options_in(value)

    @field_validator("tokens", mode="before")
    @classmethod
    def _as_people_count(cls, value: Any) -> Any:
        return count_in(value)

    @property
    def other_framework(self) -> Framework | None:
        return framework_of(self.framework, self.framework_options)

    @property
    def base_lr(self) -> float:
        return _TORCH_LR if self.lr is None else self.lr

    def lr_factor(self, done: int) -> float:
        """What the learning rates are multiplied by, in the step that follows `done` others."""
        if done < self.warmup_steps:
            return (done + 1) / self.warmup_steps
        if self.lr_decay == "none":
            return 1.0
        span = max(1, (self.decay_until or self.steps) - self.warmup_steps)
        left = max(0.0, 1 - (done - self.warmup_steps) / span)
        if self.lr_decay == "cosine":
            left = (1 - math.cos(math.pi * left)) / 2
        floor = self.min_lr / self.base_lr if self.min_lr else 0.0
        return floor + (1 - floor) * left

    @property
    def optimizer_settings(self) -> dict[str, Any]:
        """Those that were given. The rest are left to torch."""
        keys = {key for _, taken in OPTIMIZERS.values() for key in taken}
        given = self.model_dump(include=keys, exclude_none=True)
        return {key: tuple(v) if isinstance(v, list) else v for key, v in given.items()}

    @property
    def conditions(self) -> dict[str, Any]:
        """What a simulation of the job assumes."""
        return {
            "expert_load": self.expert_load,
            "optimizer_states": self.optimizer_states,
            "framework": self.other_framework,
        }

    @property
    def optimizer_states(self) -> int:
        """How many tensors the optimizer keeps for each weight."""
        return int(bool(self.momentum)) if self.optimizer == "sgd" else 2
