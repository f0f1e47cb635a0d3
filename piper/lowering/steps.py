"""Steps: what one device does for a chunk, once sizes are bound and weights are divided."""

from dataclasses import dataclass, field

from piper.errors import InputError
from piper.ir.bucket import Cut
from piper.ir.buffer import Routing
from piper.ir.dag import Node
from piper.ir.instructions import CollectiveKind, Purpose
from piper.ir.kernels.graph import Graph, Spec
from piper.lowering.groups import Axis


@dataclass(frozen=True, eq=False)
class GraphRun:
    """One call of a graph on named values. `number` is its chunk's, and seeds its dropout."""

    node: Node
    number: int
    graph: Graph
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    routing: Routing | None = None

    @property
    def compiled(self) -> bool:
        """The number of routed rows changes with each call, so their kernels stay as they are."""
        return self.node.compiled and self.routing is None


@dataclass(frozen=True, eq=False)
class Exchange:
    """A collective between two runs. Its backward pass is its transpose.

    With a `routing`, an exchange of integers is the one of counts, which binds the sizes.
    """

    node: Node
    number: int
    purpose: Purpose
    kind: CollectiveKind
    axis: Axis
    stream: str
    inputs: tuple[str]
    outputs: tuple[str]
    routing: Routing | None = None


Step = GraphRun | Exchange


@dataclass
class Script:
    """The steps of each region, and what is known of the values that they name.

    `specs` are one device's. `parts` says how each parameter is divided, if it is. `gathers` has
    the steps that make a value whole, where a backward pass runs them again instead of keeping it.
    """

    regions: list[list[Step]]
    specs: dict[str, Spec]
    differentiable: set[str]
    parts: dict[str, tuple[Cut, Axis] | None] = field(default_factory=dict)
    gathers: dict[str, list[Step]] = field(default_factory=dict)
    results: dict[str, str] = field(default_factory=dict)

    def add(self, region: int, step: Step) -> None:
        self.regions[region].append(step)
        if isinstance(step, GraphRun):
            for name, value in zip(step.outputs, step.graph.outputs, strict=True):
                self.specs[name] = step.graph.specs[value]

    def derived(self, name: str, spec: Spec | None = None) -> str:
        """A name for the same value in another form."""
        new = f"{name.partition('.')[0] if name[0] == '%' else name}.{len(self.specs)}"
        self.specs[new] = spec or self.specs[name]
        if name in self.differentiable:
            self.differentiable.add(new)
        return new

    def divide(self, parameter: str, part: tuple[Cut, Axis] | None) -> None:
        if self.parts.setdefault(parameter, part) != part:
            raise InputError(
                f"{parameter} is used by regions that divide it in different ways. Give all of "
                "them the same shard directive."
            )
