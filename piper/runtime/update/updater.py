"""The optimizer's step on one device: clip, skip what is not finite, and update."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from piper.runtime.streams import Streams
from piper.runtime.update import fused
from piper.runtime.update.fused import FusedUpdate, Trained
from piper.runtime.update.muon import SharedMuon
from piper.runtime.update.staged import StagedUpdate

MakeOptimizer = Callable[[list[tuple[str, nn.Parameter]]], torch.optim.Optimizer]


def optimizer_for(
    make: MakeOptimizer, named: list[tuple[str, nn.Parameter]]
) -> torch.optim.Optimizer | None:
    """None if the optimizer picks its parameters, and picks none of these."""
    try:
        return make(named) if named else None
    except ValueError as error:
        if "empty parameter list" not in str(error):
            raise
        return None


class Updater:
    """`gradients` are the flat buffers behind `trained`. `lr_factor` scales each group's rate.

    Unless `may_wait`, the host reads no result from the device once a fused optimizer has its
    state: the kernel itself skips a step that is not finite.
    """

    def __init__(
        self,
        make: MakeOptimizer,
        trained: Sequence[Trained],
        gradients: Sequence[Tensor],
        may_wait: bool,
    ) -> None:
        self.optimizer = optimizer_for(make, [(t.name, t.parameter) for t in trained])
        self.make, self.trained, self.lr_factor = make, trained, 1.0
        self._gradients, self._may_wait = list(gradients), may_wait
        self._fused = self.optimizer is not None and fused.fuse(self.optimizer)
        # The kernels take their scale in fp32, which would cost fp64 gradients their digits.
        self._scales = self._fused and all(g.dtype != torch.float64 for g in gradients)
        self._kernels: list[FusedUpdate] = []
        self._steps: list[Tensor] = []

    def step(
        self,
        squares: Tensor,
        clip_norm: float | None,
        streams: Streams,
        muon: SharedMuon | None = None,
    ) -> None:
        """Clip as `torch.nn.utils.clip_grad_norm_` does, by the norm that `squares` gives."""
        if self.optimizer is None and muon is None:
            return
        scale = skip = None
        if self._may_wait or not self._kernels:
            if not math.isfinite(norm := math.sqrt(squares.item())):
                return
            if clip_norm is not None and norm + 1e-6 > clip_norm:
                scale = squares.new_tensor((norm + 1e-6) / clip_norm)
        else:
            skip = squares.isfinite().logical_not().float()
            if clip_norm is not None:
                scale = ((squares.sqrt() + 1e-6) / clip_norm).clamp(min=1.0)
        if scale is not None and not self._scales:
            for flat in self._gradients:
                flat.div_(scale)
            scale = None
        # A device without any piece of a matrix still takes part in the exchanges.
        done = muon.step(self.optimizer, self.trained, self.lr_factor) if muon else set()
        if self.optimizer is None:
            return
        with _scaled_rates(self.optimizer, self.lr_factor):
            if self._fused:
                self._fused_step(
                    self.optimizer, streams, None if scale is None else scale.float(), skip
                )
            else:
                self._ordinary_step(self.optimizer, [t for t in self.trained if t.name not in done])

    def _fused_step(
        self,
        optimizer: torch.optim.Optimizer,
        streams: Streams,
        scale: Tensor | None,
        skip: Tensor | None,
    ) -> None:
        if not self._kernels:
            self._prepare(optimizer)
        if self._steps:
            torch._foreach_add_(self._steps, 1)
        for kernel in self._kernels:
            kernel(streams, scale, skip)
        if self._steps and skip is not None:
            torch._foreach_sub_(self._steps, [skip] * len(self._steps))

    def _prepare(self, optimizer: torch.optim.Optimizer) -> None:
        """One kernel for the parameters of a group that are alike in type and place."""
        trained = {each.parameter: each for each in self.trained}
        for group in optimizer.param_groups:
            alike: dict[object, list[Trained]] = defaultdict(list)
            for each in filter(None, map(trained.get, group["params"])):
                alike[each.value.dtype, each.gradient.dtype, each.weights is None].append(each)
            for some in alike.values():
                kernel = (StagedUpdate if some[0].piece else FusedUpdate)(optimizer, group, some)
                self._kernels.append(kernel)
                self._steps += kernel.steps

    def _ordinary_step(self, optimizer: torch.optim.Optimizer, trained: Sequence[Trained]) -> None:
        """Any optimizer. Where its parameters are offloaded, it runs on the host."""
        for each in trained:
            each.parameter.grad = each.gradient.to(each.value)
        optimizer.step()
        for _, parameter, value, _, _, weights in trained:
            # An optimizer may assign to `.data`, which takes it out of the flat buffer.
            if parameter.data_ptr() != value.data_ptr():
                parameter.data = value.copy_(parameter)
            if weights is not None:
                weights.copy_(value)
            parameter.grad = None


@contextlib.contextmanager
def _scaled_rates(optimizer: torch.optim.Optimizer, factor: float) -> Iterator[None]:
    rates = [(g, g["lr"]) for g in optimizer.param_groups if factor != 1 and "lr" in g]
    for group, rate in rates:
        group["lr"] = rate * factor
    yield
    for group, rate in rates:
        group["lr"] = rate
