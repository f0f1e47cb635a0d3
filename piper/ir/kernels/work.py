"""What one op asks of a device, in terms that a hardware profile can price."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from piper.ir.kernels.graph import Op, Spec

Kind = Literal["view", "memory", "matmul", "grouped_matmul", "attention", "attention_backward"]

_MATMULS = {
    "aten.mm", "aten.addmm", "aten.bmm", "aten.baddbmm", "piper.accumulate_mm", "piper.add_mm",
    "piper.wide_mm",
}  # fmt: skip
# These touch the rows that they pick, not the whole table.
_LOOKUPS = {"aten.embedding", "piper.embedding_part", "piper.accumulate_rows"}


@dataclass(frozen=True, slots=True)
class Work:
    """One op's demands. `bytes` are read plus written; `scratch_bytes` live only inside the op.

    `dims` by kind:
    - `matmul`: (batch, m, n, k) for C[m, n] = A[m, k] B[k, n]; convolutions are put in this form
    - `grouped_matmul`: (groups, m, n, k) of one group, with rows spread evenly
    - `attention` and its backward: (batch, heads, kv heads, queries, keys, head size, causal).
      Under a window, `keys` are those that a query sees on average, and `causal` is 0

    The last four fields are for a GPU, and `profiles.launches` sets them. The host takes as long
    as for `host_ops` of PyTorch's ops. `strided_elements` each need their address worked out.
    Attention is `flash` if it runs at FlashAttention-2's rate, not at that of the GPU's best.
    """

    op: str
    kind: Kind
    dtype: torch.dtype
    flops: int = 0
    bytes: int = 0
    dims: tuple[int, ...] = ()
    scratch_bytes: int = 0
    launches: int = 1
    host_ops: int = 1
    strided_elements: int = 0
    flash: bool = False


def work_of(op: Op, specs: Mapping[int, Spec], bases: Mapping[int, int], rows: int) -> Work:
    reads = [specs[value] for value in op.reads]
    results = [specs[value] for value in op.results]
    dtype = (results or reads)[-1 if not results else 0].dtype
    if results and all(value in bases for value in op.results):
        return Work(op.name, "view", dtype)
    # A broadcast view costs no more to read than the tensor behind it.
    moved = [min(specs[v].nbytes(rows), specs[bases.get(v, v)].nbytes(rows)) for v in op.reads]
    traffic = sum(moved) + sum(spec.nbytes(rows) for spec in results)
    shapes = [spec.sizes(rows) for spec in reads]
    if op.name in _LOOKUPS:
        traffic = 2 * (traffic - moved[0])
    elif op.name.startswith("piper.accumulate"):
        traffic += moved[0]
    if op.name in ("piper.attention", "piper.attention_backward"):
        return _attention(op, specs, traffic)
    if op.name in _MATMULS:
        (*batch, m, k), n = shapes[-2], shapes[-1][-1]
        dims = (math.prod(batch), m, n, k)
        dtype = reads[-1].dtype if op.name == "piper.wide_mm" else dtype
        return Work(op.name, "matmul", dtype, 2 * math.prod(dims), traffic, dims)
    if op.name in ("piper.grouped_mm", "piper.grouped_mm_weight"):
        groups, (total, k), n = shapes[2][0], shapes[0], shapes[1][-1]
        each = -(-total // groups)
        dims = (groups, each, n, k) if op.name == "piper.grouped_mm" else (groups, k, n, each)
        return Work(op.name, "grouped_matmul", dtype, 2 * total * k * n, traffic, dims)
    if op.name in ("aten.convolution", "aten.convolution_backward"):
        return _convolution(op, specs, traffic)
    return Work(op.name, "memory", dtype, 0, traffic)


def _attention(op: Op, specs: Mapping[int, Spec], traffic: int) -> Work:
    query, value = specs[op.argument("query").value], specs[op.argument("value").value]
    batch, heads, queries, size = query.sizes()
    _, kv_heads, keys, value_size = value.sizes()
    causal, window = int(op.argument("causal")), op.argument("window")
    # 16-bit kernels sum the queries' gradient in fp32, and write the others for every query head.
    scratch = 4 * query.numel() + 2 * batch * heads * keys * (size + value_size) * (
        heads > kv_heads
    )
    if window and window < keys:
        keys, causal = (2 - causal) * (window - window * window // (2 * keys)), 0
    flops = 2 * batch * heads * queries * keys * (size + value_size) // (1 + causal)
    dims = (batch, heads, kv_heads, queries, keys, size, causal)
    if op.name == "piper.attention":
        return Work(op.name, "attention", query.dtype, flops, traffic, dims)
    scratch *= query.dtype.itemsize == 2
    return Work(op.name, "attention_backward", query.dtype, flops * 5 // 2, traffic, dims, scratch)


def _convolution(op: Op, specs: Mapping[int, Spec], traffic: int) -> Work:
    forward = op.name == "aten.convolution"
    weight = specs[op.argument("weight").value]
    if op.argument("transposed"):
        image = specs[op.argument("input").value]
    else:
        image = specs[op.results[0] if forward else op.reads[0]]
    channels, *window = weight.sizes()
    products = 1 if forward else sum(op.argument("output_mask")[:2])
    dims = (products, image.numel() // channels, channels, math.prod(window))
    return Work(op.name, "matmul", weight.dtype, 2 * math.prod(dims), traffic, dims)
