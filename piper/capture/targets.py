"""Read from a captured model what its loss is a mean over, so that microbatches weigh right."""

from dataclasses import dataclass
from typing import NamedTuple

from piper.capture.batch import Batch, named
from piper.capture.batch_reading import Reading, reading
from piper.capture.recorder import VIEW
from piper.ir.kernels.graph import Op, Ref
from piper.ir.model import Chunk, Model

_COPIES = (VIEW, "aten._to_copy.default", "aten.alias.default", "aten.clone.default")
# With a number as their other operand, these do not change what a loss is a mean over.
_SCALINGS = ("aten.mul", "aten.div", "aten.neg")
# Ways to keep a count of zero from dividing.
_GUARDS = ("aten.clamp", "aten.clamp_min", "aten.add")
_MEAN = 1


class _Value(NamedTuple):
    chunk: Chunk
    value: int


@dataclass(frozen=True)
class CountedTargets:
    """Runs the part of the model that counts the targets. That depends on the batch alone.

    With `ignored`, that part makes the targets themselves, and those that differ from it count.
    """

    count: Reading
    broadcast: frozenset[str]
    ignored: int | None

    def __call__(self, batch: Batch) -> float:
        inputs = named(batch)
        samples = next(len(tensor) for name, tensor in inputs.items() if name not in self.broadcast)
        found = self.count.of(inputs, samples)
        return float(found if self.ignored is None else (found != self.ignored).sum())


def counted_targets(model: Model, broadcast: frozenset[str]) -> CountedTargets | None:
    """The count, if the loss is a sum divided by something that the batch alone decides."""
    reader = _LossReader(model)
    found = reader.divisors(reader.named(model.loss))
    # Beside the mean there may be routers' balance losses, which are per microbatch anyway.
    means = [divisor for divisor in found if divisor is not None]
    if len(means) != 1 or (len(found) > 1 and not model.has_balance_loss):
        return None
    count = reading(model, *means[0][0])
    return CountedTargets(count, broadcast, means[0][1]) if count else None


class _LossReader:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._homes = {name: chunk for chunk in model.chunks for name in chunk.outputs}

    def named(self, name: str) -> _Value:
        chunk = self._homes[name]
        return _Value(chunk, chunk.graph.outputs[chunk.outputs.index(name)])

    def _maker(self, at: _Value, through: tuple[str, ...]) -> tuple[_Value, Op | None]:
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
                op.name in through and len(op.reads) == 1 and isinstance(op.args[0], Ref)
            ):
                at = _Value(chunk, op.reads[0])
            else:
                return at, op

    def divisors(self, loss: _Value) -> list[tuple[_Value, int | None] | None]:
        """For each term of the loss, what it is divided by, or None."""
        found: list[tuple[_Value, int | None] | None] = []
        terms = [loss]
        while terms:
            (chunk, _), op = self._maker(terms.pop(), _SCALINGS)
            operands = [_Value(chunk, value) for value in op.reads] if op else []
            if op and op.name in ("aten.add", "aten.sub"):
                terms.extend(operands)
            elif op and op.name == "aten.nll_loss_forward" and op.args[2:4] == (None, _MEAN):
                found.append((operands[1], op.args[4]))
            elif op and op.name == "aten.div" and len(operands) == 2 and self._is_sum(operands[0]):
                count = self._maker(operands[1], _GUARDS)[0]
                found.append(
                    (count, None) if self._is_sum(count) and reading(self._model, *count) else None
                )
            else:
                found.append(None)
        return found

    def _is_sum(self, at: _Value) -> bool:
        op = self._maker(at, _SCALINGS)[1]
        return op is not None and op.name == "aten.sum"
