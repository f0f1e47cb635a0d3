"""What a plan does on each of its channels, which decides how a communicator is made."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple, assert_never

from piper.ir import instructions as ir
from piper.ir.buffer import Channel

# One SM moves this much in about a fifth of a millisecond.
LIGHT_BYTES = 4 * 2**20


class Use(NamedTuple):
    """What a device does on a channel. An `all_to_all` or a shift is one of the `collectives`.

    A `light` channel only reduces or gathers, and so few bytes a step that one SM is enough.
    Any other takes at most `most_sms`, if that is set.
    """

    collectives: bool = False
    all_to_all: bool = False
    sends: bool = False
    receives: bool = False
    light: bool = False
    most_sms: int = 0

    def covers(self, other: "Use") -> bool:
        """Whether a communicator that was made for this use serves `other` as it is."""
        connected = all(mine >= wanted for mine, wanted in zip(self[:4], other[:4], strict=True))
        return connected and self.light <= other.light


def uses_of(instructions: Iterable[ir.Instruction]) -> dict[Channel, Use]:
    """How each channel is used by `instructions`, which are all those of one step."""
    kinds: dict[Channel, set[object]] = defaultdict(set)
    moved: Counter[Channel] = Counter()
    for outer, times in Counter(instructions).items():
        for operation in ir.unblocked(outer):
            if isinstance(operation, ir.Collective):
                kinds[operation.channel].add(operation.kind)
                if moved[operation.channel] <= LIGHT_BYTES:
                    moved[operation.channel] += times * operation.nbytes()
            elif isinstance(operation, ir.Transfer):
                kinds[operation.channel].add(type(operation))
            elif isinstance(operation, ir.Optimize) and operation.channel:
                kinds[operation.channel].add("all_to_all")
                moved.update({operation.channel: 0})
            elif not isinstance(
                operation, ir.Block | ir.Compute | ir.Copy | ir.Upkeep | ir.Bookkeeping
            ):
                assert_never(operation)
    uses = {}
    for channel, seen in kinds.items():
        pairwise = (
            not seen.isdisjoint(("all_to_all", "shift")),
            ir.Send in seen,
            ir.Receive in seen,
        )
        light = moved[channel] <= LIGHT_BYTES and not any(pairwise)
        uses[channel] = Use(channel in moved, *pairwise, light, channel.most_sms)
    return uses
