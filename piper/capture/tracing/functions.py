"""A `torch.autograd.Function`, of which Dynamo has traced both halves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_map_only

from piper.ops.own_backward import arriving_gradient, own_backward


@dataclass(frozen=True, eq=False)
class TracedFunction:
    """The target of a node that applies the function.

    `forward` gives the results and what is saved. `backward` takes a gradient for each result and
    what was saved, and gives one for each input. `learnt_inputs` and `learnt_results` are the
    positions of those that have a gradient.
    """

    forward: fx.Graph
    backward: fx.Graph
    learnt_inputs: tuple[int, ...]
    learnt_results: tuple[int, ...]

    def apply(self, inputs: Sequence[Any], run: Callable[[fx.Graph, Sequence[Any]], Any]) -> Any:
        """Run both halves through `run`, and join them with Piper's markers."""
        made, saved = run(self.forward, tree_map_only(Tensor, Tensor.detach, inputs))
        results = list(made) if isinstance(made, tuple | list) else [made]
        arriving = tree_map_only(Tensor, torch.zeros_like, results)
        for at in self.learnt_results:
            arriving[at] = arriving_gradient(results[at])
        found = run(self.backward, [*arriving, *saved])
        given = [at for at in self.learnt_inputs if found[at] is not None]
        joined = own_backward(
            [results[at] for at in self.learnt_results],
            [arriving[at] for at in self.learnt_results],
            [inputs[at] for at in given],
            [_fitted(found[at], inputs[at]) for at in given],
        )
        for at, result in zip(self.learnt_results, joined, strict=True):
            results[at] = result
        return tuple(results) if isinstance(made, tuple | list) else results[0]


def _fitted(gradient: Tensor, tensor: Tensor) -> Tensor:
    """Autograd sums and casts what a backward half returns, until it is like its input."""
    return gradient.sum_to_size(tensor.shape).to(tensor.dtype)
