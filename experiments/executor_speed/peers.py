"""The same training in `torch.distributed.pipelining`, DDP, FSDP2 and DTensor.

All of this runs inside Piper's workers, so both sides have the same processes and threads.
"""

import functools
import inspect
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from experiments.executor_speed import cases
from piper.models import Transformer
from piper.runtime.metering import peak_rise_bytes
from piper.runtime.worker import Worker

_SCHEDULES = {
    "1f1b": "Schedule1F1B",
    "interleaved_1f1b": "ScheduleInterleaved1F1B",
    "zb_v": "ScheduleZBVZeroBubble",
    "dualpipev": "ScheduleDualPipeV",
}
_V_SHAPED = ("zb_v", "dualpipev")
REFUSE_COMPILE = _V_SHAPED
"""PyTorch cannot split the backward pass of a compiled module."""


@dataclass(frozen=True)
class Setup:
    """`case` names a peer. A pipeline with `replicas` shards each stage among them with FSDP2."""

    case: str
    shape: dict[str, Any]
    samples: int
    microbatches: int = 1
    stage_layers: Sequence[int] = ()
    replicas: int = 1
    compiled: bool = False


@dataclass(frozen=True)
class _Peer:
    """`passes` runs forward and backward, and returns the losses that this rank knows."""

    passes: Callable[[], list[Tensor]]
    optimizer: torch.optim.Optimizer

    def step(self) -> list[Tensor]:
        losses = self.passes()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return losses


_loaded: list[_Peer] = []


def load(worker: Worker, setup: Setup) -> None:
    _loaded.clear()
    model = cases.model_of(setup.shape).to(worker.device)
    tokens = cases.tokens_of(model, setup.samples).to(worker.device)
    build = {"ddp": _ddp, "fsdp2": _fsdp2, "tp": _tensor_parallel}.get(setup.case, _pipeline)
    if setup.compiled:
        # Earlier cases would make Dynamo take sizes as dynamic, or give up and run eagerly.
        torch.compiler.reset()
        for layer in model.layers:
            layer.compile()
    _loaded.append(build(model, tokens, setup))


def run(worker: Worker, steps: int) -> tuple[float, list[float]]:
    """The seconds of a step, and the last step's losses."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(steps):
        losses = [loss.item() for loss in _loaded[0].step()]
        if worker.device.type == "cuda":
            torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps, losses


def peak_bytes(worker: Worker) -> int:
    """As for Piper: what weights and optimizer hold, plus the greatest rise during a step."""
    (peer,) = _loaded
    if worker.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        peer.step()
        return torch.cuda.max_memory_allocated()
    held = [t for p, state in peer.optimizer.state.items() for t in (p, *state.values())]
    resting = sum(getattr(tensor, "_local_tensor", tensor).nbytes for tensor in held)
    return resting + peak_rise_bytes(peer.step)


def unload(_: Worker) -> None:
    _loaded.clear()


@functools.cache
def _mesh(device_type: str, groups: tuple[tuple[int, ...], ...]) -> DeviceMesh:
    backend = "nccl" if device_type == "cuda" else "gloo"
    made = {ranks: dist.new_group(list(ranks), backend=backend) for ranks in groups}
    (group,) = (group for ranks, group in made.items() if dist.get_rank() in ranks)
    return DeviceMesh.from_group(group, device_type)


def _everyone(tokens: Tensor) -> DeviceMesh:
    return _mesh(tokens.device.type, (tuple(range(dist.get_world_size())),))


def _whole(model: nn.Module, tokens: Tensor) -> _Peer:
    def passes() -> list[Tensor]:
        loss = model(tokens, tokens)
        loss.backward()
        return [loss.detach()]

    return _Peer(passes, cases.adamw(cases.grouped_by_type(model.parameters())))


def _ddp(model: Transformer, tokens: Tensor, _: Setup) -> _Peer:
    mesh = _everyone(tokens)
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    wrapped = DistributedDataParallel(
        model,
        process_group=mesh.get_group(),
        gradient_as_bucket_view=True,
        **{"forward_sync_buffers" if renamed else "broadcast_buffers": False},  # type: ignore[arg-type]
    )
    return _whole(wrapped, tokens.chunk(mesh.size())[mesh.get_local_rank()])


def _fsdp2(model: Transformer, tokens: Tensor, _: Setup) -> _Peer:
    mesh = _everyone(tokens)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return _whole(model, tokens.chunk(mesh.size())[mesh.get_local_rank()])


def _tensor_parallel(model: Transformer, tokens: Tensor, _: Setup) -> _Peer:
    """As in PyTorch's tutorial, a region's input is made a DTensor once, for one all-reduce."""
    for layer in model.layers:
        plan: dict[str, Any] = {}
        for name, arity in (("attn", 3), ("mlp", 1)):
            layouts = (Replicate(), *[None] * (arity - 1))
            plan[name] = PrepareModuleInput(input_layouts=layouts, desired_input_layouts=layouts)
        plan |= {n: ColwiseParallel() for n in ("attn.q", "attn.k", "attn.v", "mlp.gate", "mlp.up")}
        plan |= {n: RowwiseParallel() for n in ("attn.o", "mlp.down")}
        parallelize_module(layer, _everyone(tokens), plan)
    return _whole(model, tokens)


class _Stage(nn.Module):
    def __init__(self, model: Transformer, start: int, stop: int) -> None:
        super().__init__()
        self.embed = model.embed if start == 0 else nn.Identity()
        self.layers = model.layers[start:stop]
        self.rotary: Any = model.rotary
        last = stop == len(model.layers)
        self.head = nn.Sequential(model.norm, model.lm_head) if last else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        rotary = self.rotary(x.shape[1], x.dtype)
        for layer in self.layers:
            x, _ = layer(x, None, rotary, None)
        return self.head(x)


def _next_token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), F.pad(labels[:, 1:], (0, 1), value=-100).flatten())


def _pipeline(model: Transformer, tokens: Tensor, setup: Setup) -> _Peer:
    grid = torch.arange(dist.get_world_size()).view(-1, setup.replicas)
    across, within = (
        _mesh(tokens.device.type, tuple(map(tuple, groups.tolist()))) for groups in (grid.T, grid)
    )
    rank, ranks, count = across.get_local_rank(), across.size(), len(setup.stage_layers)
    held = [rank, count - 1 - rank] if setup.case in _V_SHAPED else [*range(rank, count, ranks)]
    bounds = [0, *itertools.accumulate(setup.stage_layers)]
    modules = [_Stage(model, bounds[at], bounds[at + 1]) for at in held]
    for module in modules if setup.replicas > 1 else ():
        for part in (*module.layers, module):
            fully_shard(part, mesh=within, reshard_after_forward=True)
    stages = [
        pipelining.PipelineStage(module, at, count, tokens.device, group=across.get_group())
        for module, at in zip(modules, held, strict=True)
    ]
    kind = getattr(pipelining, _SCHEDULES[setup.case])
    schedule = kind(stages if len(stages) > 1 else stages[0], setup.microbatches, _next_token_loss)
    tokens = tokens.chunk(setup.replicas)[within.get_local_rank()]

    def passes() -> list[Tensor]:
        losses: list[Tensor] = []
        ending = {"target": tokens, "losses": losses} if count - 1 in held else {}
        schedule.step(*[tokens] * (0 in held), **ending, return_outputs=False)
        return [torch.stack(losses).detach().mean()] if losses else []

    return _Peer(passes, cases.adamw(nn.ModuleList(modules).parameters()))
