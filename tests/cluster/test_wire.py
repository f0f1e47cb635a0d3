import contextlib
import gc
import importlib.util
import sys

import numpy as np
import pytest
import torch

from piper.cluster.imports import current_search_path
from piper.cluster.wire import decode, encode


def ship(value):
    """Pass `value` through read-only frames, as Ray does."""
    return decode([memoryview(bytes(frame)) for frame in encode(value, current_search_path())])


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(6.0).bfloat16().view(2, 3).t(),
        torch.tensor(2.5, dtype=torch.float64, requires_grad=True),
        torch.tensor([True, False]).expand(3, 2),
        torch.tensor([1 + 2j]).conj(),
        torch.zeros(0, 4),
        torch.arange(2.0**15).view(2, -1).t(),
        torch.eye(2).to_sparse(),
        torch.nn.Parameter(torch.ones(2), requires_grad=False),
    ],
)
def test_a_tensor_arrives_equal(tensor):
    copy = ship(tensor)
    torch.testing.assert_close(copy, tensor, rtol=0, atol=0)
    assert (type(copy), copy.requires_grad) == (type(tensor), tensor.requires_grad)


def test_a_view_travels_without_the_rest_of_its_storage():
    view = torch.arange(100_000.0)[500:510]
    assert sum(memoryview(frame).nbytes for frame in encode(view)) < 1000
    assert torch.equal(ship(view), view)


def test_ties_survive_and_storage_stays_resizable():
    weight = torch.ones(4)
    first, array, second, meta = ship([weight, np.ones(3), weight, torch.empty(5, device="meta")])
    assert first is second
    assert array.flags.writeable
    assert meta.is_meta
    assert weight.untyped_storage().resizable()
    assert first.untyped_storage().resizable()


def write(source, text):
    source.parent.mkdir(parents=True, exist_ok=True)
    source.write_text(text)
    return source


@contextlib.contextmanager
def imported(source):
    spec = importlib.util.spec_from_file_location(source.stem, source)
    module = sys.modules[source.stem] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        yield module
    finally:
        del sys.modules[source.stem]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("mine", None), ("mine", "site-packages"), ("site-packages", None), ("site-packages", "mine")],
)
def test_code_that_workers_cannot_import_travels_by_value(ours, theirs, tmp_path):
    text = "RATE = 3\ndef rate(): return RATE\ndef scale(x): return x * rate()\n"
    path = current_search_path()
    if theirs:
        path = (str(write(tmp_path / theirs / "scaling.py", "").parent), *path)
    with imported(write(tmp_path / ours / "scaling.py", text)) as module:
        frames = encode((module.scale, torch.optim.SGD), path)
    scale, optimizer = decode(frames)
    assert scale(2) == 6
    assert optimizer is torch.optim.SGD


def test_a_package_that_is_installed_twice_travels_by_name(tmp_path):
    """`import ray` puts its own psutil first on the path, whichever one is loaded by then."""
    text = "import threading\nLOCK = threading.Lock()\n"
    bundled = write(tmp_path / "site-packages" / "bundle" / "locking.py", text)
    with imported(write(tmp_path / "site-packages" / "locking.py", text)) as module:
        assert decode(encode(module, (str(bundled.parent), *current_search_path()))) is module


@pytest.mark.filterwarnings("error")
def test_frames_can_be_collected_in_a_cycle():
    """A traceback makes such a cycle."""
    cycle = [encode(torch.ones(3))]
    cycle.append(cycle)
    assert decode(cycle[0]).tolist() == [1, 1, 1]
    del cycle
    assert gc.collect()
