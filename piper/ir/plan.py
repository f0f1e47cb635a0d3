"""Plans: all that each device does in one training step."""

import functools
import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from piper.ir.bucket import Bucket
from piper.ir.buffer import Buffer, Channel, View
from piper.ir.instructions import Block, Instruction
from piper.ir.kernels.precision import Recipe
from piper.ir.traffic import Use, uses_of

# An instruction and the microbatch it runs for; None for work that belongs to the whole step.
Entry = tuple[Instruction, int | None]

# The feed that holds a microbatch's share of the step's loss.
LOSS_WEIGHT = "<loss weight>"


@dataclass(frozen=True, eq=False)
class Plan:
    """What a group of devices does. They all do the same, each to its own data or parts.

    `resident` buffers hold memory from load to unload, and start as zeros. `constants` are those of
    them that hold the model's buffers, and `feeds` hold the batch: both bear the name of their
    source. A feed is there for each of `microbatches` throughout the step.
    """

    devices: tuple[int, ...]
    entries: tuple[Entry, ...]
    buckets: tuple[Bucket, ...]
    resident: tuple[Buffer, ...]
    constants: tuple[Buffer, ...]
    feeds: tuple[Buffer, ...]
    microbatches: tuple[int, ...]
    loss: View
    squares: View

    @functools.cached_property
    def uses(self) -> dict[Channel, Use]:
        """The channels that the plan communicates on. A device has a communicator for each."""
        return uses_of(map(operator.itemgetter(0), self.entries))

    def flat(self) -> Iterator[Entry]:
        """The entries, with blocks written out."""
        for instruction, microbatch in self.entries:
            if isinstance(instruction, Block):
                yield from ((inner, microbatch) for inner in instruction.instructions)
            else:
                yield instruction, microbatch


@dataclass(frozen=True, eq=False)
class Program:
    """The verified plans of all devices.

    Device `i` of every plan works on the data of replica `i // (tp * cp)`, as tensor-parallel rank
    `i % tp` and context-parallel rank `i // tp % cp`. A replica has `microbatches` of `samples`
    samples each. `model_flops` is the work of one step without recomputation or duplication, and
    `directives` what the plans came from. `fallbacks` are the model's.
    """

    plans: tuple[Plan, ...]
    channels: tuple[Channel, ...]
    replicas: int
    tp: int
    microbatches: int
    samples: int
    model_flops: int
    directives: tuple[dict[str, object], ...]
    cp: int = 1
    recipe: Recipe | None = None
    fallbacks: tuple[str, ...] = ()

    @property
    def weight_dtype(self) -> torch.dtype:
        """The type of most weights, by which MFU is reckoned. FP8 and FP4 count as bf16."""
        numel = Counter({torch.bfloat16: 0})
        for bucket in (bucket for plan in self.plans for bucket in plan.buckets):
            spec = bucket.weights.spec
            numel[torch.bfloat16 if bucket.is_narrow else spec.dtype] += spec.numel()
        return numel.most_common(1)[0][0]

    @property
    def sharers(self) -> int:
        """How many devices of a plan work on the same samples."""
        return self.tp * self.cp

    @property
    def devices(self) -> int:
        return sum(len(plan.devices) for plan in self.plans)

    @property
    def global_batch(self) -> int:
        return self.replicas * self.microbatches * self.samples
