"""Read the rules out of a dense attention mask, so that the mask itself is never made.

Models build a mask [batch, 1, queries, keys] as an `and` of comparisons between positions, of
padding, and of equal document ids. Each such term becomes an argument of Piper's attention op.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from piper.capture.tracing import substitutes
from piper.capture.tracing.constants import ConstantFolder, is_changed, mark_changes, name_of
from piper.capture.tracing.cutting import example

_QUERY, _KEY = -2, -1
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_UNCHANGED = ("to", "expand", "contiguous", "bool", "clone")
# For `left OP right`, the least and the greatest that left - right can be.
_BOUNDS = {"le": (-math.inf, 0), "lt": (-math.inf, -1), "ge": (0, math.inf), "gt": (1, math.inf)}


@dataclass
class _Rules:
    """A query sees the keys from `low` to `high` positions after it that the rest allow."""

    low: float = -math.inf
    high: float = math.inf
    key_masks: list[fx.Node] = field(default_factory=list)
    ids: tuple[fx.Node, fx.Node] | None = None
    sees_itself: bool = False
    # Whether the rules say all that the mask says.
    complete: bool = True


def read_masks(graph: fx.Graph) -> None:
    """Let each attention take its mask's rules in place of the mask."""
    constants = ConstantFolder()
    mark_changes(graph)
    found: dict[tuple[fx.Node, int], dict[str, Any]] = {}
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        given: dict[str, Any] = {**dict(zip(_PARAMETERS, node.args, strict=False)), **node.kwargs}
        mask: Any = given.get("attn_mask")
        shape = example(given["query"]).shape
        if not _is_boolean(mask) or len(shape) != 4 or given.get("is_causal"):
            continue
        lengths = (shape[2], example(given["key"]).shape[2])
        if any(not isinstance(size, int) for size in lengths) or lengths[0] != lengths[1]:
            continue
        if (mask, shape[2]) not in found:
            rules = _MaskReader(constants, shape[2]).read(mask)
            found[mask, shape[2]] = _arguments(rules, shape[2])
        if found[mask, shape[2]]:
            node.target, node.args = substitutes.attention, ()
            node.kwargs = given | found[mask, shape[2]]


def _arguments(rules: _Rules, seq: int) -> dict[str, Any]:
    low, high = max(rules.low, 1 - seq), min(rules.high, seq - 1)
    if rules.sees_itself and high == -1:
        high = 0
    causal = high == 0
    if not rules.complete or low > 0 or not (causal or high == -low):
        # The mask stays, but kernels can still skip the future.
        return {"is_causal": True} if causal and not rules.sees_itself else {}
    return {
        "attn_mask": None,
        "is_causal": causal,
        "window": None if low == 1 - seq else int(1 - low),
        "key_masks": tuple(rules.key_masks),
        "ids": rules.ids,
        "sees_itself": rules.sees_itself,
    }


