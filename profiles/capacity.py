"""Whether the GPUs of a pool have room for a program."""

from collections import Counter
from typing import Any

import torch

from piper.cluster.pool import Pool
from piper.ir.analysis.memory import peak_bytes
from piper.ir.plan import Program
from piper.text import bytes_text
from profiles.cluster import GIB, Cluster, Room
from profiles.communicators import room_for
from profiles.files import load_profile

# The shipped profiles agree on what CUDA and NCCL take from a GPU.
_ANY_GPU = "h100"


def shortage(program: Program, pool: Pool, optimizer_states: int) -> str | None:
    """What to tell the user if `program` is not expected to fit on the GPUs of `pool`."""
    smallest = min(pool.call("apply", [(_memory_bytes,)] * pool.size))
    per_node = max(Counter(placement.node for placement in pool.placements).values())
    room = room_for(program, Cluster(load_profile(_ANY_GPU), per_node, smallest / GIB))
    peak = max(peak_bytes(plan, optimizer_states=optimizer_states) for plan in program.plans)
    if peak <= room.usable_bytes:
        return None
    return (
        f"this run may run out of memory. Its tensors need {bytes_text(peak)} a GPU, and "
        f"{bytes_text(room.usable_bytes)} are usable: {room_text(room)}. Use more microbatches, "
        "zero or recompute, or find a strategy with piper-tune."
    )


def room_text(room: Room) -> str:
    """Where the memory goes that tensors cannot have."""
    parts = {
        "context": room.context_bytes,
        "library workspaces": room.workspace_bytes,
        "NCCL buffers": room.communicator_bytes,
        "fragmentation": room.fragmentation_bytes,
    }
    taken = ", ".join(f"{bytes_text(size)} {name}" for name, size in parts.items() if size)
    return f"{bytes_text(room.total_bytes)} less {taken}" if taken else ""


def _memory_bytes(worker: Any) -> int:
    return torch.cuda.mem_get_info(worker.device)[1]
