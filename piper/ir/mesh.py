"""The device mesh: its axes, their order, the process groups of each, and the rules between them.

The design follows TorchTitan's `ParallelDims`.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from piper.errors import InputError

MAX_DEVICES = 1 << 20

AXES = ("pp", "dp", "tp")
"""Outermost first, unless a strategy gives another order. Their degrees multiply to the devices."""
DEGREES = (*AXES, "ep")
"""Expert parallelism has no devices of its own. It is carved out of a pipeline stage's."""
DEFAULT_ORDER = AXES[::-1]
ORDERS = tuple(itertools.permutations(DEFAULT_ORDER))

_STAGE_AXES = tuple(axis for axis in AXES if axis != "pp")

# Arrays, so that a hundred thousand devices take no noticeable time.
Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Axis:
    """Divides devices into process groups of `size`, whose members lie `stride` positions apart."""

    size: int = 1
    stride: int = 1

    def groups(self, devices: Numbers) -> Numbers:
        """One row for each process group."""
        return devices.reshape(-1, self.size, self.stride).swapaxes(1, 2).reshape(-1, self.size)


@dataclass(frozen=True)
class Mesh:
    """`degrees` go with `DEGREES`. `order` names the axes from the innermost."""

    degrees: tuple[int, ...]
    order: tuple[str, ...] = DEFAULT_ORDER

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        """The mesh that a strategy's fields describe. A degree that they leave out is 1."""
        degrees = tuple(fields.get(name, 1) for name in DEGREES)
        return cls(degrees, tuple(fields.get("mesh_order", DEFAULT_ORDER)))

    @classmethod
    def splits(cls, devices: int) -> Iterator[Self]:
        """Every way to divide `devices` among the axes, without expert parallelism."""
        names = [axis for axis in AXES if axis != "dp"]
        for degrees in itertools.product(divisors(devices), repeat=len(names)):
            replicas, left = divmod(devices, math.prod(degrees))
            if not left:
                yield cls.of({**dict(zip(names, degrees, strict=True)), "dp": replicas})

    def __getitem__(self, name: str) -> int:
        return self.degrees[DEGREES.index(name)]

    def as_dict(self) -> dict[str, int]:
        return dict(zip(DEGREES, self.degrees, strict=True))

    @property
    def devices(self) -> int:
        return self._size(AXES)

    @property
    def stage_devices(self) -> int:
        """The devices of one pipeline rank."""
        return self._size(_STAGE_AXES)

    @property
    def replica_devices(self) -> int:
        """The devices that work on the same samples."""
        return self.devices // self["dp"]

    @property
    def least_devices(self) -> int:
        """The fewest that hold this mesh, if `dp` may grow."""
        return self["pp"] * math.lcm(self.stage_devices, self["ep"])

    @property
    def holds_experts(self) -> bool:
        return self.stage_devices % self["ep"] == 0

    def check(self, experts: bool = True) -> None:
        """Refuse a mesh that breaks a rule. Without `experts`, `ep` may be anything."""
        if sorted(self.order) != sorted(AXES):
            names = f"{', '.join(DEFAULT_ORDER[:-1])} and {DEFAULT_ORDER[-1]}"
            raise InputError(f"mesh_order names {names} once each, not {list(self.order)}.")
        if self.devices > MAX_DEVICES:
            raise InputError(
                f"{times(AXES)} is {self.devices}; the limit is {MAX_DEVICES} devices."
            )
        if experts and not self.holds_experts:
            raise InputError(
                f"ep = {self['ep']} is carved out of {times(_STAGE_AXES)} = {self.stage_devices}, "
                "and must divide it. Lower ep, or raise dp."
            )

    def axis(self, name: str) -> Axis:
        return Axis(self[name], self._size(self.order[: self.order.index(name)]))

    def groups(self, name: str) -> Numbers:
        """The process groups of one of `DEGREES`, a row for each."""
        if name == "ep":
            return self.stages().reshape(-1, self["ep"])
        return self.axis(name).groups(np.arange(self.devices))

    def stages(self) -> Numbers:
        """A row of devices for each pipeline rank. Those that share samples lie side by side."""
        outermost_first = self.order[::-1]
        grid = np.arange(self.devices).reshape([self[axis] for axis in outermost_first])
        axes = [outermost_first.index(axis) for axis in ("pp", *_STAGE_AXES)]
        return grid.transpose(axes).reshape(self["pp"], -1)

    def _size(self, names: Iterable[str]) -> int:
        return math.prod(self[name] for name in names)


def times(names: Sequence[str]) -> str:
    """Such as "pp × dp × tp", for a message."""
    return " × ".join(names)


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})
