"""What each instruction costs alone. The simulator works out how they affect each other."""

from collections.abc import Callable
from statistics import NormalDist
from typing import assert_never

from piper.ir import instructions as ir
from piper.ir.analysis import muon
from piper.ir.analysis.memory import ADAM_STATES
from piper.ir.bucket import Bucket
from profiles.cluster import Cluster
from profiles.collectives import Spread, TransferCost, on_few_sms, slowest_hop, transfer_cost
from profiles.format import Operation
from profiles.kernels import KernelCost, kernel_cost, memory_is_measured, memory_rate, op_seconds

# What one launch takes of a list of tensors, in builds for CUDA 13.
_LAUNCH_ELEMENTS = 2240 * 65536
_LAUNCH_TENSORS = 252
# About how many ops on single numbers finish the norm, and twice as many prepare the update.
_SCALAR_LAUNCHES = 7


class Costs:
    """Prices from a cluster's profile. Subclass it, or set its attributes, to price otherwise."""

    def __init__(self, cluster: Cluster) -> None:
        profile = cluster.profile
        self.cluster = cluster
        self.instruction_seconds = profile.host.instruction_seconds.value
        self.op_seconds = profile.host.op_seconds.value
        self.communication_launch_seconds = profile.host.communication_seconds.value
        self.step_seconds = profile.host.step_seconds.value
        self.communication_slowdown = profile.interference.communication.value
        self.host_computes = profile.device.kind == "cpu"
        # The factor on matmuls beside an operation that waits for a peer. A CPU's thread sleeps.
        self.waiting_slowdown = 1.0 if self.host_computes else profile.interference.waiting.value
        # Whether the host waits for the device before each entry of a plan.
        self.synchronous = False
        self.cores = profile.cores
        self.speed_spread = profile.device.speed_spread.value
        self._transfers: dict[tuple[Operation, int, Spread, int], TransferCost] = {}

    def compute(self, instruction: ir.Compute, expert_load: float = 1.0) -> KernelCost:
        return kernel_cost(self.cluster.profile, instruction.kernel, instruction.rows(expert_load))

    def upkeep(self, instruction: ir.Upkeep, optimizer_states: int = ADAM_STATES) -> KernelCost:
        """Zeroing, the gradient norm and the optimizer, which all go at the speed of memory."""
        profile = self.cluster.profile
        ops, launches, nbytes = _upkeep_work(instruction, optimizer_states)
        launches = 0 if self.host_computes else launches
        device, launch = profile.device, ops * profile.host.op_seconds.value
        floors = max(ops, launches) * device.kernel_floor_seconds.value
        seconds = floors + nbytes / memory_rate(device)
        if self.host_computes:
            seconds, launch = seconds + launch, 0.0
        covered = memory_is_measured(device)
        timed = profile.tables.optimizer_seconds_per_byte
        if timed and isinstance(instruction, ir.Optimize):
            masters = sum(bucket.master.nbytes() for bucket in _trained(instruction))
            seconds, covered = timed.value * masters, timed.origin.observed
            # Each parameter also costs the host some time, whatever its size.
            count = sum(len(b.members) * _owned_share(b) for b in _trained(instruction))
            each = count * profile.tables.optimizer_seconds_per_parameter.value
            seconds, launch = (
                (seconds + each, launch) if self.host_computes else (seconds, launch + each)
            )
        if isinstance(instruction, ir.Optimize):
            seconds += self._staging_seconds(instruction, optimizer_states, seconds)
            for work, times in muon.matmuls(instruction.buckets):
                seconds += times * (
                    op_seconds(profile, work)[0] + self.host_computes * self.op_seconds
                )
        interference = seconds * (profile.interference.memory.value - 1)
        return KernelCost(seconds, launch, 0.0, interference, 0.0 if covered else seconds, launches)

    def muon_seconds(self, update: ir.Optimize, spread: Spread) -> float:
        """The pieces of matrices go to the devices that orthogonalize them, and come back."""
        nbytes = muon.exchanged_bytes(update.buckets)
        return 2 * transfer_cost(self.cluster, "all_to_all", nbytes, spread).total_seconds

    def _staging_seconds(self, update: ir.Optimize, states: int, device_seconds: float) -> float:
        """What offloaded state adds. Its copies go both ways at once, beside the kernels."""
        away = [bucket for bucket in _trained(update) if bucket.offloaded]
        if not away:
            return 0.0
        rate = self.cluster.host_bytes_per_second / (1 + states)
        whole, last = (sum(b.master.spec.numel() for b in away), max(b.piece for b in away))
        share = whole / sum(bucket.master.spec.numel() for bucket in _trained(update))
        size = away[0].master.spec.dtype.itemsize
        return max(0.0, (whole + last) * size / rate - share * device_seconds)

    def communication(
        self, instruction: ir.Communication, spread: Spread, expert_load: float = 1.0
    ) -> TransferCost:
        nbytes, sms = instruction.nbytes(expert_load), instruction.channel.most_sms
        if isinstance(instruction, ir.Copy):
            floors = (
                len(instruction.targets) * self.cluster.profile.device.kernel_floor_seconds.value
            )
            return TransferCost(floors, nbytes / self.cluster.host_bytes_per_second)
        op, spread = operation_of(instruction, spread)
        if (key := (op, nbytes, spread, sms)) not in self._transfers:
            cost = transfer_cost(self.cluster, op, nbytes, spread)
            self._transfers[key] = (
                on_few_sms(self.cluster, op, nbytes, spread, cost, sms) if sms else cost
            )
        return self._transfers[key]


