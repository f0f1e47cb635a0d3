"""What a worker holds for one program: its state, and interpreters of its plans."""

import dataclasses
from collections.abc import Mapping

from torch import Tensor

from piper.ir.buffer import Channel
from piper.ir.plan import Plan
from piper.ir.traffic import Use
from piper.runtime.interpreter import Interpreter, Place, Settings
from piper.runtime.links import Link
from piper.runtime.state import State
from piper.runtime.streams import Streams


class Loaded:
    """A plan, bound to memory and links."""

    def __init__(
        self,
        plan: Plan,
        place: Place,
        state: State,
        links: Mapping[Channel, Link],
        streams: Streams,
        settings: Settings,
    ) -> None:
        self.plan, self.state = plan, state
        self._place, self._links, self._streams, self._settings = place, links, streams, settings
        self.interpreter = Interpreter(plan, place, state, links, streams, settings)
        self._totals = state.tensor(plan.loss.buffer)

    def reseeded(self, seed: int) -> "Loaded":
        settings = dataclasses.replace(self._settings, seed=seed)
        return Loaded(self.plan, self._place, self.state, self._links, self._streams, settings)

    def beside(
        self, plan: Plan, links: Mapping[Channel, Link], constants: Mapping[str, Tensor]
    ) -> "Loaded":
        """Another plan on the same weights and buffers. `constants` are those that it alone has."""
        state = self.state.shared_with(plan, constants)
        return Loaded(plan, self._place, state, links, self._streams, self._settings)

    def totals(self) -> tuple[float, float]:
        """The loss and the squared gradient norm of the last run."""
        totals = self._totals.tolist()
        return totals[self.plan.loss.offset], totals[self.plan.squares.offset]


def stand_ins(
    wanted: Mapping[Channel, Use], present: Mapping[Channel, Use]
) -> dict[Channel, Channel]:
    """For each wanted channel, a present one that serves the same teams, or else itself. Two
    programs never run at once, and each further communicator would cost a GPU memory."""
    free, found = dict(present), {}
    for channel, use in wanted.items():
        able = (c for c, made in free.items() if c.teams == channel.teams and made.covers(use))
        found[channel] = next(able, channel)
        free.pop(found[channel], None)
    return found
