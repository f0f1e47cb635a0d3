"""Mamba's selective scan, in a number of ops that grows with the logarithm of the length.

transformers offers a loop over tokens, of which every turn would be captured, and a higher-order
op, which workers do not have.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch._higher_order_ops.associative_scan import generic_associative_scan


def associative_scan(
    combine: Callable[..., Any], tensors: Sequence[Tensor], dim: int, combine_mode: str
) -> Any:
    """For an element-wise `combine`, whatever the mode."""
    count = len(tensors)
    return generic_associative_scan(
        lambda *both: combine(both[:count], both[count:]), [*tensors], dim
    )
