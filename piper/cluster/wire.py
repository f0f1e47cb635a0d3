"""Serialise arguments and results, and send them over a `multiprocessing` connection.

A dense tensor travels as its own elements only. It arrives on the CPU, contiguous and in writable
memory of its own. Code that a worker cannot import travels by value.
"""

import ctypes
import io
import os
import pickle
import socket
import sys
from multiprocessing.connection import Connection
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from piper.cluster.imports import is_missing

# A pickle, and then the elements of each large tensor, which are sent without being copied.
Frames = list[Any]

_LARGE_BYTES = 2**15
_TCP_OPTIONS = {"NODELAY": 1, "KEEPIDLE": 5, "KEEPINTVL": 5, "USER_TIMEOUT": 20_000}


def encode(value: object, search_path: tuple[str, ...] | None = None) -> Frames:
    """Encode `value` for a process that imports from `search_path`, or has all of our modules."""
    stream = io.BytesIO()
    large: dict[int, pickle.PickleBuffer] = {}
    pickler = _Pickler(stream, protocol=5, buffer_callback=lambda buffer: id(buffer) not in large)
    pickler.large, pickler.search_path, pickler.by_value = large, search_path, []
    try:
        pickler.dump(value)
    finally:
        for module in pickler.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return [stream.getvalue(), *large.values()]


def decode(frames: Frames) -> Any:
    return pickle.loads(frames[0], buffers=frames[1:])


def connection_of(raw: socket.socket) -> Connection:
    """The kernel breaks it within half a minute if the other host is unreachable."""
    raw.setblocking(True)
    if raw.family != socket.AF_UNIX:
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_OPTIONS.items():
            raw.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)
    return Connection(raw.detach())


def send(connection: Connection, frames: Frames) -> None:
    buffers = [frame.raw() for frame in frames[1:]]
    connection.send_bytes(pickle.dumps((frames[0], [len(buffer) for buffer in buffers])))
    for unsent in buffers:  # `recv_bytes` would copy each of these twice more
        while unsent:
            unsent = unsent[os.write(connection.fileno(), unsent) :]


def receive(connection: Connection) -> Frames:
    pickled, sizes = connection.recv()
    buffers = [memoryview(bytearray(size)) for size in sizes]
    for unfilled in buffers:
        while unfilled:
            if not (count := os.readv(connection.fileno(), [unfilled])):
                raise EOFError
            unfilled = unfilled[count:]
    return [pickled, *buffers]


class _Pickler(cloudpickle.Pickler):
    large: dict[int, pickle.PickleBuffer]
    search_path: tuple[str, ...] | None
    by_value: list[ModuleType]

    def reducer_override(self, obj: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(obj) in (torch.Tensor, torch.nn.Parameter) and _is_dense(obj, torch):
            elements = pickle.PickleBuffer(_elements(obj))
            if obj.nbytes >= _LARGE_BYTES:
                self.large[id(elements)] = elements
            is_parameter = type(obj) is not torch.Tensor
            return _tensor, (elements, obj.dtype, tuple(obj.shape), obj.requires_grad, is_parameter)
        if self.search_path and isinstance(obj, ModuleType | FunctionType | type):
            name = obj.__name__ if isinstance(obj, ModuleType) else str(obj.__module__)
            registered = cloudpickle.list_registry_pickle_by_value()
            if name not in registered and is_missing(name, self.search_path):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self.by_value.append(sys.modules[name])
        return super().reducer_override(obj)


def _is_dense(tensor: Any, torch: ModuleType) -> bool:
    is_special = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return tensor.layout == torch.strided and not is_special


def _elements(tensor: Any) -> memoryview:
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # `Tensor.numpy` would forbid resizing the sender's storage from then on.
    memory: Any = (ctypes.c_ubyte * dense.nbytes).from_address(dense.data_ptr())
    memory.owner = dense
    return pickle.PickleBuffer(memory).raw()


def _tensor(elements: Any, dtype: Any, shape: Any, requires_grad: bool, is_parameter: bool) -> Any:
    import torch

    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    _elements(tensor)[:] = elements
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)
