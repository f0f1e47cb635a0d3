"""Which ops of a compiled kernel Inductor makes into one launch."""

import functools
from collections.abc import Collection, Mapping, Sequence

import torch

from piper.ir.kernels.graph import Op, overload

# Ops that make each element from a few others, but lack PyTorch's tag for that.
_ELEMENTWISE = {
    "aten._to_copy", "aten.cat", "aten.clone", "aten.constant_pad_nd", "aten.full_like",
    "aten.gelu", "aten.native_dropout", "aten.new_zeros", "aten.scalar_tensor",
    "aten.slice_backward",
}  # fmt: skip
# Inductor also fuses reductions and lookups along a row with what comes before and after them.
ROW_REDUCTIONS = {
    "aten._softmax", "aten._softmax_backward_data", "aten._log_softmax", "aten.native_layer_norm",
    "aten._log_softmax_backward_data", "piper.rms_norm", "piper.rms_norm_backward",
    "aten.gather", "aten.mean", "aten.sum",
}  # fmt: skip


@functools.cache
def is_elementwise(target: str) -> bool:
    name = target.rpartition(".")[0]
    return name in _ELEMENTWISE or torch.Tag.pointwise in overload(target).tags


def fused_runs(
    ops: Sequence[Op], bases: Mapping[int, int], also: Collection[str] = ROW_REDUCTIONS
) -> list[list[int]]:
    """The positions of the ops that are not views, in runs that each make one launch.

    Element-wise ops that follow each other share a run, and so do those named in `also`.
    """
    launched = [at for at, op in enumerate(ops) if not op.results or op.results[0] not in bases]
    runs: list[list[int]] = []
    before = False
    for at in launched:
        joins = ops[at].name in also or is_elementwise(ops[at].target)
        if not (joins and before):
            runs.append([])
        runs[-1].append(at)
        before = joins
    return runs
