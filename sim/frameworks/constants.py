"""What is fitted for each family of frameworks: factors on the profile's prices, and errors."""

import functools
import math
import statistics
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

STORED = Path(__file__).with_name("fitted.json")

# docs/reference/frameworks.md gives their meanings.
Name = Literal[
    "matmul", "narrow_matmul", "many_scales", "memory", "expert_memory", "cast", "attention",
    "unfused_attention", "optimizer", "host", "backward_host", "expert_host", "collective_host",
    "within_node", "across_nodes", "parameter_latency", "hidden_tp", "deepep", "hybridep",
    "interference",
]  # fmt: skip
NAMES: tuple[Name, ...] = get_args(Name)
# A part of a step is known by the constants that scale it.
Part = tuple[Name, ...]

# The profile prices generated code. Modules and autograd take longer to reach each launch.
ASSUMED: dict[Name, float] = dict.fromkeys(NAMES, 1.0) | {
    "host": 3.0,
    "expert_host": 2.0,
    "hidden_tp": 0.3,
}

Factor = Annotated[float, Field(ge=1e-3, le=1e3)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Errors(_Section):
    """Of like runs whose model was left out of the fit: 80% took from `low` to `high` times their
    prediction. They ran `frameworks` on `profiles`, with at most `most_devices`."""

    low: Factor
    high: Factor
    layouts: int
    most_devices: int
    profiles: tuple[str, ...]
    frameworks: tuple[str, ...]


class Constants(_Section):
    """`errors` are by `kind_of` run. Two strategies of one job whose predictions differ by less
    than the share `tie` were measured in the other order at least one time in five."""

    version: Literal[2] = 2
    frameworks: dict[str, dict[Name, Factor]]
    errors: dict[str, Errors] = {}
    tie: float = 0.0

    def values(self, family: str) -> dict[Name, float]:
        return self.defaults_for(family) | self.frameworks.get(family, {})

    def defaults_for(self, family: str) -> dict[Name, float]:
        """The median of the assumed value and the other families', where several have one."""
        defaults = {}
        for name, assumed in ASSUMED.items():
            others = [
                own[name] for f, own in self.frameworks.items() if f != family and name in own
            ]
            logs = [math.log(value) for value in (assumed, *others)]
            defaults[name] = math.exp(statistics.median(logs)) if len(others) > 1 else assumed
        return defaults


@functools.cache
def shipped_constants() -> Constants:
    return Constants.model_validate_json(STORED.read_bytes())
