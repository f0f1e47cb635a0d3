"""What an op in a profiler trace computed or sent, from the arguments that were recorded."""

import math
import re
from typing import Any, NamedTuple, TypeGuard

from piper.ir.kernels.traits import TABLE
from profiles.format import Dtype, OpKind
from profiles.importers.findings import MAX_RANKS, MAX_SIZE, TimedKernel, TimedTransfer, operation

# The profiler's name for each matmul, and the place of its first factor, which may follow a bias.
_MATMULS = {
    name.replace(".", "::") + in_place: int("add" in name)
    for name, traits in TABLE.items()
    if traits.flops == "matmul" and name.startswith("aten.")
    for in_place in ("", "_")
}
# By the place of `is_causal`.
_ATTENTIONS = {
    "aten::_scaled_dot_product_flash_attention": 4,
    "aten::_scaled_dot_product_flash_attention_backward": 11,
    "aten::_scaled_dot_product_flash_attention_for_cpu": 4,
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward": 7,
    "aten::_scaled_dot_product_efficient_attention": 6,
    "aten::_scaled_dot_product_efficient_attention_backward": 11,
    "aten::_scaled_dot_product_cudnn_attention": 6,
    "aten::_scaled_dot_product_cudnn_attention_backward": 14,
}
_FLOATS: dict[str, Dtype] = {"bfloat16": "bf16", "half": "fp16", "float": "fp32", "double": "fp64"}
_ITEM_BYTES = {
    **dict.fromkeys(("byte", "char", "bool", "unsigned char", "signed char"), 1),
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2"), 1),
    **dict.fromkeys(("half", "bfloat16", "short", "short int"), 2),
    **dict.fromkeys(("float", "int"), 4),
    **dict.fromkeys(("double", "long", "long int"), 8),
}
_VARIANT = re.compile(r"(_base|_into_tensor|_tensor|_coalesced|v)+$")


class Event(NamedTuple):
    """A span of a trace. `start` is in seconds."""

    name: str
    category: str
    thread: str
    start: float
    seconds: float
    args: dict[str, Any]


def is_kernel(op: Event) -> bool:
    return op.name in _MATMULS or op.name in _ATTENTIONS


def is_transfer(op: Event) -> bool:
    described = "Collective name" in op.args and op.args["Collective name"] not in ("wait", "init")
    return described or op.name.startswith(("nccl:", "gloo:"))


def kernel_of(op: Event, seconds: float) -> TimedKernel | None:
    """None if the trace does not hold enough to tell."""
    backward = op.name.endswith("backward")
    first = _MATMULS.get(op.name, int(backward))
    dtype = _FLOATS.get(_type_name(_item(op, "Input type", first)))
    left, right = _shape(op, first), _shape(op, first + 1)
    if not dtype or not left or not right or len(left) != len(right):
        return None
    if op.name in _MATMULS and len(left) in (2, 3):
        *batch, m, k = left
        return TimedKernel("matmul", dtype, ((math.prod(batch), m, right[-1], k),), seconds)
    causal = _item(op, "Concrete Inputs", _ATTENTIONS.get(op.name, 0))
    if len(left) != 4 or causal not in ("True", "False"):
        return None
    (samples, heads, queries, size), (_, kv_heads, keys, _) = left, right
    dims = (samples, heads, kv_heads, queries, keys, size, int(causal == "True"))
    kind: OpKind = "attention_backward" if backward else "attention"
    flash = "flash" in op.name and "cpu" not in op.name
    return TimedKernel(kind, dtype, (dims,), seconds, flash=flash)


def transfer_of(op: Event, seconds: float, default_ranks: int | None) -> TimedTransfer | None:
    """None if the trace does not hold enough to tell, or plans have no such operation."""
    called = str(op.args.get("Collective name") or op.name.partition(":")[2])[:60].partition(" ")[0]
    name = "p2p" if called == "send" else operation(_VARIANT.sub("", called))
    ranks = 2 if name == "p2p" else op.args.get("Group size", default_ranks)
    if "In msg nelems" in op.args:
        count, type_name = op.args["In msg nelems"], op.args.get("dtype")
    else:
        count, type_name = math.prod(_shape(op, 0) or [0]), _item(op, "Input type", 0)
    item_bytes = _ITEM_BYTES.get(_type_name(type_name))
    if not (name and item_bytes and _is_size(count) and _is_size(ranks)):
        return None
    nbytes = count * item_bytes * (ranks if name == "all_gather" else 1)
    if not 2 <= ranks <= MAX_RANKS or nbytes > MAX_SIZE:
        return None
    listed = re.findall(r"[0-9]{1,8}", str(op.args.get("Process Group Ranks", "")))
    members = tuple(map(int, listed)) if len(listed) == ranks else ()
    if name == "p2p" and not members:
        return None  # nothing tells whether it left the node
    return TimedTransfer(name, ranks, nbytes, float(f"{seconds:.9g}"), None, members, live=True)


def _item(op: Event, key: str, index: int) -> Any:
    items = op.args.get(key)
    return items[index] if isinstance(items, list) and index < len(items) else None


def _shape(op: Event, index: int) -> list[int] | None:
    shape = _item(op, "Input Dims", index)
    valid = isinstance(shape, list) and len(shape) <= 16 and all(map(_is_size, shape))
    return shape if valid and math.prod(shape) <= MAX_SIZE else None


def _is_size(value: Any) -> TypeGuard[int]:
    return type(value) is int and 1 <= value <= MAX_SIZE


def _type_name(recorded: Any) -> str:
    return str(recorded).lower().removeprefix("c10::")
