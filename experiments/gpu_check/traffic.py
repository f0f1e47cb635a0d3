"""Streams and links by themselves, so that a fault in them is told from one in a plan."""

import dataclasses
import functools
import os
from collections.abc import Iterator

import torch
from torch import Tensor

from experiments.gpu_check import training
from experiments.gpu_check.bench import Bench
from experiments.gpu_check.outcome import Figures, Mismatch, Skip
from piper.cluster import Pool, start_pool, start_workers
from piper.errors import RunError
from piper.ir.buffer import Channel
from piper.runtime.links import GroupLink
from piper.runtime.placement import RankPlacement
from piper.runtime.streams import streams_for
from piper.runtime.worker import Worker

_STALL_SECONDS = 0.05
_MESSAGE_TYPES = (torch.bfloat16, torch.int64, torch.bool, torch.int16, torch.complex64)

# An operation's name, what it gave and what it should have.
Trial = tuple[str, Tensor, Tensor]


def stream_order(bench: Bench) -> Figures:
    """Each stream is slow in turn, so that a wait that does nothing gives a stale value."""
    streams = streams_for(torch.device(bench.device))
    value = torch.zeros(1 << 16, device=bench.device)

    def triple() -> None:
        value.mul_(3)

    def slowly_triple() -> None:
        streams.stall(_STALL_SECONDS)
        triple()

    # Loading a kernel waits for the whole device, so only the second round is a test.
    for _ in range(2):
        value.zero_()
        streams.stall(_STALL_SECONDS)
        value.add_(1)
        streams.wait(streams.launch("side", triple))
        streams.wait(streams.launch("side", slowly_triple))
        value.add_(1)
        streams.synchronize()
    streams.close()
    if not value.eq(10).all():
        raise Mismatch(f"(1 × 3) × 3 + 1 across two streams gave {value.unique().tolist()}")
    return {}


def lone_link(bench: Bench) -> Figures:
    """A communicator of one rank is all that NCCL officially allows on one GPU."""
    with start_workers(1, launcher="spawn", device=bench.device) as pool:
        return {"backend": "nccl" if bench.gpus else "gloo", "operations": _exercise(pool)}


def links(bench: Bench) -> Figures:
    return {"backend": bench.backend, "operations": _exercise(bench.pool())}


def nccl_on_one_gpu(bench: Bench) -> Figures:
    """Two ranks claim to be on different hosts, so that NCCL joins them through loopback."""
    if bench.gpus != 1:
        raise Skip("only of use with exactly one GPU")
    with start_pool(_lone_host, 2, launcher="spawn", device="cuda", share_gpus=True) as pool:
        try:
            pool.call("apply", [(_connect,)] * 2)
        except RunError as error:
            raise Skip(f"NCCL would not join two ranks on one GPU: {error}") from None
        operations, pair = _exercise(pool), Bench(bench.device, 2, pool)
        errors = [training.equal(pair, case)["error"] for case in ("zb_v", "zero-3", "ep")]
    return {"operations": operations, "error": max(map(float, errors))}


def _lone_host(placement: RankPlacement) -> Worker:
    os.environ.update(
        NCCL_HOSTID=f"rank-{placement.rank}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo"
    )
    return Worker(dataclasses.replace(placement, backend="nccl"))


def _connect(worker: Worker) -> None:
    worker.links.open([Channel("pair", ((0, 1),), (0,))])


def _exercise(pool: Pool) -> int:
    reports = pool.call("apply", [(_try_links,)] * pool.size)
    wrong = sorted({name for report in reports for name, right in report if not right})
    if wrong:
        raise Mismatch(f"wrong results from {', '.join(wrong)}")
    return len(reports[0])


def _try_links(worker: Worker) -> list[tuple[str, bool]]:
    """The group is in reverse order, since a rank's place in it need not follow its number."""
    ranks = range(worker.placement.world)
    group = Channel("group", (tuple(reversed(ranks)),), (0,))
    pairs = Channel("pairs", tuple(zip(ranks[::2], ranks[1::2], strict=False)), (0,))
    opened, device = worker.links.open([group, pairs]), worker.device
    trials: list[Trial] = []

    def run() -> None:
        for dtype in (torch.float64, torch.float32, torch.bfloat16):
            trials.extend(_collectives(opened[group], device, dtype))
        trials.extend(_exchanges(opened[group], device))
        if pairs in opened:
            trials.extend(_messages(opened[pairs], device))

    streams = streams_for(device)
    streams.wait(streams.launch("side", run))
    streams.synchronize()
    streams.close()
    worker.links.open([])
    return [(name, torch.equal(got.cpu(), expected)) for name, got, expected in trials]


def _collectives(link: GroupLink, device: torch.device, dtype: torch.dtype) -> Iterator[Trial]:
    """Each is read by a copy on the calling stream, which the operation must have held."""
    size, position = link.size, link.position
    # Whole numbers this small add up exactly in every type.
    held = torch.randint(16, (size, size, 4096), generator=torch.Generator().manual_seed(0))
    held = held.to(dtype)
    own = functools.partial(held[position].to, device, copy=True)
    for in_place in (False, True):
        how = f"{'in place' if in_place else 'out of place'} in {dtype}"
        source = own()
        target = source if in_place else torch.zeros_like(source)
        link.all_reduce(source, target)
        yield f"all_reduce {how}", target.clone(), held.sum(0)
        target = own()
        link.all_gather((target if in_place else own())[position], target)
        yield f"all_gather {how}", target.clone(), held.diagonal().T
        source = own()
        target = source[position] if in_place else torch.zeros_like(source[0])
        link.reduce_scatter(source, target, scratch=in_place)
        yield f"reduce_scatter {how}", target.clone(), held.sum(0)[position]
    target = torch.zeros_like(own())
    link.all_to_all(own(), target)
    yield f"all_to_all in {dtype}", target.clone(), held[:, position]


def _exchanges(link: GroupLink, device: torch.device) -> Iterator[Trial]:
    """`rows[i, j]` go from `i` to `j`. The first rank gets none, and at last nobody does."""
    places, position = torch.arange(link.size), link.position
    labels = (10 * places[:, None] + places + 1).float()
    uneven = (places[:, None] + 1) * places if link.size > 1 else torch.tensor([[3]])
    for name, rows in (("uneven", uneven), ("empty", 0 * uneven)):
        sent, received = rows[position], rows[:, position]
        source = labels[position].repeat_interleave(sent)[:, None].repeat(1, 8)
        expected = labels[:, position].repeat_interleave(received)[:, None].repeat(1, 8)
        target = torch.zeros_like(expected, device=device)
        link.all_to_all(source.to(device), target, sent.tolist(), received.tolist())
        yield f"{name} all_to_all", target.clone(), expected


def _messages(link: GroupLink, device: torch.device) -> Iterator[Trial]:
    """Among them a scalar, an empty tensor, and one too large for NCCL's own buffers."""
    for sender in (0, 1):
        expected = [(torch.arange(100) % 3 + sender).to(dtype) for dtype in _MESSAGE_TYPES]
        expected += [torch.tensor(2.5), torch.ones(0, 4), torch.arange(float(1 << 22))]
        if link.position == sender:
            link.send([tensor.to(device) for tensor in expected])
            continue
        arrived = [torch.zeros_like(tensor, device=device) for tensor in expected]
        link.receive(arrived)
        for got, wanted in zip(arrived, expected, strict=True):
            yield f"a message of {list(got.shape)} {got.dtype}", got.clone(), wanted