class _MaskReader:
    def __init__(self, constants: ConstantFolder, seq: int) -> None:
        self._constants, self._seq = constants, seq
        self._rules = _Rules()
        # Positions that count up by one wherever two ids are equal.
        self._positions: fx.Node | None = None

    def read(self, mask: fx.Node) -> _Rules:
        either = _operands(mask, "or")
        if len(either) == 2 and any(map(self._is_diagonal, either)):
            mask, self._rules.sees_itself = either[self._is_diagonal(either[0])], True
        # Documents first, since they tell how to read positions.
        for term in sorted(_operands(mask, "and"), key=lambda term: name_of(term) != "eq"):
            self._rules.complete &= self._read_term(term)
        return self._rules

    def _read_term(self, term: fx.Node) -> bool:
        if any(map(is_changed, (term, *term.all_input_nodes))):
            return False
        if name_of(term) == "new_ones":
            return True
        if not _varies(term, _QUERY):
            value = self._constants.value(term)
            if value is None or not value.all():
                self._rules.key_masks.append(term)
            return True
        sides = _sides(term)
        if sides and name_of(term) == "eq":
            return self._read_ids(*sides)
        if sides and name_of(term) in _BOUNDS:
            offsets = [*map(self._offset, sides, (_QUERY, _KEY))]
            if offsets == [None, None]:
                offsets = [*map(self._offset_in_document, sides, (_QUERY, _KEY))]
            if offsets[0] is not None and offsets[1] is not None:
                low, high = _BOUNDS[name_of(term)]
                if sides[0] is term.args[0]:
                    low, high = -high, -low
                return self._narrow(low + offsets[0] - offsets[1], high + offsets[0] - offsets[1])
        return self._read_constant(term)

    def _narrow(self, low: float, high: float) -> bool:
        self._rules.low, self._rules.high = max(self._rules.low, low), min(self._rules.high, high)
        return True

    def _read_ids(self, queries: fx.Node, keys: fx.Node) -> bool:
        values = [self._constants.value(side) for side in (queries, keys)]
        known = [value.flatten() for value in values if value is not None]
        if len(known) == 2 and len(torch.cat(known).unique()) == 1:
            return True
        shapes = [example(side).shape for side in (queries, keys)]
        integers = not any(example(side).is_floating_point() for side in (queries, keys))
        if self._rules.ids or not integers or any(len(s) > 2 and s[-3] != 1 for s in shapes):
            return False
        self._rules.ids = (queries, keys)
        documents = self._looked_up(queries, _QUERY)
        if documents is not None and documents is self._looked_up(keys, _KEY):
            self._positions = _counted_positions(documents)
        return True

    def _read_constant(self, term: fx.Node) -> bool:
        """Recognise a constant causal or window mask, such as one made by `tril`."""
        value = self._constants.value(term)
        if value is None or not _varies(term, _KEY):
            return False
        first = value[(0,) * (value.dim() - 2)]
        low, high = 1 - int(first[:, 0].sum()), int(first[0].sum()) - 1
        band = torch.ones_like(first).tril_(high).triu_(low)
        return bool((value == band).all()) and self._narrow(low, high)

    def _is_diagonal(self, term: fx.Node) -> bool:
        sides = _sides(term) if name_of(term) == "eq" else None
        return (
            bool(sides)
            and not is_changed(term)
            and [*map(self._offset, sides or (), (_QUERY, _KEY))] == [0, 0]
        )

    def _offset(self, node: Any, axis: int) -> int | None:
        """c, if `node` can stand for the position along `axis` plus c."""
        value = self._constants.value(node)
        if not torch.is_tensor(value) or value.is_floating_point() or not _varies(node, axis):
            return None
        offsets = (value.movedim(axis, -1).long() - torch.arange(self._seq)).unique()
        return int(offsets) if len(offsets) == 1 else None

    def _offset_in_document(self, node: Any, axis: int) -> int | None:
        """c, if `node` is the position within its document plus c."""
        offset = 0
        if name_of(node) in ("add", "sub") and type(node.args[-1]) is int and not node.kwargs:
            node, offset = node.args[0], node.args[1] * (1 if name_of(node) == "add" else -1)
        known = self._positions is not None and self._looked_up(node, axis) is self._positions
        return offset if known else None

    def _looked_up(self, node: Any, axis: int) -> fx.Node | None:
        """The table [batch, seq], if `node` is `table[sample, position]`."""
        if not isinstance(node, fx.Node) or name_of(node) != "getitem":
            return None
        table: Any = node.args[0]
        index: Any = node.args[1]
        if not isinstance(index, tuple) or [*map(type, index)] != [fx.Node] * 2:
            return None
        samples = self._constants.value(index[0])
        in_order = samples is not None and samples.tolist() == [[[[0]]], [[[1]]]]
        return (
            _plain(table)
            if in_order and not is_changed(table) and self._offset(index[1], axis) == 0
            else None
        )


def _plain(node: fx.Node) -> fx.Node:
    """`node`, looking past calls that at most repeat its values."""
    while name_of(node) in _UNCHANGED and not is_changed(node):
        source = node.args[0]
        if not isinstance(source, fx.Node) or example(source).dtype != example(node).dtype:
            break
        node = source
    return node


def _operands(node: fx.Node, name: str) -> list[fx.Node]:
    """The terms of a chain of `and` or of `or`."""
    node = _plain(node)
    joins = name_of(node) in (name, f"logical_{name}", f"bitwise_{name}") and not is_changed(node)
    parts: Any = node.args
    if not joins or len(parts) != 2 or node.kwargs or not all(map(_is_boolean, parts)):
        return [node]
    return [term for part in parts for term in _operands(part, name)]


def _sides(term: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """Of a comparison between a value for each query and one for each key, those two."""
    if len(term.args) != 2 or not all(isinstance(side, fx.Node) for side in term.args):
        return None
    sides: Any = term.args
    for queries, keys in (sides, sides[::-1]):
        axes = [_varies(side, axis) for side in (queries, keys) for axis in (_QUERY, _KEY)]
        if axes == [True, False, False, True]:
            return queries, keys
    return None


def _counted_positions(documents: fx.Node) -> fx.Node | None:
    """The positions, if documents are `(diff(positions, prepend=...) != 1).cumsum(-1)`."""
    starts: Any = documents.args[0] if name_of(documents) == "cumsum" else None
    if not starts or documents.args[1:] != (-1,) or name_of(starts) != "ne" or starts.args[1] != 1:
        return None
    steps = starts.args[0]
    plain = len(steps.args) == 1 and steps.kwargs.keys() - {"dim"} == {"prepend"}
    if name_of(steps) != "diff" or not plain or steps.kwargs.get("dim", -1) != -1:
        return None
    return None if is_changed(starts) or is_changed(steps) else _plain(steps.args[0])


def _varies(node: fx.Node, axis: int) -> bool:
    value = example(node)
    return torch.is_tensor(value) and value.dim() >= -axis and value.shape[axis] != 1


def _is_boolean(node: Any) -> bool:
    return isinstance(node, fx.Node) and getattr(example(node), "dtype", None) == torch.bool
