"""What Muon's step takes on one device."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from piper.ir.bucket import MUON_ROUND, Bucket
from piper.ir.kernels.work import Work

# Newton-Schulz iterations, as in `torch.optim.Muon`. They run in bf16.
_ITERATIONS, _BYTES = 5, 2


def _matrices(buckets: Sequence[Bucket]) -> dict[tuple[int, int], float]:
    """How many of each shape a device orthogonalizes. The work is shared as the elements are."""
    counts: dict[tuple[int, int], float] = defaultdict(float)
    for bucket in buckets:
        for member in (member for member in bucket.members if member.muon and member.numel):
            short, long = sorted(member.whole_shape[-2:])
            counts[short, long] += bucket.owned_numel(member) / (short * long)
    return counts


def matmuls(buckets: Sequence[Bucket]) -> Iterator[tuple[Work, float]]:
    """Each matmul, and how often it runs. Some device has the whole of the largest matrix."""
    counts = _matrices(buckets)
    sizes = {shape: shape[0] * math.prod(shape) for shape in counts}
    total = sum(count * sizes[shape] for shape, count in counts.items())
    scale = max(max(sizes.values()) / total, 1.0) if total else 0.0
    for (short, long), count in counts.items():
        for m, n, k in ((short, short, long), (short, short, short), (short, long, short)):
            nbytes = _BYTES * (m * n + m * k + k * n)
            work = Work("aten.mm", "matmul", torch.bfloat16, 2 * m * n * k, nbytes, (1, m, n, k))
            yield work, _ITERATIONS * count * scale


def exchanged_bytes(buckets: Sequence[Bucket]) -> int:
    """What a device sends in one direction."""
    members = ((b, m) for b in buckets for m in b.members if m.muon and b.divides(m))
    return round(_BYTES * sum(bucket.owned_numel(member) for bucket, member in members))


def scratch_bytes(buckets: Sequence[Bucket]) -> int:
    """A round's buffers in both directions, and the iteration's matrices."""
    largest = max((short * long for short, long in _matrices(buckets)), default=0)
    exchanged = exchanged_bytes(buckets)
    in_round = max(min(exchanged, _BYTES * MUON_ROUND), _BYTES * largest) if exchanged else 0
    return 2 * in_round + 5 * _BYTES * largest
