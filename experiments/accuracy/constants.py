"""The frameworks' fitted constants: factors on the profile's prices of the parts of a step."""

import math
import statistics
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from experiments.accuracy.frameworks import Name, framework_of
from experiments.accuracy.runs import Setup
from piper.errors import InputError
from piper.inputs.text import read_text

STORED = Path(__file__).with_name("constants.json")
NAMES: tuple[Name, ...] = get_args(Name)

_PURPOSES = ("tp", "ep", "pp", "reduce", "gather", "step")
_WITHIN, _ACROSS = ([f"{p} {span}" for p in _PURPOSES] for span in ("within", "across"))
_MATMULS = ("matmul", "grouped_matmul", "attention")
_SCALES: dict[Name, Collection[str]] = {
    "matmul": ("matmul", "grouped_matmul"),
    "grouped_matmul": ("grouped_matmul",),
    "memory": ("memory", "scores"),
    "unfused_attention": ("scores",),
    "attention_a100": ("attention",),
    "attention_later": ("attention",),
    "slowest_device": _MATMULS,
    "optimizer": ("optimizer",),
    "host": ("forward", "backward"),
    "backward_host": ("backward",),
    "collective_host": ("launch",),
    "within_node": _WITHIN,
    "across_nodes": _ACROSS,
    "weight_gather": ("gather across",),
    "interference": ("interference",),
}
PARTS = tuple(dict.fromkeys(part for parts in _SCALES.values() for part in parts))
# The profile prices generated code. Modules and autograd take longer to reach each launch.
_ASSUMED = {"host": 3.0}

Factor = Annotated[float, Field(ge=1e-3, le=1e3)]


class Constants(BaseModel):
    """The file of constants."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Literal[1] = 1
    frameworks: dict[str, Annotated[dict[Name, Factor], Field(max_length=8)]]

    def factors(self, setup: Setup, own: bool = True) -> dict[str, float]:
        """The factor on each part of the run's step: its framework's `own`, or the defaults."""
        name = framework_of(setup.framework).name
        values = self.defaults_for(name) | (self.frameworks.get(name, {}) if own else {})
        return {
            part: math.prod(values[name] ** power for name, power in powers.items())
            for part, powers in powers_of(setup).items()
        }

    def defaults_for(self, framework: str) -> dict[Name, float]:
        """The median of the assumed value and the other frameworks', where several have one."""
        defaults = {}
        for name in NAMES:
            others = [
                own[name] for f, own in self.frameworks.items() if f != framework and name in own
            ]
            assumed = _ASSUMED.get(name, 1.0)
            logs = [math.log(value) for value in (assumed, *others)]
            defaults[name] = math.exp(statistics.median(logs)) if len(others) > 1 else assumed
        return defaults


def powers_of(setup: Setup) -> dict[str, Mapping[Name, float]]:
    """For each part, the constants that scale it, and the power to which each is raised."""
    on_a100 = "a100" in setup.gpu or "a800" in setup.gpu
    # The more nodes a job has, the surer it is to hold one of the slowest.
    special: dict[Name, float] = {"slowest_device": 1 - 1 / setup.nodes}
    special |= {"attention_a100": on_a100, "attention_later": not on_a100}
    return {
        part: {name: special.get(name, 1.0) for name in NAMES if part in _SCALES[name]}
        for part in PARTS
    }


def read_constants(path: Path) -> Constants:
    try:
        return Constants.model_validate_json(read_text(path, "file of constants", 1))
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise InputError(f"{path}{', ' * bool(place)}{place}: {fault['msg']}.") from None
