"""Whether a captured model keeps packed documents apart."""

from collections import defaultdict

from piper.capture.batch import input_name
from piper.errors import InputError
from piper.ir.kernels.graph import Op
from piper.ir.model import Model

_SOFTMAX = ("piper.attention", "aten._softmax", "aten._safe_softmax")
_ALONG_THE_SEQUENCE = ("aten.convolution",)


def check_keeps_documents_apart(model: Model) -> None:
    """Each layer must attend, under a mask that follows from where `position_ids` start again.

    That is a value which no weight went into, and which counts those starts.
    """
    positions, documents = {input_name("position_ids")}, set[str]()
    learned = {name for name, source in model.sources.items() if source.kind == "parameter"}
    ops: dict[int | None, list[Op]] = defaultdict(list)
    masked: set[int | None] = set()
    for chunk in model.chunks:
        graph, layer = chunk.graph, chunk.tag("LAYER") if model.count("LAYER") else 0
        named = [*zip(chunk.inputs, graph.inputs, strict=True)]
        placed, counted, weighted = (
            {value for name, value in named if name in names}
            for names in (positions, documents, learned)
        )
        for op in graph.ops:
            if not weighted.isdisjoint(op.reads):
                weighted.update(op.results)
                masked.update([layer] * (not counted.isdisjoint(op.reads)))
            elif not placed.isdisjoint(op.reads):
                placed.update(op.results)
                if op.name == "aten.cumsum" or not counted.isdisjoint(op.reads):
                    counted.update(op.results)
        ops[layer] += graph.ops
        for names, values in ((positions, placed), (documents, counted), (learned, weighted)):
            names.update(
                n for n, v in zip(chunk.outputs, graph.outputs, strict=True) if v in values
            )
    for layer in sorted(key for key in ops if key is not None):
        names = {op.name for op in ops[layer]}
        if not names.isdisjoint(_ALONG_THE_SEQUENCE):
            fault = "has a convolution, which would reach across them"
        elif layer not in masked or names.isdisjoint(_SOFTMAX):
            fault = "has no attention that position_ids keep within them"
        else:
            continue
        raise InputError(
            f"this model cannot keep packed documents apart: layer {layer} {fault}. Remove packing."
        )
