"""Made-up inputs on which a kernel does the work that it does in a step."""

import functools

import torch
from torch import Tensor

from piper.ir.kernels.graph import Op, Ref, Sym
from piper.ir.kernels.kernel import Kernel
from piper.ir.kernels.traits import overload
from piper.runtime.rehearsal import fill_repeating

# A prime, so that no two rows of a tensor are alike and a router spreads them.
_BLOCK = 65_521
_SPREAD = 0.05


def synthetic_inputs(kernel: Kernel, rows: int, device: torch.device) -> list[Tensor]:
    """Finite floats, true masks and zero indices; experts get even shares of the rows."""
    positive = any(op.traits.takes_probabilities for op in kernel.graph.ops)
    inputs = {}
    for value in kernel.graph.inputs:
        spec = kernel.graph.specs[value]
        shape = spec.sizes(rows)
        if spec.dtype.is_floating_point:
            # One number a row is a scale or a statistic, and may meet a root or a logarithm.
            signed = not positive and len(shape) > 1 and shape[-1] > 1
            inputs[value] = floats(shape, spec.dtype, device, signed=signed)
        else:
            fill = spec.dtype == torch.bool or _is_amount(value, kernel)
            inputs[value] = torch.full(shape, fill, dtype=spec.dtype, device=device)
    for op in kernel.graph.ops:
        if op.name.startswith("piper."):
            _route(op, kernel, rows, inputs)
        if device.type == "cuda" and op.name == "aten.native_layer_norm_backward":
            _widen_statistics(op, kernel, inputs)
    return list(inputs.values())


def floats(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, *, signed: bool = True
) -> Tensor:
    """Random numbers in the normal range. One block is repeated, since drawing them is slow."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    fill_repeating(tensor, _block(dtype, device, signed))
    return tensor


@functools.cache
def _block(dtype: torch.dtype, device: torch.device, signed: bool) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    numbers = torch.rand(_BLOCK, generator=generator) * 0.75 + 0.25
    if signed:
        numbers *= (torch.randint(2, (_BLOCK,), generator=generator) * 2 - 1) * _SPREAD
    return numbers.to(device, dtype)


def _is_amount(value: int, kernel: Kernel) -> bool:
    """Whether an integer input may be a divisor: a scalar, or one that only becomes a float."""
    readers = [op for op in kernel.graph.ops if value in op.reads]
    return not kernel.graph.specs[value].shape or all(
        op.name == "aten._to_copy" and kernel.graph.specs[op.results[0]].dtype.is_floating_point
        for op in readers
    )


def _widen_statistics(op: Op, kernel: Kernel, inputs: dict[int, Tensor]) -> None:
    """CUDA keeps a layer norm's statistics in fp32, though a trace on a CPU says otherwise."""
    for value in (op.argument(name).value for name in ("mean", "rstd")):
        owner = kernel.bases.get(value, value)
        if owner in inputs and inputs[owner].dtype.itemsize < 4:
            inputs[owner] = inputs[owner].float()


def _route(op: Op, kernel: Kernel, rows: int, inputs: dict[int, Tensor]) -> None:
    """Fill the inputs that come from routing, which Piper's ops all give the same names."""
    names = {argument.name for argument in overload(op.target)._schema.arguments}

    def given(name: str) -> Tensor | None:
        value = op.argument(name).value
        tensor = inputs.get(kernel.bases.get(value, value))
        return None if tensor is None else tensor.view(-1)

    if {"counts", "rows"} <= names and (counts := given("counts")) is not None:
        total = op.argument("rows")
        if isinstance(total, Ref):
            total = kernel.graph.specs[total.value].sizes(rows)[0]
        each, rest = divmod(total.bind(n=rows) if isinstance(total, Sym) else total, len(counts))
        counts.fill_(each)[:rest] += 1
    if "choice" in names and (choice := given("choice")) is not None:
        choice.copy_(torch.arange(len(choice)) % op.argument("experts"))
    for name in names & {"order", "inverse"}:
        if (order := given(name)) is not None:
            shuffled = torch.randperm(len(order), generator=torch.Generator().manual_seed(0))
            order.copy_(shuffled.argsort() if name == "inverse" else shuffled)
