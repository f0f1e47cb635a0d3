"""Recognise computations that a model spells out op by op, and give them to fused kernels.

A pattern is matched on a chunk's ATen ops, so it is found whatever the model or its modules are
called. What matches no pattern stays as it was written.
"""

from piper.capture.patterns import activations, assignment, attention, norms, rotary, widening
from piper.capture.patterns.rewriting import rewritten, whole_slice
from piper.ir.kernels.graph import Graph

# Each pass sees the results of those before it.
_PASSES = (
    (whole_slice, norms.rms_norm, activations.tanh_gelu, rotary.by_tables, rotary.by_pairs),
    (norms.norm_weight, activations.gated, attention.filled_in_parts, widening.wide_matmul),
    (attention.transposed_last, widening.narrow_logits, assignment.through_mask),
    (attention.grouped_heads, attention.own_values),
)


def recognised(graph: Graph, learnt: frozenset[int]) -> Graph:
    """`graph` with fused ops. `learnt` are the inputs that have a gradient."""
    for rules in _PASSES:
        graph = rewritten(graph, learnt, rules)
    return graph