def slowest_of(devices: int) -> float:
    """By how many standard deviations the slowest of so many devices is expected to lag (Blom)."""
    return NormalDist().inv_cdf((devices - 0.375) / (devices + 0.25))


class FixedCosts(Costs):
    """Prices as in papers on pipelining: given kernel times, a delay per hop, and all else free."""

    def __init__(
        self, cluster: Cluster, seconds: Callable[[ir.Origin], float], hop_seconds: float = 0.0
    ) -> None:
        super().__init__(cluster)
        self.instruction_seconds = self.communication_launch_seconds = self.step_seconds = 0.0
        self.op_seconds = self.speed_spread = 0.0
        self.communication_slowdown, self.waiting_slowdown, self.cores = 1.0, 1.0, None
        self._seconds, self._hop_seconds = seconds, hop_seconds

    def compute(self, instruction: ir.Compute, expert_load: float = 1.0) -> KernelCost:
        return KernelCost(self._seconds(instruction.origin))

    def upkeep(self, instruction: ir.Upkeep, optimizer_states: int = ADAM_STATES) -> KernelCost:
        return KernelCost()

    def communication(
        self, instruction: ir.Communication, spread: Spread, expert_load: float = 1.0
    ) -> TransferCost:
        return TransferCost(self._hop_seconds if isinstance(instruction, ir.Transfer) else 0.0)


def operation_of(
    instruction: ir.Collective | ir.Transfer, spread: Spread
) -> tuple[Operation, Spread]:
    """What a profile prices it as."""
    if isinstance(instruction, ir.Transfer):
        return "p2p", spread
    return (
        ("p2p", slowest_hop(spread)) if instruction.kind == "shift" else (instruction.kind, spread)
    )


def _trained(instruction: ir.Norm | ir.Optimize | ir.Peaks | ir.Quantize) -> list[Bucket]:
    return [bucket for bucket in instruction.buckets if bucket.owned_gradients]


def _launches(elements: int, tensors: int = 1) -> int:
    """PyTorch's kernels for lists of tensors each take a bounded number of tensors and elements."""
    return max(-(-elements // _LAUNCH_ELEMENTS), -(-tensors // _LAUNCH_TENSORS))


def _upkeep_work(instruction: ir.Upkeep, optimizer_states: int) -> tuple[int, int, int]:
    """The host's ops, a GPU's launches, and the bytes that they read and write."""
    if isinstance(instruction, ir.Zero):
        specs = [buffer.spec for buffer in instruction.buffers]
        mixed = len({spec.dtype for spec in specs}) > 1
        launches = len(specs) if mixed else _launches(sum(spec.numel() for spec in specs))
        return len(specs), launches, sum(spec.nbytes() for spec in specs)
    buckets = _trained(instruction)
    owned = sum(bucket.master.spec.numel() for bucket in buckets)
    gradients = sum(b.owned_gradients.nbytes() for b in buckets if b.owned_gradients)
    if isinstance(instruction, ir.Norm):
        return 2 * len(buckets), _launches(owned) + _SCALAR_LAUNCHES, gradients
    masters = sum(bucket.master.nbytes() for bucket in buckets)
    members = sum(len(bucket.members) * _owned_share(bucket) for bucket in buckets)
    if isinstance(instruction, ir.Peaks):
        return _SCALAR_LAUNCHES, _launches(owned, round(members)) + _SCALAR_LAUNCHES, masters
    if isinstance(instruction, ir.Quantize):
        launches = round(members) + _SCALAR_LAUNCHES
        return 6 * launches, launches, masters + sum(b.owned_weights.nbytes() for b in buckets)
    if not isinstance(instruction, ir.Optimize):
        assert_never(instruction)
    # A fused step reads and writes the gradients, which it clips, the master weights and each
    # state. Narrower gradients are widened first, and weights in another type are copied after.
    moved = 2 * (2 + optimizer_states) * masters
    launches = _launches(owned, sum(len(b.members) for b in buckets)) + 2 * _SCALAR_LAUNCHES
    for bucket in buckets:
        if bucket.owned_gradients and bucket.owned_gradients.nbytes() != bucket.master.nbytes():
            moved += bucket.owned_gradients.nbytes() + bucket.master.nbytes()
    apart = [bucket for bucket in buckets if bucket.is_copied or bucket.offloaded]
    moved += sum(bucket.master.nbytes() + bucket.owned_weights.nbytes() for bucket in apart)
    if apart:
        launches += _launches(sum(bucket.master.spec.numel() for bucket in apart))
    staged = round(sum(_staged_launches(b, optimizer_states) for b in buckets if b.staged))
    return 2 * len(buckets) + len(apart) + staged, launches + staged, moved


def _owned_share(bucket: Bucket) -> float:
    return 1 / bucket.replicas.size if bucket.replicas and bucket.sharded else 1.0


def _staged_launches(bucket: Bucket, states: int) -> float:
    """Each piece takes two kernels, and a copy in and out of its values and of each state."""
    pieces = bucket.master.spec.numel() / bucket.piece
    return 2 * pieces + bucket.offloaded * 2 * ((1 + states) * pieces + 1)
