"""The global batch: its checks, and how it is cut into microbatches and weighed."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from piper.errors import InputError, suggest

Batch = Sequence[torch.Tensor] | Mapping[str, torch.Tensor]
LossWeight = Callable[[Any], Any]
Inputs = dict[str, torch.Tensor]


@dataclass(frozen=True)
class BatchForm:
    """What all batches of a run have in common. Inputs are named by keyword or by position."""

    keywords: bool
    shapes: Mapping[str, tuple[int, ...]]
    dtypes: Mapping[str, torch.dtype]
    broadcast: frozenset[str]
    samples: int

    @classmethod
    def of(cls, batch: Batch, broadcast: Collection[str | int] = ()) -> "BatchForm":
        inputs = named(batch)
        wanted = [broadcast] if isinstance(broadcast, str | int) else broadcast
        whole = frozenset(input_name(key) for key in wanted)
        for name in whole - inputs.keys():
            raise InputError(
                f"broadcast names {name}, which the batch lacks. {suggest(name, inputs)}"
            )
        sizes = {name: tuple(t.shape[:1]) for name, t in inputs.items() if name not in whole}
        if len(set(sizes.values())) != 1 or set(sizes.values()) & {(), (0,)}:
            found = ", ".join(f"{name} is {list(inputs[name].shape)}" for name in sizes)
            raise InputError(
                "The batch is split on dimension 0, so its tensors must share it "
                f"({found or 'there are none to split'}). Name in broadcast= those that every "
                "microbatch gets whole."
            )
        shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
        dtypes = {name: tensor.dtype for name, tensor in inputs.items()}
        return cls(isinstance(batch, Mapping), shapes, dtypes, whole, next(iter(sizes.values()))[0])

    def checked(self, batch: Batch) -> Inputs:
        inputs = named(batch)
        if inputs.keys() != self.shapes.keys():
            raise InputError(
                f"This batch has {', '.join(inputs)}, but the plan was compiled for "
                f"{', '.join(self.shapes)}."
            )
        for name, tensor in inputs.items():
            if (tuple(tensor.shape), tensor.dtype) != (self.shapes[name], self.dtypes[name]):
                raise InputError(
                    f"In this batch {name} is {tensor.dtype} {list(tensor.shape)}, but the plan "
                    f"was compiled for {self.dtypes[name]} {list(self.shapes[name])}. Pad the "
                    "batch to that shape (with labels of -100, for a language model), or start a "
                    "new Trainer."
                )
        return inputs

    def split(self, inputs: Inputs, count: int) -> list[Inputs]:
        size = self.samples // count
        return [
            {n: t if n in self.broadcast else t[at : at + size] for n, t in inputs.items()}
            for at in range(0, self.samples, size)
        ]

    def as_given(self, inputs: Inputs) -> Batch:
        """`inputs` as the tuple or the dict that the user writes."""
        ordered = {name: inputs[name] for name in self.shapes}
        return (
            {n.removeprefix("input "): t for n, t in ordered.items()}
            if self.keywords
            else tuple(ordered.values())
        )


def input_name(key: str | int) -> str:
    """The space keeps inputs apart from the model's own names."""
    return f"input {key}"


def named(batch: Batch) -> Inputs:
    if isinstance(batch, Mapping):
        inputs = {input_name(key): value for key, value in batch.items()}
    elif isinstance(batch, tuple | list):
        inputs = {input_name(position): value for position, value in enumerate(batch)}
    else:
        raise InputError(
            f"A batch is a tuple or a dict of tensors, not a {type(batch).__name__}. "
            "For one tensor, write (tensor,)."
        )
    for name, value in inputs.items():
        if not isinstance(value, torch.Tensor):
            raise InputError(
                f"The batch's {name} is a {type(value).__name__}, not a tensor. Make it one, or "
                "make it an attribute of the model."
            )
    return inputs


def weighed(
    form: BatchForm, parts: list[Inputs], loss_weight: LossWeight | None
) -> list[tuple[Inputs, float]]:
    """Each microbatch with its share of the step's loss."""
    sources, weights = shares_of_loss(counted(form, parts, loss_weight), loss_weight)
    return [(parts[source], weight) for source, weight in zip(sources, weights, strict=True)]


def counted(form: BatchForm, parts: list[Inputs], loss_weight: LossWeight | None) -> list[float]:
    """The targets in each microbatch."""
    counts = [float(loss_weight(form.as_given(part))) if loss_weight else 1.0 for part in parts]
    if not all(0 <= count < float("inf") for count in counts):
        raise InputError(f"loss_weight must count a microbatch's targets, but gave {counts}.")
    return counts


def shares_of_loss(
    counts: list[float], loss_weight: LossWeight | None
) -> tuple[list[int], list[float]]:
    """For each microbatch, the one whose data it runs on, and its share of the step's loss.

    A microbatch with no targets could make the model divide 0 by 0, and no weight undoes that. So
    it runs on another's data, and adds exactly zero.
    """
    total = sum(counts)
    if not total:
        raise InputError("This batch has no target that counts, so it has no loss. Skip it.")
    spare, keeps_own = counts.index(max(counts)), isinstance(loss_weight, NextTokenCount)
    sources = [at if count or keeps_own else spare for at, count in enumerate(counts)]
    return sources, [count / total for count in counts]


@dataclass(frozen=True)
class NextTokenCount:
    """The targets of a causal language model, whose labels are at `key` in the batch.

    With no target its captured loss is zero, so such a microbatch keeps its data, and its tokens
    still count towards the routers' loads.
    """

    key: str | int

    def __call__(self, batch: Any) -> int:
        return int((batch[self.key][:, 1:] != -100).sum())
