"""A model without its repeated layers, which compiles in a fraction of the time."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from piper.directives.stages import layer_of_chunks
from piper.ir.model import Chunk, Model

_LONGEST_PERIOD = 8


@dataclass(frozen=True)
class Short:
    """A whole model's pieces are what precedes its layers, each layer, and what follows them.

    `piece_of_chunk` numbers the piece of each chunk of `model`, and `stand_ins` names for each
    piece of the whole model the one in `model` that does the same.
    """

    model: Model
    piece_of_chunk: tuple[int, ...]
    stand_ins: tuple[int, ...]


def whole(model: Model) -> Short:
    pieces = tuple(layer + 1 for layer in layer_of_chunks(model))
    return Short(model, pieces, tuple(range(model.layers + 2)))


def shortened(model: Model) -> Short:
    """Whatever read the results of a dropped layer reads those of its stand-in."""
    pieces: list[list[Chunk]] = [[] for _ in range(model.layers + 2)]
    for chunk, number in zip(model.chunks, whole(model).piece_of_chunk, strict=True):
        pieces[number].append(chunk)
    stand_ins = _stand_ins([_likeness(model, piece) for piece in pieces])
    aliases: dict[str, str] = {}
    kept: list[tuple[Chunk, int]] = []
    for number, piece in enumerate(pieces):
        for chunk, twin in zip(piece, pieces[stand_ins[number]], strict=True):
            if chunk is twin:
                inputs = tuple(aliases.get(name, name) for name in chunk.inputs)
                kept.append((replace(chunk, inputs=inputs), number))
            else:
                aliases.update(zip(chunk.outputs, twin.outputs, strict=True))
    chunks, numbers = zip(*kept, strict=True)
    read = {name for chunk in chunks for name in chunk.inputs}
    updates = tuple(update for update in model.bias_updates if update.counts not in aliases)
    read.update(update.buffer for update in updates)
    sources = {name: source for name, source in model.sources.items() if name in read}
    short = replace(model, chunks=chunks, sources=sources, bias_updates=updates)
    return Short(short, numbers, tuple(stand_ins))


def _likeness(model: Model, piece: Sequence[Chunk]) -> Hashable:
    return tuple(
        (chunk.graph, *(name in model.differentiable for name in (*chunk.inputs, *chunk.outputs)))
        for chunk in piece
    )


def _stand_ins(pieces: Sequence[Hashable]) -> list[int]:
    """The first and last layers stay, and stand for no other: their neighbours differ."""
    found = [0, 1]
    while (at := len(found)) < len(pieces):
        periods = range(1, min(_LONGEST_PERIOD, at - 2, len(pieces) - 2 - at) + 1)
        period = next((n for n in periods if pieces[at : at + n] == pieces[at - n : at]), 0)
        found.extend(found[at - period :] if period else [at])
    return found
