"""Capture a model as chunks."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from piper.capture.failures import place_of
from piper.capture.tracing import aten
from piper.capture.tracing.cutting import ChunkNodes, cut, example, is_number
from piper.capture.tracing.dynamo import Forward, Trace, trace
from piper.capture.tracing.masks import read_masks
from piper.capture.tracing.tidying import tidy
from piper.errors import InputError
from piper.ir.kernels.graph import Graph, Sym, ancestors, subgraph
from piper.ir.model import BiasUpdate, Chunk, Model, ModelInput


def capture(
    model: nn.Module,
    forward: Forward,
    inputs: Mapping[str, torch.Tensor],
    broadcast: frozenset[str] = frozenset(),
    compute_dtype: torch.dtype | None = None,
) -> Model:
    """Capture `forward(inputs)`, which calls `model`, for any batch size.

    It allocates no weights.
    """
    _refuse_batch_norm(model)
    traced = trace(model, forward, inputs, broadcast, compute_dtype)
    tidy(traced.module)
    read_masks(traced.module.graph)
    cuts = cut(traced.module.graph)
    _check_loss(cuts.loss)
    guards = _guards(example(cuts.loss).fake_mode.shape_env)
    chunker = _Chunker(traced)
    chunks = [chunker.chunk(piece) for piece in cuts.pieces]
    updates = tuple(map(chunker.bias_update, cuts.bias_updates))
    loss = chunker.names[cuts.loss]
    chunks = needed(chunks, {loss, *(update.counts for update in updates)})
    used = {name for chunk in chunks for name in chunk.inputs} | {u.buffer for u in updates}
    sources = {
        name: ModelInput(kind, aten.spec_of(example(node)))  # type: ignore[arg-type]
        for node, (kind, name) in traced.sources.items()
        if name in used
    }
    differentiable = frozenset(chunker.differentiable)
    return Model(tuple(chunks), sources, loss, differentiable, updates, guards, traced.literals)


def _refuse_batch_norm(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and (
            module.training or not module.track_running_stats
        ):
            raise InputError(
                f"{path} is a {type(module).__name__} that takes statistics from the batch, so its "
                "result would depend on how the batch is split. Call .eval() on it, or use "
                "GroupNorm or LayerNorm."
            )


def _check_loss(loss: Any) -> None:
    value = example(loss) if isinstance(loss, fx.Node) else loss
    if (
        not isinstance(value, torch.Tensor)
        or value.dim() > 1
        or aten.spec_of(value).shape not in ((), (1,))
    ):
        what = (
            f"a tensor of {value.dim()} dimensions"
            if isinstance(value, torch.Tensor)
            else "no loss"
        )
        raise InputError(
            f"The model returns {what}. It must return its loss as a scalar, or an object "
            "with .loss; a Hugging Face model does so when the batch has `labels`."
        )
    if not value.requires_grad:
        raise InputError("The loss depends on no trainable parameter. Unfreeze some of the model.")


def _guards(shape_env: Any) -> tuple[Sym, ...]:
    """The conditions on the batch size under which the model's own branches were traced."""
    own = [
        g.expr
        for g in shape_env.guards
        if "_dynamo" in str(g.sloc.framework_loc) and "variables" in str(g.sloc.framework_loc)
    ]
    return tuple(sym for sym in map(aten.expression, own) if isinstance(sym, Sym))


