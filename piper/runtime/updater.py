"""The optimizer's step on one device: clip, skip what is not finite, and update."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

MakeOptimizer = Callable[[list[tuple[str, nn.Parameter]]], torch.optim.Optimizer]

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


class Trained(NamedTuple):
    """What the optimizer holds of a parameter, and the views of flat buffers behind it."""

    name: str
    parameter: nn.Parameter
    value: Tensor
    gradient: Tensor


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
        self._fused = self.optimizer is not None and _fuse(self.optimizer)
        # The kernels take their scale in fp32, which would cost fp64 gradients their digits.
        self._scales = self._fused and all(g.dtype == torch.float32 for g in gradients)
        self._kernels: list[Callable[[Tensor | None, Tensor | None], None]] = []

    def step(self, squares: Tensor, clip_norm: float | None) -> None:
        """Clip as `torch.nn.utils.clip_grad_norm_` does, by the norm that `squares` gives."""
        if self.optimizer is None:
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
        if scale is not None and not (self._scales and self._kernels):
            for flat in self._gradients:
                flat.div_(scale)
            scale = None
        with _scaled_rates(self.optimizer, self.lr_factor):
            for kernel in self._kernels:
                kernel(None if scale is None else scale.float(), skip)
            if not self._kernels:
                self._ordinary_step(self.optimizer)

    def _ordinary_step(self, optimizer: torch.optim.Optimizer) -> None:
        for _, parameter, _, gradient in self.trained:
            parameter.grad = gradient
        optimizer.step()
        for _, parameter, value, _ in self.trained:
            # An optimizer may assign to `.data`, which takes it out of the flat buffer.
            if parameter.data_ptr() != value.data_ptr():
                parameter.data = value.copy_(parameter)
        if self._fused:
            self._kernels = [
                _kernel(optimizer, group, [p for p in group["params"] if p.dtype == dtype])
                for group in optimizer.param_groups
                for dtype in {p.dtype for p in group["params"]}
            ]


def _fuse(optimizer: torch.optim.Optimizer) -> bool:
    """Turn on the fused kernel where the user made no choice. Say if it is the whole step."""
    groups = optimizer.param_groups
    if type(optimizer) not in _FUSABLE or not all(map(_may_fuse, groups)):
        return False
    for group in groups:
        group["fused"] = True
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return not hooked and "step" not in vars(optimizer)


def _may_fuse(group: dict[str, Any]) -> bool:
    chosen = group["fused"] or (group["fused"] is None and group["foreach"] is None)
    settings = [*group.get("betas", ()), group["lr"], group["weight_decay"]]
    return (
        chosen
        and not (group["differentiable"] or any(isinstance(s, Tensor) for s in settings))
        and all(p.dtype in (torch.float32, torch.float64) for p in group["params"])
    )


def _kernel(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], parameters: list[Tensor]
) -> Callable[[Tensor | None, Tensor | None], None]:
    """The fused call that `optimizer.step` would make, with its lists of tensors built once."""
    gradients: Any = [parameter.grad for parameter in parameters]

    def states(key: str) -> list[Tensor]:
        held = (optimizer.state.get(parameter, {}) for parameter in parameters)
        return [state[key] for state in held if key in state]

    def settings(*keys: str) -> dict[str, Any]:
        return {key: group[key] for key in ("lr", "weight_decay", "maximize", *keys)}

    # A checkpoint may have brought momenta that the group no longer uses.
    steps, momenta = states("step"), states("momentum_buffer") if group.get("momentum") else []
    moments = [states(key) for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")]

    def sgd(scale: Tensor | None, skip: Tensor | None) -> None:
        torch._fused_sgd_(
            parameters,
            gradients,
            momenta,
            **settings("momentum", "dampening", "nesterov"),
            is_first_step=False,
            grad_scale=scale,
            found_inf=skip,
        )

    def adam(scale: Tensor | None, skip: Tensor | None) -> None:
        update: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        torch._foreach_add_(steps, 1)
        update(
            parameters,
            gradients,
            *moments,
            steps,
            **settings("eps", "amsgrad"),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            grad_scale=scale,
            found_inf=skip,
        )
        if skip is not None:
            torch._foreach_sub_(steps, [skip] * len(steps))

    return sgd if isinstance(optimizer, torch.optim.SGD) else adam


@contextlib.contextmanager
def _scaled_rates(optimizer: torch.optim.Optimizer, factor: float) -> Iterator[None]:
    rates = [(g, g["lr"]) for g in optimizer.param_groups if factor != 1 and "lr" in g]
    for group, rate in rates:
        group["lr"] = rate * factor
    yield
    for group, rate in rates:
        group["lr"] = rate
