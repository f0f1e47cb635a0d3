"""Check a batch's token ids and labels before a step.

On a device, one that is out of range would end the worker or, in a divided vocabulary, go unseen.
"""

from typing import NamedTuple

from piper.capture.batch import Inputs
from piper.capture.splitting.reading import Reading, reading
from piper.errors import InputError
from piper.ir.kernels.graph import Sym
from piper.ir.model import Model


class IndexCheck(NamedTuple):
    indices: Reading
    limit: int
    ignored: tuple[int, ...]

    def apply(self, inputs: Inputs, samples: int) -> None:
        found = self.indices.of(inputs, samples)
        low, high = map(int, found.aminmax())
        if low >= 0 and high < self.limit:
            return
        wrong = (found < 0) | (found >= self.limit)
        for index in self.ignored:
            wrong &= found != index
        if wrong.any():
            others = "".join(f", or {index} to ignore a target" for index in self.ignored)
            raise InputError(
                f"The batch's {' or '.join(self.indices.sources)} holds {int(found[wrong][0])}, "
                f"but the model takes 0 to {self.limit - 1}{others}. Check the tokenizer and the "
                "padding."
            )


def index_checks(model: Model) -> list[IndexCheck]:
    checks = []
    for chunk in model.chunks:
        for op in chunk.graph.ops:
            if op.name in ("aten.embedding", "piper.token_scores"):
                table, indices = op.reads
                limit = chunk.graph.specs[table].shape[op.name == "piper.token_scores"]
                tests = (
                    t
                    for t in chunk.graph.ops
                    if t.target == "aten.ne.Scalar" and t.reads == [indices]
                )
                ignored = tuple(t.args[1] for t in tests) if op.name == "piper.token_scores" else ()
                found = reading(model, chunk, indices)
                if not isinstance(limit, Sym) and found.needs_only_the_batch(model):
                    checks.append(IndexCheck(found, limit, ignored))
    return checks
