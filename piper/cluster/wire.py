"""Turn arguments and results into frames of bytes, and back.

A dense tensor travels as its own elements only, outside the pickle. It arrives on the CPU,
contiguous and in writable memory of its own. Code that a worker cannot import travels by value.
"""

import ctypes
import io
import pickle
import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import PathFinder
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import cloudpickle

from piper.cluster.boot import is_pinned
from piper.cluster.sources import is_installed

if TYPE_CHECKING:
    import torch

Frames = Sequence[memoryview]


def encode(value: object, search_path: tuple[str, ...] | None = None) -> Frames:
    """Encode `value` for a process that imports from `search_path`, or has all of our modules.

    The frames may share memory with the tensors in `value`: send them before those change.
    """
    stream = io.BytesIO()
    tensors: dict[int, pickle.PickleBuffer] = {}
    # Other buffers, such as NumPy's, stay in the pickle: outside it they could arrive read-only.
    pickler = _Pickler(stream, protocol=5, buffer_callback=lambda buffer: id(buffer) not in tensors)
    pickler.tensors, pickler.search_path, pickler.by_value = tensors, search_path, []
    try:
        pickler.dump(value)
    finally:
        for module in pickler.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    # Early Python 3.12 crashes when it collects a cycle that holds `stream.getbuffer()`.
    return [memoryview(stream.getvalue()), *(buffer.raw() for buffer in tensors.values())]


def decode(frames: Frames) -> Any:
    """Rebuild what `encode` was given. The result shares no memory with `frames`."""
    return pickle.loads(frames[0], buffers=frames[1:])


class _Pickler(cloudpickle.Pickler):
    tensors: dict[int, pickle.PickleBuffer]
    search_path: tuple[str, ...] | None
    by_value: list[ModuleType]

    def reducer_override(self, obj: Any) -> Any:
        if _is_dense_tensor(obj):
            elements = _elements(obj)
            self.tensors[id(elements)] = elements
            is_parameter = type(obj) is not sys.modules["torch"].Tensor
            return _tensor, (elements, obj.dtype, tuple(obj.shape), obj.requires_grad, is_parameter)
        if isinstance(obj, ModuleType):
            self._include_if_missing(obj.__name__)
        elif isinstance(obj, FunctionType | type) and isinstance(obj.__module__, str):
            self._include_if_missing(obj.__module__)
        return super().reducer_override(obj)

    def _include_if_missing(self, name: str) -> None:
        if self.search_path is None or name not in sys.modules:
            return
        package = name.partition(".")[0]
        source = getattr(sys.modules.get(package, sys.modules[name]), "__file__", None) or ""
        if not source.endswith(".py") or _can_import(package, source, self.search_path):
            return
        module = sys.modules[name]
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self.by_value.append(module)


@cache
def _can_import(package: str, source: str, search_path: tuple[str, ...]) -> bool:
    """Tell whether importing `package` in a worker would give the file `source`.

    Another installed copy will do: `import ray` puts its own psutil first on the path, and a
    library's modules can seldom be pickled.
    """
    if package in sys.stdlib_module_names or is_pinned(package):
        return True
    for finder in sys.meta_path:
        path = search_path if finder is PathFinder else None  # type: ignore[comparison-overlap]
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(package, path)):
            return spec.origin == source or all(map(is_installed, [source, spec.origin or ""]))
    return False


def _is_dense_tensor(obj: Any) -> bool:
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and type(obj) in (torch.Tensor, torch.nn.Parameter)
        and obj.layout == torch.strided
        and not (obj.is_meta or obj.is_quantized or obj.is_nested)
    )


def _elements(tensor: "torch.Tensor") -> pickle.PickleBuffer:
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    if dense.numel() == 0:
        return pickle.PickleBuffer(bytearray())
    # `Tensor.numpy` would forbid resizing the sender's storage from then on.
    memory: Any = (ctypes.c_ubyte * dense.nbytes).from_address(dense.data_ptr())
    memory.owner = dense
    return pickle.PickleBuffer(memory)


def _tensor(
    elements: memoryview,
    dtype: "torch.dtype",
    shape: tuple[int, ...],
    requires_grad: bool,
    is_parameter: bool,
) -> "torch.Tensor":
    import torch

    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.numel():
        _elements(tensor).raw()[:] = elements
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)
