"""What one process computes: the result that every strategy must give."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from piper.capture.backward.replay import Values, replay
from piper.capture.batch import Batch, Inputs, weighed
from piper.capture.huggingface import without_cache
from piper.capture.subject import Subject
from piper.ir.kernels.graph import Op
from piper.ir.kernels.traits import overload
from piper.ops import deferred_bias_updates


def accumulate_gradients(
    subject: Subject, module: nn.Module, batch: Batch, pieces: int = 1
) -> float:
    """Run `module` eagerly on `batch`, add to its gradients and return the loss.

    A loss that is per microbatch by nature, like a router's balance, needs the same `pieces`.
    """
    total = 0.0
    with deferred_bias_updates(), without_cache(module), torch.enable_grad():
        for loss, weight in _terms(subject, module, subject.form.checked(batch), pieces):
            if weight:
                (loss * weight).backward()
                total += loss.item() * weight
    return total


def _terms(
    subject: Subject, module: nn.Module, inputs: Inputs, pieces: int
) -> Iterator[tuple[Tensor, float]]:
    if pieces > 1 and subject.totals is None:
        form = subject.form
        for part, weight in weighed(form, form.split(inputs, pieces), subject.loss_weight):
            yield _eager_loss(subject, module, part), weight
        return
    if pieces > 1:
        # Only the capture can tell a balance loss from the other terms, which cancel here.
        given = inputs | subject.totals_of(inputs, module.get_buffer)
        yield _captured_loss(subject, module, given, pieces), 1.0
        yield _captured_loss(subject, module, given, 1), -1.0
    yield _eager_loss(subject, module, inputs), 1.0


def _eager_loss(subject: Subject, module: nn.Module, inputs: Inputs) -> Tensor:
    given = subject.form.as_given(inputs)
    output = module(**given) if isinstance(given, dict) else module(*given)
    return output["loss"] if isinstance(output, dict) else getattr(output, "loss", output)


def _captured_loss(subject: Subject, module: nn.Module, inputs: Inputs, pieces: int) -> Tensor:
    """The mean over `pieces` microbatches, from running the captured ops one by one."""
    model, form, losses = subject.model, subject.form, []
    state = {**dict(module.named_parameters()), **dict(module.named_buffers()), **model.literals}

    def call(op: Op, values: Values) -> object:
        args, kwargs = op.arguments(values, "cpu", b=form.samples // pieces)
        if op.name == "aten.view":  # the capture knows no strides
            args = (args[0].contiguous(), *args[1:])
        return overload(op.target)(*args, **kwargs)

    for part in form.split({name: inputs[name] for name in form.shapes}, pieces):
        given = {**state, **inputs, **part}
        named = {
            name: given[name].to(source.spec.dtype)
            for name, source in model.sources.items()
            if name in given
        }
        for chunk in model.chunks:
            made = replay(chunk.graph, [named[name] for name in chunk.inputs], call)
            named.update(zip(chunk.outputs, made, strict=True))
        losses.append(named[model.loss].sum())
    return torch.stack(losses).mean()
