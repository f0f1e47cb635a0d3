"""A device's share of the model: weights, gradients and optimizer, in the plan's flat buffers."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from piper.ir.bucket import Bucket, Member
from piper.ir.buffer import Buffer, Channel, Operand, Shard, View
from piper.ir.kernels.precision import master_dtype
from piper.ir.plan import Plan
from piper.runtime.links import GroupLink
from piper.runtime.parts import Box, OwnedRange, whole_box
from piper.runtime.streams import Streams
from piper.runtime.update.fused import Trained
from piper.runtime.update.matrices import Matrices
from piper.runtime.update.muon import SharedMuon
from piper.runtime.update.staged import host_zeros
from piper.runtime.update.updater import MakeOptimizer, Updater

# A CPU sums in order, which loses digits over more fp32 numbers than this. A GPU sums in a tree.
_NORM_PIECE = 1 << 18


class State:
    def __init__(
        self,
        plan: Plan,
        rank: int,
        device: torch.device,
        given: Mapping[Buffer, Tensor] | None = None,
    ) -> None:
        """`given` holds the tensors of resident buffers that exist already."""
        self._plan, self._rank, self._device = plan, rank, device
        self._flat = {
            b: given[b] if given and b in given else self._zeros(b) for b in plan.resident
        }
        self._buckets = {m.name: bucket for bucket in plan.buckets for m in bucket.members}
        # What this device owns of each parameter.
        self.stretches = {
            member.name: OwnedRange(member, self._position(member.among), inside.start)
            for bucket in plan.buckets
            for member, inside, _ in self.ranges(bucket)
        }
        self.updater: Updater | None = None

    def _zeros(self, buffer: Buffer) -> Tensor:
        if buffer.on_host:
            return host_zeros(buffer.spec.numel(), buffer.spec.dtype, self._device, self)
        return torch.zeros(buffer.spec.sizes(), dtype=buffer.spec.dtype, device=self._device)

    def shared_with(self, plan: Plan, constants: Mapping[str, Tensor]) -> "State":
        """The state of a plan that reads our weights and buffers, and has `constants` besides."""
        ours = {b.name: self._flat[b] for b in self._plan.resident if b != self._plan.loss.buffer}
        shared = [b for b in plan.resident if b != plan.loss.buffer and b.name not in constants]
        given = {buffer: ours[buffer.name] for buffer in shared}
        state = State(plan, self._rank, self._device, given)
        state.fill(constants)
        return state

    def tensor(self, operand: Operand) -> Tensor:
        """The tensor behind a shared operand.

        A buffer that is not resident keeps its tensor and views for good, and the plan gives and
        takes the storage beneath them.
        """
        buffer = operand.buffer
        if buffer not in self._flat:
            self._flat[buffer] = torch.empty(
                buffer.spec.sizes(), dtype=buffer.spec.dtype, device=self._device
            )
            self._flat[buffer].untyped_storage().resize_(0)
        flat = self._flat[buffer]
        if isinstance(operand, Buffer):
            return flat
        storage = flat.untyped_storage()
        held = storage.nbytes()
        if not held:
            storage.resize_(buffer.nbytes())
        size = operand.spec.numel()
        start = (
            operand.offset if isinstance(operand, View) else self._position(operand.channel) * size
        )
        view = flat[start : start + size].view(operand.spec.sizes())
        if not held:
            storage.resize_(0)
        return view

    def _position(self, channel: Channel | None) -> int:
        return channel.group_of(self._rank).index(self._rank) if channel else 0

    def ranges(self, bucket: Bucket) -> Iterator[tuple[Member, slice, slice]]:
        """Each parameter of which this device owns some: where in the parameter, and where in the
        owned range."""
        size = bucket.master.spec.numel()
        first = self._position(bucket.replicas) * size if bucket.sharded else 0
        for member in bucket.members:
            start, stop = max(member.offset, first), min(member.offset + member.numel, first + size)
            if start < stop:
                yield (
                    member,
                    slice(start - member.offset, stop - member.offset),
                    slice(start - first, stop - first),
                )

    def held(self, names: Container[str]) -> Iterator[Box]:
        """Every copy that this device keeps of any of these parameters and buffers."""
        yield from self._constants(names)
        for bucket in self._plan.buckets:
            copies = {bucket.master} if bucket.is_narrow else {bucket.master, bucket.owned_weights}
            if isinstance(bucket.owned_weights, Shard) and not bucket.is_narrow:
                copies.remove(bucket.owned_weights)
                for member in (member for member in bucket.members if member.name in names):
                    values = self._flat[bucket.weights][member.offset :][: member.numel]
                    yield from OwnedRange(member, self._position(member.among), 0).boxes(values)
            for operand in copies:
                yield from self._boxes(bucket, operand, names)

    def owned(self, names: Container[str], gradients: bool = False) -> list[Box]:
        """This device's share of these weights and buffers, or of the last step's gradients."""
        boxes = [] if gradients else list(self._constants(names))
        for bucket in filter(self._counts, self._plan.buckets):
            if operand := bucket.owned_gradients if gradients else bucket.master:
                boxes.extend(self._boxes(bucket, operand, names))
        return boxes

    def _constants(self, names: Container[str]) -> Iterator[Box]:
        return (whole_box(c.name, self._flat[c]) for c in self._plan.constants if c.name in names)

    def _boxes(self, bucket: Bucket, operand: Operand, names: Container[str]) -> Iterator[Box]:
        for member, _, owned in self.ranges(bucket):
            if member.name in names:
                yield from self.stretches[member.name].boxes(self.tensor(operand)[owned])

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        """Take this device's share of these whole parameters and buffers."""
        for box in self.held(tensors):
            box.values.copy_(box.within(tensors[box.name]))

    def restart_optimizer(self) -> None:
        if self.updater is not None:
            make, self.updater = self.updater.make, None
            self.start_optimizer(make)

    def start_optimizer(self, make: MakeOptimizer) -> None:
        """Make the optimizer. A shard keeps its parameter's name and `ndim`, for weight decay."""
        trained, gradients = [], []
        for bucket in self._plan.buckets:
            if bucket.owned_gradients is not None:
                gradients.append(self.tensor(bucket.owned_gradients))
                for member, _, owned in self.ranges(bucket):
                    whole = owned.stop - owned.start == member.numel
                    shape = member.shape if whole else (-1, *[1] * (len(member.shape) - 1))
                    value, gradient, weights = (
                        self.tensor(operand)[owned].view(shape)
                        for operand in (bucket.master, bucket.owned_gradients, bucket.owned_weights)
                    )
                    piece = bucket.piece if bucket.staged else None
                    views = (value, gradient, piece, weights if bucket.offloaded else None)
                    trained.append(Trained(member.name, nn.Parameter(value), *views))
        self.updater = Updater(make, trained, gradients, may_wait=self._device.type == "cpu")

    def owns(self, name: str) -> bool:
        return self._counts(self._buckets[name])

    def _counts(self, bucket: Bucket) -> bool:
        """Whether this is the one replica that saves the bucket and counts its gradient norm."""
        if self._position(bucket.copies):
            return False
        if bucket.replicas:
            return bucket.primary and (bucket.sharded or not self._position(bucket.replicas))
        # Replicas of a frozen bucket have no channel, since they never talk.
        first, among = self._plan.devices[0], bucket.members[0].among
        return bucket.primary and self._rank in (among.group_of(first) if among else (first,))

    def norm_step(self, buckets: Iterable[Bucket], squares: Operand) -> Callable[[], None]:
        total = self.tensor(squares)
        counted = [
            self.tensor(b.owned_gradients) for b in buckets if b.owned_gradients and self._counts(b)
        ]
        pieces = [piece for flat in counted for piece in flat.split(_NORM_PIECE)]

        def on_cpu() -> None:
            wide = (piece.to(master_dtype(piece.dtype)) for piece in pieces)
            total.add_(sum(piece.dot(piece).item() for piece in wide))

        def on_gpu() -> None:
            norms = torch._foreach_norm(counted, 2, master_dtype(counted[0].dtype))
            total.add_(torch.stack(norms).double().square().sum())

        return on_cpu if self._device.type == "cpu" or not counted else on_gpu

    def optimizer_step(
        self,
        buckets: Sequence[Bucket],
        squares: Operand,
        clip_norm: float | None,
        streams: Streams,
        link: GroupLink | None,
    ) -> Callable[[], None]:
        muon = None
        if any(member.muon for bucket in buckets for member in bucket.members):
            muon = SharedMuon(Matrices(buckets, self._plan.devices, self._rank), link, self._device)
        total = self.tensor(squares)
        # The routers' counts follow the squares, and counts of zero move no bias.
        counts = self.tensor(squares.buffer)[self._plan.squares.offset + 1 :]
        narrow = [bucket for bucket in buckets if bucket.is_copied]
        weights = [self.tensor(bucket.owned_weights) for bucket in narrow]
        masters = [self.tensor(bucket.master) for bucket in narrow]

        def step() -> None:
            if self.updater is not None:
                self.updater.step(total, clip_norm, streams, muon)
            if narrow:
                torch._foreach_copy_(weights, masters)
            if len(counts):
                counts.mul_(total.isfinite())

        return step

    def held_bytes(self) -> int:
        """The memory that the buffers and the optimizer's state hold right now."""
        optimizer = self.updater.optimizer if self.updater else None
        states = optimizer.state.values() if optimizer else ()
        tensors = [
            *self._flat.values(),
            *(v for state in states for v in state.values() if isinstance(v, Tensor)),
        ]
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)
