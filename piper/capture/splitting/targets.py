"""Recognise the usual loss, one mean over counted targets. It needs no total of the whole batch:
each microbatch only has to weigh its share of the targets."""

from dataclasses import dataclass
from typing import NamedTuple

from piper.capture.batch import Batch, named
from piper.capture.recorder import VIEW
from piper.capture.splitting.flow import Flows, batch_numbers
from piper.capture.splitting.reading import Reading, reading
from piper.ir.kernels.graph import Op, Ref
from piper.ir.model import Chunk, Model

_COPIES = (VIEW, "aten._to_copy.default", "aten.alias.default", "aten.clone.default")
# With a constant as their other operand, these do not change what a loss is a mean over.
_SCALINGS = ("aten.mul", "aten.div", "aten.neg")


class _Value(NamedTuple):
    chunk: Chunk
    value: int


@dataclass(frozen=True)
class CountedTargets:
    """Runs the part of the model that counts the targets. That depends on the batch alone."""

    count: Reading
    broadcast: frozenset[str]

    def __call__(self, batch: Batch) -> float:
        inputs = named(batch)
        samples = next(len(tensor) for name, tensor in inputs.items() if name not in self.broadcast)
        return float(self.count.of(inputs, samples))


def counted_targets(model: Model, flows: Flows, broadcast: frozenset[str]) -> CountedTargets | None:
    """The count, if all that stands beside that mean is balance losses and the weights' own
    terms."""
    reader = _LossReader(model)
    terms, means = [reader.named(model.loss)], []
    while terms:
        at, op = reader.maker(terms.pop(), _SCALINGS)
        if flows.chunks[at.chunk].values[at.value].kind in ("curved", "fixed"):
            continue
        if (
            op
            and op.name in ("aten.add", "aten.sub")
            and not batch_numbers(op, at.chunk.graph.specs)
        ):
            terms += [_Value(at.chunk, value) for value in op.reads]
        else:
            means.append(reader.count_of(at))
    if len(means) != 1 or not means[0] or flows.alters:
        return None
    count = reading(model, *means[0])
    return CountedTargets(count, broadcast) if count.needs_only_the_batch(model) else None


class _LossReader:
    def __init__(self, model: Model) -> None:
        self._homes = {name: chunk for chunk in model.chunks for name in chunk.outputs}

    def named(self, name: str) -> _Value:
        chunk = self._homes[name]
        return _Value(chunk, chunk.graph.outputs[chunk.outputs.index(name)])

    def maker(self, at: _Value, through: tuple[str, ...] = ()) -> tuple[_Value, Op | None]:
        """The op that makes a value, looking past copies and the one-tensor ops in `through`."""
        while True:
            chunk, value = at
            op = next((op for op in chunk.graph.ops if value in op.outputs), None)
            if op is None:
                name = chunk.inputs[chunk.graph.inputs.index(value)]
                if name not in self._homes:
                    return at, None
                at = self.named(name)
            elif op.target in _COPIES or (
                op.name in through
                and [*map(Ref, op.reads)] == [op.args[0]]
                and not batch_numbers(op, chunk.graph.specs)
            ):
                at = _Value(chunk, op.reads[0])
            else:
                return at, op

    def count_of(self, mean: _Value) -> _Value | None:
        """The count in `where(counted, losses, 0).sum() / counted.sum().clamp(min=1)`."""
        match self._operands(mean, "aten.div.Tensor"):
            case [total, divisor]:
                masked = self._operands(total, "aten.sum.default")
                counts = self._operands(divisor, "aten.clamp.default", 1)
            case _:
                return None
        picked = self._operands(masked[0], "aten.where.self") if masked else []
        counted = self._operands(counts[0], "aten.sum.default") if counts else []
        if not picked or counted != picked[:1]:
            return None
        _, otherwise = self.maker(picked[2])
        is_zero = otherwise and otherwise.name == "aten.scalar_tensor" and otherwise.args == (0,)
        shapes = {at.chunk.graph.specs[at.value].shape for at in (masked[0], counted[0])}
        return counts[0] if is_zero and len(shapes) == 1 else None

    def _operands(self, at: _Value, target: str, *numbers: int) -> list[_Value]:
        """The tensors that `at` is made from, if it is made by `target` with just these
        `numbers`."""
        (chunk, _), op = self.maker(at)
        if not op or op.target != target or op.args[len(op.reads) :] != numbers:
            return []
        return [_Value(chunk, value) for value in op.reads]
