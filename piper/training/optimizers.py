"""Check that an optimizer gives the same result however its parameters are spread over devices."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from unittest import mock

import torch
from torch import Tensor, nn

from piper.capture.subject import Subject
from piper.errors import InputError
from piper.ir.plan import Plan, Program
from piper.runtime.update.muon import muon_groups
from piper.runtime.update.updater import MakeOptimizer, optimizer_for

_STEPS = 3
# For each parameter, its first value and then its gradient in each step.
_Draws = Mapping[str, Tensor]


def check_optimizer(make: MakeOptimizer, program: Program) -> None:
    """Try it on small stand-ins for the parameters, once together and once as devices hold them."""
    _check_callable(make)
    muon = {m.name for plan in program.plans for b in plan.buckets for m in b.members if m.muon}
    generator = torch.Generator().manual_seed(0)
    dims = {name: ndim for plan in program.plans for name, ndim, _ in _trained_by(plan)}
    draws = {
        name: torch.randn(1 + _STEPS, *(4, 3, 2, *[1] * ndim)[:ndim], generator=generator).double()
        for name, ndim in dims.items()
    }
    together = _changes(make, draws, muon)
    if not together:
        raise InputError(
            "The optimizer takes none of the model's trainable parameters. Give it some."
        )
    for plan in program.plans:
        held = {name: draws[name] for name, _, _ in _trained_by(plan)}
        if len(held) < len(draws) and not _agree(_changes(make, held, muon), together):
            raise InputError(
                "The optimizer's update of one parameter depends on others, which this strategy "
                "keeps on other devices. Clip with clip_norm, not in a hook; or use pp = 1."
            )
        cut = {name for name, ndim, divided in _trained_by(plan) if divided and ndim}
        if cut and not _agree_in_halves(make, held, cut - muon, together, muon):
            raise InputError(
                "This strategy gives each device a shard of a parameter, and the optimizer is not "
                "element-wise, so it would train another model. Use one that is (SGD, Adam, "
                "AdamW), or torch.optim.Muon, or zero = 0, tp = 1 and ep = 1."
            )


def taken_by_muon(make: MakeOptimizer, subject: Subject) -> set[str]:
    """The parameters that the optimizer gives to `torch.optim.Muon`."""
    _check_callable(make)
    named = [
        (name, nn.Parameter(torch.zeros((2,) * len(source.spec.shape))))
        for name, source in subject.model.sources.items()
        if source.kind == "parameter" and name in subject.model.differentiable
    ]
    with contextlib.suppress(Exception):  # which `check_optimizer` reports
        taken = {p for _, group in muon_groups(optimizer_for(make, named)) for p in group["params"]}
        return {name for name, parameter in named if parameter in taken}
    return set()


def with_muon(subject: Subject, names: set[str]) -> Subject:
    """Its plans then bring those parameters' matrices together for the optimizer."""
    return (
        replace(subject, model=replace(subject.model, muon=frozenset(names))) if names else subject
    )


def _check_callable(make: MakeOptimizer) -> None:
    if isinstance(make, torch.optim.Optimizer) or not callable(make):
        raise InputError(
            "optimizer must be a function, since each worker makes its own: "
            "optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=3e-4)."
        )


def _trained_by(plan: Plan) -> Iterator[tuple[str, int, bool]]:
    """Each parameter's name and dimensions, and whether a device holds only some of it."""
    for bucket in plan.buckets:
        for member in bucket.members if bucket.gradients else ():
            yield member.name, len(member.shape), bucket.sharded or member.cut is not None


def _agree_in_halves(
    make: MakeOptimizer, draws: _Draws, cut: set[str], together: _Draws, muon: set[str]
) -> bool:
    def half(draw: Tensor, which: int) -> Tensor:
        return draw.flatten(1).chunk(2, 1)[which].reshape(len(draw), -1, *[1] * (draw.dim() - 2))

    try:
        first, second = (
            _changes(
                make,
                {n: half(draw, which) if n in cut else draw for n, draw in draws.items()},
                muon,
            )
            for which in (0, 1)
        )
    except InputError:
        return False
    return _agree(
        {n: torch.cat((v, second[n])) if n in cut else v for n, v in first.items()}, together
    )


def _agree(changes: _Draws, expected: _Draws) -> bool:
    return all(
        (change - expected.get(name, 0)).norm() <= 1e-6 * change.norm() + 1e-14
        for name, change in changes.items()
    )


def _changes(make: MakeOptimizer, draws: _Draws, muon: set[str]) -> dict[str, Tensor]:
    """How far a few steps move each stand-in; nothing if the optimizer takes none of them. Those of
    `muon` get no gradient, since workers update them apart."""
    parameters = {name: nn.Parameter(draw[0].clone()) for name, draw in draws.items()}
    try:
        optimizer = optimizer_for(make, list(parameters.items()))
        if optimizer is None:
            return {}
        for step in range(1, 1 + _STEPS):
            for name, parameter in parameters.items():
                parameter.grad = None if name in muon else draws[name][step].clone()
            with _without_gpu():
                optimizer.step()
    except Exception as error:
        raise InputError(
            f"The optimizer fails ({type(error).__name__}: {error}). It is called with a list of "
            "one device's (name, parameter) pairs, and its step() with no closure."
        ) from error
    return {name: (p.detach() - draws[name][0]).reshape(-1) for name, p in parameters.items()}


@contextlib.contextmanager
def _without_gpu() -> Iterator[None]:
    """Even on CPU tensors, a step asks the current CUDA stream whether it is capturing a graph.
    That opens a context on GPU 0, with memory that the worker there needs."""
    with contextlib.ExitStack() as patches:
        # The check's name differs between releases.
        for name in dir(torch.optim.Optimizer):
            if name.endswith("_graph_capture_health_check"):
                patches.enter_context(
                    mock.patch.object(torch.optim.Optimizer, name, lambda _: None)
                )
        yield
