"""`Strategy`: the usual ways to train in parallel, in a few fields."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    ValidationError,
    field_validator,
    model_validator,
)

from piper.directives.fields import MAX_MICROBATCHES, Count, Sms, Stream
from piper.errors import InputError, suggest
from piper.inputs.text import shown
from piper.ir.choices import ContextExchange, Offloaded, RemadeOps
from piper.ir.mesh import DEFAULT_ORDER, ORDERS, Mesh
from piper.schedules.declaration import Declared, has_replicas
from piper.schedules.families import FAMILIES, schedule_file

Recomputation = Literal["none", "selective", "full"]
Module = Literal["attention", "mlp", "experts"]
_Natural = Annotated[StrictInt, Field(ge=0)]
_SCHEDULES = tuple(dict.fromkeys(("1f1b", "interleaved_1f1b", *FAMILIES, "auto")))
# What makes a strategy with just one of these fields valid.
_NEEDS: dict[str, dict[str, Any]] = {
    "in_flight": {"schedule": "auto"},
    "offload_layers": {"offload": ["activations"]},
    "recompute_layers": {"recompute": "full"},
    "recompute_every": {"recompute": "full"},
}


class Strategy(BaseModel):
    """How to spread a model over `pp * dp * cp * tp` devices.

    `docs/reference/strategy.md` explains each field. Its effect is in `piper.schedules.expand`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    pp: Annotated[Count, Declared("Pipeline-parallel degree.", int, ordered=True, major=True)] = 1
    dp: Annotated[Count, Declared("Data-parallel degree.", int, major=True)] = 1
    tp: Annotated[Count, Declared("Tensor-parallel degree.", int, ordered=True, major=True)] = 1
    cp: Annotated[Count, Declared("Context-parallel degree.", int, ordered=True, major=True)] = 1
    ep: Annotated[
        Count,
        Declared(
            "Expert-parallel degree, carved out of dp × cp × tp.", int, ordered=True, major=True
        ),
    ] = 1
    etp: Annotated[
        Count | None,
        Declared(
            "Tensor-parallel degree inside an expert. By default tp, or 1 if ep is above 1.",
            int,
            choices=(None, 1, 2, 4, 8),
            ordered=True,
        ),
    ] = None
    ep_per_node: Annotated[
        Count | None,
        Declared(
            "Devices of an expert group on one node. A token then crosses to each node once.",
            int,
            matters=lambda s: s["ep"] > 1,
            choices=(None,),
        ),
    ] = None
    cp_exchange: Annotated[
        ContextExchange,
        Declared(
            "ring, all_gather or all_to_all.",
            str,
            matters=lambda s: s["cp"] > 1,
            choices=get_args(ContextExchange),
        ),
    ] = "ring"
    schedule: Annotated[
        str | Callable[..., Any],
        Declared(
            "Pipeline schedule, such as 1f1b, dualpipev, auto or file.py:function.",
            str,
            label=lambda schedule: getattr(schedule, "__name__", None) or Path(str(schedule)).name,
            matters=lambda s: s["pp"] > 1,
            choices=_SCHEDULES,
            major=True,
        ),
    ] = "1f1b"
    virtual_stages: Annotated[
        Count | None,
        Declared(
            "Stages on each device.",
            int,
            matters=lambda s: s["pp"] > 1,
            choices=(None, 1, 2, 3, 4, 6, 8),
            ordered=True,
            major=True,
        ),
    ] = None
    microbatches: Annotated[
        Count,
        Field(le=MAX_MICROBATCHES),
        Declared("Microbatches for each replica and step.", int, major=True),
    ] = 1
    in_flight: Annotated[
        Annotated[float, Field(ge=1, le=MAX_MICROBATCHES, strict=True)] | None,
        Declared(
            "For auto: microbatches whose activations a device keeps.",
            float,
            matters=lambda s: s["schedule"] == "auto",
        ),
    ] = None
    zero: Annotated[
        _Natural,
        Field(le=3),
        Declared(
            "ZeRO level, 0 to 3.",
            int,
            matters=has_replicas,
            choices=(0, 1, 2, 3),
            major=True,
        ),
    ] = 0
    dp_shard: Annotated[
        Count | None,
        Declared(
            "Replicas that share one set of ZeRO's shards. By default all.",
            int,
            matters=lambda s: s["dp"] > 1 and s["zero"] > 0,
            choices=(None, *(2**n for n in range(9, -1, -1))),
        ),
    ] = None
    recompute: Annotated[
        Recomputation | tuple[Recomputation, ...],
        Declared("none, selective or full.", str, choices=get_args(Recomputation), major=True),
    ] = "none"
    recompute_layers: Annotated[
        _Natural | None, Declared("Recompute only so many of each stage's first layers.", int)
    ] = None
    recompute_every: Annotated[Count, Declared("Recompute only every so many layers.", int)] = 1
    recompute_modules: Annotated[
        tuple[Literal[Module, RemadeOps], ...],
        Declared(
            "What every layer recomputes besides, such as norm,activation or mlp.",
            list[str],
            choices=((), ("norm", "activation"), ("mlp",)),
        ),
    ] = ()
    offload: Annotated[
        tuple[Offloaded, ...],
        Declared(
            "What to keep in main memory: optimizer, activations or both.",
            list[str],
            choices=((), ("optimizer",), ("activations",), ("optimizer", "activations")),
        ),
    ] = ()
    offload_layers: Annotated[
        _Natural | None,
        Declared("Offload the activations of only so many of each stage's first layers.", int),
    ] = None
    sequence_parallel: Annotated[
        StrictBool,
        Declared(
            "Shard the sequence between tensor-parallel regions.",
            bool,
            matters=lambda s: s["tp"] > 1,
            choices=(False, True),
        ),
    ] = False
    bucket_mib: Annotated[
        Annotated[float, Field(gt=0, le=1 << 30, strict=True)] | None,
        Declared(
            "Size of a gradient bucket.",
            float,
            matters=has_replicas,
            choices=(None, 0.25, 1, 4, 16, 64, 256, 1024, 4096),
        ),
    ] = None
    streams: Annotated[
        dict[Literal["pp", "reduce", "gather", "ep", "tp", "cp", "offload"], Stream],
        Declared("The stream of each kind of communication."),
    ] = {}
    stage_layers: Annotated[tuple[_Natural, ...] | None, Declared("Layers in each stage.")] = None
    mesh_order: Annotated[
        tuple[str, ...], Declared("The mesh's axes, the innermost first.", choices=ORDERS)
    ] = DEFAULT_ORDER
    prefetch: Annotated[
        _Natural,
        Declared(
            "Under ZeRO-3, how many buckets are gathered ahead.",
            matters=lambda s: has_replicas(s) and s["zero"] == 3,
            choices=(1, 2, 0, 4),
        ),
    ] = 1
    reshard: Annotated[
        Literal["pass", "microbatch", "step"],
        Declared(
            "When ZeRO frees gathered weights and whole gradients.",
            matters=lambda s: has_replicas(s) and s["zero"] >= 2,
            choices=("pass", "microbatch", "step"),
        ),
    ] = "pass"
    reserved_sms: Annotated[
        Sms,
        Declared(
            "SMs that matmuls leave to communication.",
            int,
            matters=lambda s: s["pp"] > 1 or has_replicas(s),
            choices=(0, 4, 8, 16),
            ordered=True,
        ),
    ] = 0
    compile: Annotated[StrictBool, Declared("Have Inductor fuse element-wise ops.", major=True)] = (
        False
    )
    directives: Annotated[
        str | None, Declared("A directive file.", str, label=lambda path: str(shown(Path(path))))
    ] = None

    def __init__(self, **fields: Any) -> None:
        for name in fields.keys() - type(self).model_fields.keys():
            raise InputError(
                f"A strategy has no field '{name}'. {suggest(name, type(self).model_fields)}"
            )
        try:
            super().__init__(**fields)
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            message = fault["msg"].removeprefix("Value error, ")
            raise InputError(f"Strategy field {name} = {fields[name]!r}: {message}.") from None

    @field_validator("directives", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("offload", "recompute_modules", mode="before")
    @classmethod
    def _text_as_list(cls, value: Any) -> Any:
        """A flag gives a list with commas, and may be repeated."""
        if isinstance(value, list) and all(isinstance(each, str) for each in value):
            value = ",".join(value)
        names = value.replace(",", " ").split() if isinstance(value, str) else value
        return () if names == ["none"] else names

    @field_validator("reshard", mode="before")
    @classmethod
    def _reshard_as_switch(cls, value: Any) -> Any:
        return ("pass" if value else "step") if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        is_named = isinstance(self.schedule, str) and not schedule_file(self.schedule)
        if is_named and self.schedule not in _SCHEDULES:
            fix = suggest(str(self.schedule), _SCHEDULES)
            if str(self.schedule).endswith(".py"):
                fix = "Name the builder too: file.py:function."
            raise InputError(f"There is no schedule '{self.schedule}'. {fix}")
        if self.in_flight is not None and self.schedule != "auto":
            raise InputError(
                "in_flight caps the memory of schedule = 'auto' alone. Set that schedule, or leave "
                "in_flight out."
            )
        if self.offload_layers is not None and "activations" not in self.offload:
            raise InputError(
                "offload_layers says how many layers offload their activations. Add activations "
                "to offload, or leave offload_layers out."
            )
        some = self.recompute_layers is not None or self.recompute_every > 1
        if some and self.recompute == "none":
            raise InputError(
                "recompute_layers and recompute_every say which layers recompute. Set recompute "
                "to selective or full, or leave them out."
            )
        self.mesh.check(degrees=self.directives is None)
        return self

    @classmethod
    def checked(cls, name: str, value: Any) -> Any:
        """One field's value. Whether it goes with the others shows once all are chosen."""
        # With a directive file, one degree is not compared with another.
        return getattr(cls(**{"directives": "any", **_NEEDS.get(name, {}), name: value}), name)

    def idle_fields(self) -> list[str]:
        """The fields that are not at their defaults, but have no effect beside the others."""
        return [
            name
            for name, declared in self.declarations().items()
            if getattr(self, name) != type(self).model_fields[name].default
            and not (self.directives or declared.major or declared.matters(dict(self)))
        ]

    @classmethod
    def declarations(cls) -> dict[str, Declared]:
        return {
            name: next(each for each in field.metadata if isinstance(each, Declared))
            for name, field in cls.model_fields.items()
        }

    @property
    def mesh(self) -> Mesh:
        return Mesh.of(vars(self))

    @property
    def devices(self) -> int:
        return self.mesh.devices

    def with_schedule(self, schedule: str | Callable[..., Any], **fields: Any) -> Self:
        """A copy with another schedule, less the fields that qualified the old one."""
        reset = {"schedule": schedule, "virtual_stages": None, "in_flight": None}
        return self.model_copy(update=reset | fields)

    def as_dict(self) -> dict[str, Any]:
        """The fields that have a value, as JSON and TOML hold them."""
        fields = {name: value for name, value in self if value is not None}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in fields.items()}

    def terms(self) -> list[str]:
        """The fields that are not at their defaults, for tables: "pp=4", "microbatches=64"."""
        terms = []
        for name, declared in self.declarations().items():
            value = getattr(self, name)
            is_pipeline = name == "schedule" and self.pp > 1 and not self.directives
            if is_pipeline or value != type(self).model_fields[name].default:
                terms.append(f"{name}={declared.label(value)}")
        return terms or ["one device"]

    def __str__(self) -> str:
        return " ".join(self.terms())

    def __hash__(self) -> int:
        return hash(repr({**self.as_dict(), "streams": sorted(self.streams.items())}))
