"""Which activations a compiled backward pass recomputes instead of saving.

Element-wise ops cost next to nothing inside a fused kernel, so only their inputs need be kept.
"""

from collections.abc import Sequence

from piper.capture.backward.autodiff import Joint
from piper.ir.kernels.graph import Op, ancestors


def remade(joint: Joint, forward: Sequence[Op], saved: set[int]) -> set[int]:
    """The results of element-wise ops in `forward` that are best not saved.

    `saved` are the values that the backward pass reads. Connected ops are made again together, if
    what they are made from adds fewer bytes than they free.
    """

    def owners(values: Sequence[int]) -> set[int]:
        return {joint.bases.get(value, value) for value in values}

    def nbytes(values: set[int]) -> int:
        return sum(joint.specs[value].nbytes(1) for value in values)

    # The next chunk holds the outputs anyway.
    handed_on = owners(joint.outputs)
    groups: list[set[int]] = []
    for op in forward:
        if op.seed is None and op.traits.elementwise and handed_on.isdisjoint(op.results):
            joined = [group for group in groups if group & owners(op.reads)]
            groups = [group for group in groups if group not in joined]
            groups.append({*op.results}.union(*joined))
    dropped: set[int] = set()
    for group in groups:
        ops = ancestors([op for op in forward if owners(op.results) <= group], saved & group)
        sources = owners([value for op in ops for value in op.reads]) - group
        if nbytes(sources - saved) < nbytes(saved & group):
            dropped |= group
            saved = saved - group | sources
    return dropped


def beside_their_peers(ops: list[Op], again: set[int], joint: Joint) -> list[Op]:
    """Delay recomputing each value in `again` until an element-wise op reads the same inputs.

    Inductor then fuses the two. A weight gradient that needs the value is delayed with it.
    """
    for op in [op for op in ops if not again.isdisjoint(op.results)]:
        sources = {joint.bases.get(value, value) for value in op.reads}
        start, waiting, held, passed = ops.index(op), [op], {*op.results}, []
        for at, later in enumerate(ops[start + 1 :], start + 1):
            if not held.isdisjoint(later.reads):
                waiting.append(later)
                held.update(later.results)
                continue
            passed.append(later)
            shares = any(joint.bases.get(value, value) in sources for value in later.reads)
            if shares and later.traits.elementwise:
                ops = [*ops[:start], *passed, *waiting, *ops[at + 1 :]]
                break
    return ops
