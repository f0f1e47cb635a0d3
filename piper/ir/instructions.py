"""The instructions of a plan. The worker and the simulator interpret the same ones.

A device's host dispatches instructions in order, and all but communication runs on the compute
stream. Communication on another stream starts once the compute stream has reached the point of
its dispatch and the earlier operations of its own stream have ended. The compute stream goes on
meanwhile, and must `Wait` for it before touching what it writes or freeing what it reads.
"""

from dataclasses import dataclass
from typing import Literal

from piper.ir.bucket import Bucket
from piper.ir.buffer import Buffer, Channel, Operand, Routing
from piper.ir.kernels.kernel import Kernel

COMPUTE_STREAM = "compute"

CollectiveKind = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "shift"]
# `step` is what ends a step: the gradient norm, the loss and buffer statistics.
Purpose = Literal["pp", "tp", "cp", "ep", "reduce", "gather", "offload", "step"]


@dataclass(frozen=True)
class Origin:
    """Where an instruction comes from. `pass_` is F (forward), B (backward), BI and BW (its
    halves for the input and the weight gradients), R (recomputation) or STEP (the step's end)."""

    pass_: str
    module: str = ""
    tags: tuple[tuple[str, int], ...] = ()
    chunk: int = -1


@dataclass(frozen=True, eq=False)
class Compute:
    """Run `kernel` and allocate its `outputs`. `routing` binds its `n`."""

    origin: Origin
    kernel: Kernel
    inputs: tuple[Operand, ...]
    outputs: tuple[Buffer, ...] = ()
    routing: Routing | None = None

    def rows(self, expert_load: float = 1.0) -> int:
        return self.routing.rows(expert_load) if self.routing else 0


@dataclass(frozen=True, eq=False)
class _OnChannel:
    """An operation that blocks its stream until all ranks of its process group have reached it."""

    origin: Origin
    purpose: Purpose
    channel: Channel
    stream: str


@dataclass(frozen=True, eq=False)
class Collective(_OnChannel):
    """A collective along dimension 0; reductions are sums, or take the `maximum`.

    A `target` that is not shared is allocated at dispatch. A reduction of a shared `source` may
    destroy it. An all-to-all is even, unless it has a `routing`: then it takes rows to their
    experts or, if `returning`, back. A shift goes to the next rank of a ring or, if `returning`,
    to the one before.
    """

    kind: CollectiveKind
    source: Operand
    target: Operand
    routing: Routing | None = None
    returning: bool = False
    maximum: bool = False

    def nbytes(self, expert_load: float = 1.0) -> int:
        """The size as nccl-tests counts it: the larger of source and target."""
        return max(self.source.nbytes(expert_load), self.target.nbytes(expert_load))


@dataclass(frozen=True, eq=False)
class Transfer(_OnChannel):
    """One end of a message between the two ranks of each process group."""

    message: str
    buffers: tuple[Buffer, ...]

    def nbytes(self, expert_load: float = 1.0) -> int:
        return sum(buffer.nbytes(expert_load) for buffer in self.buffers)


@dataclass(frozen=True, eq=False)
class Send(Transfer):
    """Send `buffers`. It ends only once the receive has started."""


@dataclass(frozen=True, eq=False)
class Receive(Transfer):
    """Receive into `buffers`, which are allocated at dispatch."""


@dataclass(frozen=True, eq=False)
class Copy(_OnChannel):
    """Copy buffers to the host or back. `targets` are allocated at dispatch.

    Its channel has one device in each group, and needs no communicator.
    """

    sources: tuple[Buffer, ...]
    targets: tuple[Buffer, ...]

    @property
    def to_host(self) -> bool:
        return self.targets[0].on_host

    def nbytes(self, expert_load: float = 1.0) -> int:
        return sum(buffer.nbytes(expert_load) for buffer in self.targets)


Communication = Collective | Send | Receive | Copy


@dataclass(frozen=True, eq=False)
class Wait:
    """Hold the compute stream until the last dispatch of `operation`, for this microbatch, ends."""

    operation: Communication


@dataclass(frozen=True, eq=False)
class HostWait:
    """Hold the host until it has read the rows per expert that a device sends and receives.

    They bind the sizes of `routing`. `operation` is the exchange that fills `received`; this
    counts as a `Wait` for it. The compute stream goes on with what it has been given meanwhile.
    """

    operation: Communication
    routing: Routing
    sent: Buffer
    received: Buffer


@dataclass(frozen=True, eq=False)
class Allocate:
    """Give memory to a shared buffer that is not resident."""

    buffer: Buffer


@dataclass(frozen=True, eq=False)
class Zero:
    """Fill shared buffers with zeros."""

    buffers: tuple[Buffer, ...]


@dataclass(frozen=True, eq=False)
class Free:
    """Release the memory of buffers."""

    buffers: tuple[Buffer, ...]


@dataclass(frozen=True, eq=False)
class Norm:
    """Add this device's part of the squared gradient norm to `squares`."""

    buckets: tuple[Bucket, ...]
    squares: Operand


@dataclass(frozen=True, eq=False)
class Optimize:
    """Clip by the norm that `squares` gives, step the optimizer and refresh the owned weights.

    Buckets that are `staged` pass through the device a piece at a time. For Muon, the devices
    bring each divided matrix together on one of them and send the result back, by all-to-alls on
    `channel`. No other channel is busy then.
    """

    buckets: tuple[Bucket, ...]
    squares: Operand
    channel: Channel | None = None


@dataclass(frozen=True, eq=False)
class Peaks:
    """Write into `scales` the largest magnitudes of the master weights that this device owns."""

    buckets: tuple[Bucket, ...]
    scales: Buffer


@dataclass(frozen=True, eq=False)
class Quantize:
    """Turn the peaks in `scales` into scales, and round the master weights into the owned ones."""

    buckets: tuple[Bucket, ...]
    scales: Buffer


@dataclass(frozen=True, eq=False)
class Block:
    """A run of compute-stream instructions that waits for no device of another plan.

    All microbatches share their blocks, so the verifier and the simulator analyse each only once.
    """

    instructions: tuple[Compute | Collective | Free, ...]


# Passes over whole flat buffers, which run at the speed of memory.
Upkeep = Zero | Norm | Optimize | Peaks | Quantize
# These launch no kernel and move no data.
Bookkeeping = Wait | HostWait | Allocate | Free
# Code that treats each kind in its own way ends in `assert_never`. So once a kind is added here,
# mypy lists all that must learn it.
Instruction = Block | Compute | Communication | Upkeep | Bookkeeping


def unblocked(instruction: Instruction) -> tuple[Instruction, ...]:
    """The instructions in a block, or else the instruction itself."""
    return instruction.instructions if isinstance(instruction, Block) else (instruction,)
