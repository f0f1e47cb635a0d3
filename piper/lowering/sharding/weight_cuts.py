"""Find the cuts of a chunk's weights under which it runs without communication."""

import functools
import heapq
from dataclasses import dataclass

from piper.capture.recorder import VIEW
from piper.ir.bucket import Cut
from piper.ir.kernels.functions import OWN_BACKWARD, Function
from piper.ir.kernels.graph import Graph, Op, ancestors
from piper.lowering.sharding.divider import Divider, Held, Layout, StuckError, moved_dim
from piper.lowering.sharding.rules import propagate

# A weight's columns are one block, or the two or three of a fused projection; or it stays whole.
_BLOCKS = (1, 2, 3, None)
_MAX_ATTEMPTS = 500
TRANSPARENT = ("aten.t", "aten.transpose", "aten.permute", "aten.alias", "aten._to_copy")


@dataclass(frozen=True)
class Divided:
    graph: Graph
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]


@functools.lru_cache(maxsize=2048)
def divide(
    graph: Graph,
    given: tuple[Layout, ...],
    ranks: int,
    free: frozenset[int],
    may_end_cut: bool,
    routes_locally: bool,
) -> Divided | str:
    """The graph of one rank, or why there is none. The weights at positions `free` may be cut.

    The search cuts every matmul's columns at first. When an op cannot go on, it tries the next
    choice for each weight behind that op, keeping as few bytes whole as it can.
    """
    search = _Search(graph, given, ranks, free, routes_locally)
    start = (0,) * len(graph.inputs)
    queue, seen, reason = [(0, 0, start)], {start}, ""
    while queue and len(seen) < _MAX_ATTEMPTS:
        *_, choices = heapq.heappop(queue)
        try:
            return search.attempt(choices, may_end_cut)
        except StuckError as stuck:
            reason = reason or search.explain(stuck)
            # More blocks help only where a fused result is taken apart.
            unpacks = stuck.op is not None and _unpacks(stuck.op)
            for position in search.behind(stuck.values):
                choice = choices[position] + 1 if unpacks else len(_BLOCKS) - 1
                following = (*choices[:position], choice, *choices[position + 1 :])
                if following not in seen:
                    seen.add(following)
                    heapq.heappush(queue, (search.whole_size(following), sum(following), following))
    return reason


def stacked_matrices(graph: Graph, op: Op) -> int:
    """If `op` views a matrix as a stack of smaller ones, as for DBRX's experts, their number."""
    if op.target != VIEW:
        return 0
    before, after = (graph.specs[value].shape for value in (op.reads[0], op.results[0]))
    stacks = len(before) == 2 and after[2:] == before[1:]
    return graph.specs[op.results[0]].sizes()[0] if stacks else 0


def _unpacks(op: Op) -> bool:
    return op.traits.slices or op.name in ("aten.select", "aten.unbind", "aten.view")


class _RestartError(Exception):
    pass


class _Search:
    def __init__(
        self,
        graph: Graph,
        given: tuple[Layout, ...],
        ranks: int,
        free: frozenset[int],
        routes_locally: bool,
    ) -> None:
        self._graph, self._given, self._ranks = graph, given, ranks
        self._free = {graph.inputs[position]: position for position in free}
        self._routes_locally = routes_locally
        self._makers = {value: op for op in graph.ops for value in op.results}
        self._layouts: dict[int, Layout] = {}
        self._choices: tuple[int, ...] = ()
        self._opened: set[int] = set()

    def attempt(self, choices: tuple[int, ...], may_end_cut: bool) -> Divided:
        self._choices, self._opened = choices, set()
        self._layouts = dict(zip(self._graph.inputs, self._given, strict=True))
        while True:
            divider = Divider(
                self._graph,
                self._layouts,
                self._ranks,
                self._claim,
                self._open,
                self._routes_locally,
                bool(self._free),
            )
            try:
                local = propagate(divider)
                break
            except _RestartError:
                continue
        outputs = tuple(divider.layouts[value] for value in local.outputs)
        left_cut = [v for v in local.outputs if isinstance(divider.layouts[v], Cut)]
        inputs = tuple(self._layouts.values())
        if self._free and (
            (left_cut and not may_end_cut) or not any(isinstance(i, Cut) for i in inputs)
        ):
            raise StuckError(None, left_cut)
        return Divided(local, inputs, outputs)

    def _weight_behind(self, value: int, cut: Cut) -> tuple[int, Cut] | None:
        """The still unsharded weight that `value` is a view or cast of, or has rows of, and its
        cut that gives `value` this one."""
        dim, outer = cut.dim, cut.outer
        while value in self._makers:
            op, dims = self._makers[value], len(self._graph.specs[value].shape)
            picks = op.name == "aten.index_select" and dim not in op.worked_dims(dims)
            # An autograd.Function detaches its input, and may give a rounded copy of it.
            if op.name == OWN_BACKWARD and self._is_like_its_input(op):
                value = Function.of(op).inputs[0]
            elif dim and (matrices := stacked_matrices(self._graph, op)):
                value, dim, outer = op.reads[0], dim - 1, outer * (matrices if dim == 1 else 1)
            elif op.name in (*TRANSPARENT, "aten.detach") or picks:
                dim = next(d for d in range(dims) if moved_dim(op, d, dims) == dim)
                value = op.reads[0]
            else:
                break
        is_open = value in self._free and self._layouts[value] is Held.WHOLE
        return (value, Cut(dim, outer)) if is_open else None

    def _is_like_its_input(self, op: Op) -> bool:
        function, specs = Function.of(op), self._graph.specs
        shapes = {specs[value].shape for value in (*function.inputs, *op.results)}
        return len(function.inputs) == len(shapes) == 1

    def _claim(self, value: int, cut: Cut) -> None:
        found = self._weight_behind(value, cut)
        if found and _BLOCKS[self._choices[self._free[found[0]]]]:
            self._layouts[found[0]] = found[1]
            raise _RestartError

    def _open(self, value: int, dim: int) -> None:
        found = self._weight_behind(value, Cut(dim))
        blocks = found and _BLOCKS[self._choices[self._free[found[0]]]]
        if found and blocks:
            self._opened.add(found[0])
            if self._graph.specs[value].sizes()[dim] % (blocks * self._ranks):
                raise StuckError(None, [found[0]])
            self._claim(value, Cut(dim, blocks))

    def behind(self, values: list[int]) -> list[int]:
        reads = {*values, *(v for op in ancestors(self._graph.ops, values) for v in op.reads)}
        return sorted(self._free[weight] for weight in self._opened & reads)

    def whole_size(self, choices: tuple[int, ...]) -> int:
        whole = [weight for weight, at in self._free.items() if _BLOCKS[choices[at]] is None]
        return sum(self._graph.specs[weight].numel() for weight in whole)

    def explain(self, stuck: StuckError) -> str:
        if not stuck.values:
            return "it has no matmul with a weight"
        shape = list(self._graph.specs[(stuck.op.results if stuck.op else stuck.values)[0]].sizes())
        if stuck.op is None:
            return f"a tensor of shape {shape} cannot be put together from equal parts"
        if stuck.op.name == "aten.view":
            return f"its heads, in a tensor of shape {shape}, do not divide evenly"
        return (
            f"{stuck.op.name}, giving shape {shape}, needs a dimension whole that would be divided"
        )
