"""Where a device keeps parameters and their gradients."""

import math
from dataclasses import dataclass

from piper.ir.buffer import Buffer, Channel, Operand, View

# The elements of a piece of a staged bucket: if it comes from the host, and if not.
_HOST_PIECE, _DEVICE_PIECE = 2**23, 2**26
# While one piece is updated, the next arrives and the last leaves.
WINDOWS = 3
# Muon exchanges at most so many elements of a device at once, unless one matrix has more.
MUON_ROUND = 2**26


@dataclass(frozen=True)
class Cut:
    """How a tensor is divided: dimension `dim` is `outer` blocks, each split among the ranks.

    `outer` is 1 unless several things lie side by side in the dimension, as in a fused QKV weight.
    """

    dim: int
    outer: int = 1


@dataclass(frozen=True)
class Member:
    """A parameter in a bucket. If it is `cut` among the ranks of `among`, `shape` is one rank's.

    An expert's weight may be cut again, in `second_ways` parts. The ranks then have all first parts
    of the `second_cut`, then all second parts, and so on. One that is kept in FP8 or FP4 has
    `scales`. Under `muon`, the optimizer needs each of its matrices whole.
    """

    name: str
    offset: int
    shape: tuple[int, ...]
    cut: Cut | None = None
    among: Channel | None = None
    second_cut: Cut | None = None
    second_ways: int = 1
    scales: View | None = None
    muon: bool = False

    def cuts(self, rank: int) -> list[tuple[Cut, int, int]]:
        """Each cut, the number of its parts, and the part that this rank of `among` has."""
        ways = self.among.size // self.second_ways if self.among else 1
        both = ((self.cut, ways, rank % ways), (self.second_cut, self.second_ways, rank // ways))
        return [(cut, count, part) for cut, count, part in both if cut]

    @property
    def whole_shape(self) -> tuple[int, ...]:
        shape = list(self.shape)
        for cut, ways, _ in self.cuts(0):
            shape[cut.dim] *= ways
        return tuple(shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Bucket:
    """Parameters that lie in one flat buffer and are gathered and reduced together.

    Kernels read `weights` and add to `gradients`. The optimizer updates `master` from
    `owned_gradients`; `owned_weights` is the same range in the compute type. The three
    cover the whole bucket or, if `sharded`, the device's shard among `replicas`. A frozen bucket
    has no gradients. Of the plans that hold the same parameters, one has a `primary` bucket. Under
    hybrid sharding, the devices of `copies` hold the same shard.
    """

    name: str
    members: tuple[Member, ...]
    replicas: Channel | None
    sharded: bool
    weights: Buffer
    owned_weights: Operand
    master: Operand
    gradients: Buffer | None
    owned_gradients: Operand | None
    primary: bool = True
    copies: Channel | None = None

    @property
    def is_narrow(self) -> bool:
        """Whether `weights` are in FP8 or FP4. Each step then starts by making them."""
        return any(member.scales for member in self.members[:1])

    @property
    def offloaded(self) -> bool:
        """Whether the master weights and the optimizer's state lie in main memory."""
        return self.master.buffer.on_host

    @property
    def is_copied(self) -> bool:
        """Whether the owned weights are copied from the master weights after the optimizer's
        step."""
        return self.master != self.owned_weights and not (self.is_narrow or self.offloaded)

    def owned_numel(self, member: Member) -> float:
        """How much of a member a device owns, on average."""
        return member.numel / (self.replicas.size if self.replicas and self.sharded else 1)

    def divides(self, member: Member) -> bool:
        """Whether a device may own only some of one of the member's matrices."""
        cuts = member.cuts(0)
        return self.sharded or any(cut.dim >= len(member.shape) - 2 for cut, _, _ in cuts)

    def state_bytes(self, states: float) -> int:
        """Of an optimizer that keeps so many tensors for each weight. Muon keeps one."""
        fewer = sum(self.owned_numel(member) for member in self.members if member.muon)
        spared = max(states - 1, 0) * fewer * self.master.spec.dtype.itemsize
        return round(states * self.master.nbytes() - spared) if self.gradients else 0

    @property
    def staged(self) -> bool:
        """Whether the optimizer's operands differ in their place or their type."""
        widened = self.gradients and self.gradients.spec.dtype != self.master.spec.dtype
        return self.offloaded or bool(widened)

    @property
    def piece(self) -> int:
        """The most elements that a staged update works on at once."""
        return min(_HOST_PIECE if self.offloaded else _DEVICE_PIECE, self.master.spec.numel())
