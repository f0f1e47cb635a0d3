"""What a worker holds for one program: its state, and interpreters of its plans."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from piper.ir.buffer import Channel
from piper.ir.plan import Plan
from piper.ir.traffic import Use
from piper.runtime.interpreter import Interpreter, Settings, WorkerPlace
from piper.runtime.links import GroupLink
from piper.runtime.state import State
from piper.runtime.streams import Streams


@dataclass(eq=False)
class Loaded:
    """A plan, bound to memory and links."""

    plan: Plan
    place: WorkerPlace
    state: State
    links: Mapping[Channel, GroupLink]
    streams: Streams
    settings: Settings

    def __post_init__(self) -> None:
        bound = (self.plan, self.place, self.state, self.links, self.streams, self.settings)
        self.interpreter = Interpreter(*bound)

    def reseeded(self, seed: int) -> "Loaded":
        return replace(self, settings=replace(self.settings, seed=seed))

    def beside(
        self, plan: Plan, links: Mapping[Channel, GroupLink], constants: Mapping[str, Tensor]
    ) -> "Loaded":
        """Another plan on the same weights and buffers. `constants` are those that it alone has."""
        return replace(self, plan=plan, state=self.state.shared_with(plan, constants), links=links)

    def totals(self) -> tuple[float, float]:
        """The loss and the squared gradient norm of the last run."""
        totals = self.state.tensor(self.plan.loss.buffer).tolist()
        return totals[self.plan.loss.offset], totals[self.plan.squares.offset]


def stand_ins(
    wanted: Mapping[Channel, Use], present: Mapping[Channel, Use]
) -> dict[Channel, Channel]:
    """Let evaluation reuse training's communicators, since each further one costs GPU memory.

    Maps each wanted channel to a present one with the same process groups, or else to itself.
    """
    free, found = dict(present), {}
    for channel, use in wanted.items():
        able = (c for c, made in free.items() if c.groups == channel.groups and made.covers(use))
        found[channel] = next(able, channel)
        free.pop(found[channel], None)
    return found
