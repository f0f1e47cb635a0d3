"""Two markers that keep the backward half of a `torch.autograd.Function` in the forward graph.

Both halves are ordinary ops there, so that every analysis follows them. Differentiating puts the
backward half off until its gradient arrives, and no kernel has a marker.
"""

import torch
from torch import Tensor

from piper.ops.registry import piper_op


@piper_op("arriving_gradient")
def arriving_gradient(result: Tensor) -> Tensor:
    """Stands for the gradient of one of the function's results."""
    return torch.zeros_like(result)


@piper_op("own_backward")
def own_backward(
    results: list[Tensor], arriving: list[Tensor], inputs: list[Tensor], gradients: list[Tensor]
) -> list[Tensor]:
    """The `results`. From their `arriving` gradients, the `inputs` get these `gradients`."""
    return [result.clone() for result in results]


arriving_gradient.register_fake(torch.empty_like)
own_backward.register_fake(lambda results, *_: [*map(torch.empty_like, results)])
