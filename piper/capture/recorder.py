"""Record the ATen calls that a piece of PyTorch makes, as ops."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from piper.errors import InputError
from piper.ir.kernels.graph import Here, Op, Ref, Spec, map_leaves

aten = torch.ops.aten

VIEW = "aten.view.default"
# All of these become `view` with every size spelt out. A bare squeeze would drop a batch of one,
# and a size of -1 is ambiguous when an expert gets no rows.
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}


class Recorder(TorchDispatchMode):
    """Records ATen calls as `ops`. `abstract` converts each number among their arguments."""

    def __init__(self, abstract: Callable[[Any], Any]) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.specs: dict[int, Spec] = {}
        self.bases: dict[int, int] = {}
        self._abstract = abstract
        # Tensors are kept so that their ids stay unique.
        self._values: dict[int, tuple[int, torch.Tensor]] = {}
        self._overwritten: set[int] = set()

    def add(self, tensor: torch.Tensor) -> int:
        """Give `tensor` a new value number."""
        value = len(self.specs)
        self.specs[value] = Spec(tuple(map(self._abstract, tensor.shape)), tensor.dtype)
        self.bind(tensor, value)
        return value

    def bind(self, tensor: torch.Tensor, value: int) -> None:
        self._values[id(tensor)] = (value, tensor)

    def value_of(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self._values:
            self._add_literal(tensor)
        value = self._values[id(tensor)][0]
        if self.bases.get(value, value) in self._overwritten:
            raise InputError("it changes a tensor in place through a view")
        return value

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace not in ("aten", "piper", "prim"):
            raise InputError(f"it calls {func}, which workers do not have; use PyTorch's own ops")
        if func._schema.is_mutable:
            return self._record_in_place(func, args, kwargs)
        return self.record(func, args, kwargs)

    def record(self, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        # Arithmetic on PyTorch's memoryless zeros takes shortcuts that cannot be recorded.
        if func is aten._efficientzerotensor.default:
            func = aten.zeros.default
        result = func(*args, **kwargs)
        many = isinstance(result, tuple | list)
        tensors = list(result) if many else [result]
        if not any(isinstance(tensor, torch.Tensor) for tensor in tensors):
            return result
        name = func.overloadpacket.__name__
        target = "aten.alias.default" if name == "lift_fresh" else str(func)
        if name in _RESHAPES and func is not aten.view.dtype:
            target, args, kwargs = VIEW, (args[0], result.shape), {}
        elif name == "expand":
            args = (args[0], result.shape)
        op = Op(target, self._argument(args), tuple(self._keywords(kwargs)), many=many)
        outputs = tuple(self.add(t) if isinstance(t, torch.Tensor) else None for t in tensors)
        self.ops.append(replace(op, outputs=outputs))
        # Autograd also takes views of plain numbers: it conjugates the factor in `x * 1j`.
        if op.traits.view and op.reads:
            source = op.args[0].value
            self.bases.update(dict.fromkeys(self.ops[-1].results, self.bases.get(source, source)))
        return result

    def _record_in_place(self, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Record an in-place op in its out-of-place form. Its older views may no longer be read."""
        packet = getattr(aten, func.overloadpacket.__name__.removesuffix("_"), None)
        twin = getattr(packet, func._overloadname, None)
        if twin is None or twin._schema.is_mutable:
            raise InputError(f"it needs {func}, which has no functional form")
        old = self.value_of(args[0])
        result = self.record(twin, args, kwargs)
        if torch.Tag.inplace_view in func.tags:
            func(*args, **kwargs)
        else:
            if result.dtype != args[0].dtype:
                result = self.record(aten._to_copy.default, (result,), {"dtype": args[0].dtype})
            self._overwritten.add(self.bases.get(old, old))
        self.bind(args[0], self.value_of(result))
        return args[0]

    def _keywords(self, kwargs: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
        return ((key, self._argument(value)) for key, value in kwargs.items())

    def _argument(self, argument: Any) -> Any:
        def convert(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return Ref(self.value_of(leaf))
            if isinstance(leaf, torch.Generator):
                raise InputError("it draws from a generator of its own; use the default one")
            return Here() if isinstance(leaf, torch.device) else self._abstract(leaf)

        return map_leaves(convert, argument)

    def _add_literal(self, tensor: torch.Tensor) -> None:
        """A tensor written out in the source, as in `torch.tensor([1, 2])`."""
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            if tensor.is_meta or type(tensor) is not torch.Tensor:
                raise InputError("it makes a tensor in a way that cannot be traced")
            numbers = tuple(map(float, tensor.flatten().tolist()))
        args = (numbers, tuple(tensor.shape), tensor.dtype, Here())
        self.ops.append(Op("piper.literal.default", args, outputs=(self.add(tensor),)))
