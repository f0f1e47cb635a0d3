"""Which ops of a compiled kernel Inductor makes into one launch."""

from collections.abc import Mapping, Sequence

from piper.ir.kernels.graph import Op


def fuses(op: Op, row_wise: bool = True) -> bool:
    """Element-wise ops always fuse. Inductor also fuses `row_wise` ones, such as softmax."""
    return op.traits.elementwise or (row_wise and op.traits.fusion == "row_wise")


def fused_runs(
    ops: Sequence[Op], bases: Mapping[int, int], row_wise: bool = True
) -> list[list[int]]:
    """The positions of the ops that are not views, in runs that each make one launch."""
    launched = [at for at, op in enumerate(ops) if not op.results or op.results[0] not in bases]
    runs: list[list[int]] = []
    before = False
    for at in launched:
        joins = fuses(ops[at], row_wise)
        if not (joins and before):
            runs.append([])
        runs[-1].append(at)
        before = joins
    return runs