class _Chunker:
    """Lowers pieces in order, each distinct one once, and names the values between them."""

    def __init__(self, traced: Trace) -> None:
        self._sources = traced.sources
        self._position = {node: at for at, node in enumerate(traced.module.graph.nodes)}
        self._lowered: dict[Hashable, aten.Lowered] = {}
        self._sharing: dict[int, list[fx.Node]] = defaultdict(list)
        self._count = 0
        # What `as_strided` reads depends on how its tensor lies in memory.
        self._fuses = not any("as_strided" in str(node.target) for node in self._position)
        self.names: dict[fx.Node, str] = {}
        self.differentiable: set[str] = set()
        for node, (_, name) in traced.sources.items():
            self._name(node, name)

    def _name(self, node: fx.Node, name: str | None = None) -> str:
        if node not in self.names:
            self._sharing[example(node).untyped_storage()._cdata].append(node)
        self._count += 1
        self.names[node] = name or f"%{self._count}"
        if example(node).requires_grad:
            self.differentiable.add(self.names[node])
        return self.names[node]

    def chunk(self, piece: ChunkNodes) -> Chunk:
        inside = set(piece.nodes)
        read = (source for node in piece.nodes for source in node.all_input_nodes)
        inputs = [n for n in dict.fromkeys(read) if n not in inside and not is_number(n)]
        outputs = [
            node
            for node in piece.nodes
            if any(u not in inside and u.op != "output" and not is_number(u) for u in node.users)
        ]
        for node in (*inputs, *outputs):
            if not isinstance(example(node), torch.Tensor):
                raise InputError(
                    f"A scope begins or ends inside the construct at {place_of(node)}. Move it "
                    "outside."
                )
        key = _structure(piece.nodes, inputs, outputs)
        if key not in self._lowered:
            self._lowered[key] = aten.lower(piece.nodes, inputs, outputs, self._fuses)
        lowered = self._lowered[key]
        names = tuple(self.names[node] for node in inputs)
        mutated = [inputs[position] for position in lowered.mutated]
        for node in mutated:
            self._check_mutation(node, piece)
        results = tuple(map(self._name, (*outputs, *mutated)))
        return Chunk(lowered.graph, names, results, piece.tags, piece.module)

    def _check_mutation(self, node: fx.Node, piece: ChunkNodes) -> None:
        start = self._position[piece.nodes[0]]
        for other in self._sharing[example(node).untyped_storage()._cdata]:
            kind, name = self._sources.get(other, ("", ""))
            if kind in ("parameter", "buffer"):
                raise InputError(
                    f"The model changes its {kind} {name} in its forward pass. That would happen "
                    "once for each microbatch, and differ between replicas. Take the update out "
                    "of forward, or put its module in eval mode."
                )
            if other is not node and any(self._position[user] >= start for user in other.users):
                raise InputError(
                    f"The model changes a tensor in place, across a layer boundary, while a view "
                    f"of it is in use ({place_of(other)}). Use the out-of-place op there."
                )

    def bias_update(self, node: fx.Node) -> BiasUpdate:
        bias: Any
        counts: Any
        rate: Any
        bias, counts, rate = (*node.args, *node.kwargs.values())
        kind, name = self._sources.get(bias, ("", ""))
        if kind != "buffer" or max(bias.users, key=self._position.__getitem__) is not node:
            raise InputError(
                f"balance_bias ({place_of(node)}) must come after the last use of a registered "
                "buffer."
            )
        return BiasUpdate(name, self.names[counts], rate)


def _structure(nodes: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]) -> Hashable:
    """A key that is equal for pieces with the same ops and input shapes, such as two layers."""
    number = {node: at for at, node in enumerate((*inputs, *nodes))}

    def local(node: fx.Node) -> Any:
        return ("value", number[node]) if node in number else ("number", example(node))

    given = [(str(example(n).shape), example(n).dtype, example(n).requires_grad) for n in inputs]
    calls = [
        (node.target, node.meta["frozen"], repr(fx.node.map_arg((node.args, node.kwargs), local)))
        for node in nodes
    ]
    return tuple(given), tuple(calls), tuple(number[node] for node in outputs)


def needed(chunks: Sequence[Chunk], wanted: set[str]) -> list[Chunk]:
    """The parts of `chunks` that make the values `wanted`, to which their inputs are added."""
    kept = []
    for chunk in reversed(chunks):
        if not wanted.isdisjoint(chunk.outputs):
            kept.append(pruned(chunk, wanted))
            wanted.update(kept[-1].inputs)
    return kept[::-1]


def pruned(chunk: Chunk, wanted: set[str]) -> Chunk:
    """The part of `chunk` that makes those of its outputs that are `wanted`."""
    positions = tuple(at for at, name in enumerate(chunk.outputs) if name in wanted)
    graph = _pruned_graph(chunk.graph, positions)
    names = dict(zip(chunk.graph.inputs, chunk.inputs, strict=True))
    inputs = tuple(names[value] for value in graph.inputs)
    return replace(
        chunk, graph=graph, inputs=inputs, outputs=tuple(chunk.outputs[at] for at in positions)
    )


@functools.lru_cache(maxsize=1024)
def _pruned_graph(graph: Graph, positions: tuple[int, ...]) -> Graph:
    outputs = [graph.outputs[at] for at in positions]
    return subgraph(ancestors(graph.ops, outputs), outputs, graph.specs)
