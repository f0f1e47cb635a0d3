"""The stand-in driver shows what the other checks rely on."""

import subprocess
import sys

import psutil
import pytest
import torch
import triton
import triton.language as tl
from torch.fx.experimental.proxy_tensor import make_fx

from experiments.dry_run.log import read_logs, recording
from experiments.dry_run.machine import Machine
from experiments.dry_run.races import sanitized
from experiments.dry_run.supplied import rows_by_rank
from experiments.dry_run.triton_stores import written_arguments

GIB = 2**30


@triton.jit
def twice(source, target, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(target + at, 2 * tl.load(source + at))


@triton.jit
def running_sums(source, sums, total, unused, steps):
    at = tl.arange(0, 16)
    reading, writing = source + at, sums + at
    for _ in range(steps):
        tl.store(writing, tl.load(reading))
        tl.atomic_add(total, tl.sum(tl.load(reading)))
        reading, writing = reading + 16, writing + 16


def numbers(size=128):
    return torch.empty(size, device="cuda")


def names(calls, kind):
    return [call.name for call in calls if call.kind == kind]


def test_a_launch_is_logged_with_its_name_and_stream():
    x, side = numbers(), torch.cuda.Stream()
    with recording() as calls:
        x.sin_()
        with torch.cuda.stream(side):
            twice[(1,)](x, x, 128)
    assert [call.stream for call in calls] == [0, side.cuda_stream]
    assert "sin_kernel" in calls[0].name
    assert calls[1].name == "twice"


def test_triton_compiles_for_the_h100():
    assert ".target sm_90" in twice[(1,)](numbers(), numbers(), 128).asm["ptx"]


def test_a_launch_that_no_gpu_takes_is_refused():
    with pytest.raises(RuntimeError, match="invalid configuration"):
        twice[(1, 65536)](numbers(), numbers(), 128)


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x[0].item(),
        lambda x: x.cpu(),
        lambda x: x.copy_(torch.zeros(128)),
        lambda x: torch.cuda.current_stream().record_event().synchronize(),
        lambda x: torch.cuda.synchronize(),
    ],
    ids=["item", "download", "upload", "event", "device"],
)
def test_a_host_wait_is_logged(wait):
    x = numbers()
    with recording() as calls:
        wait(x)
    assert names(calls, "wait")


def test_large_copies_take_none_of_the_hosts_memory():
    numbers().zero_()
    before = psutil.Process().memory_info().rss
    numbers(GIB).copy_(numbers(GIB).zero_())
    assert psutil.Process().memory_info().rss - before < 2**26


@pytest.mark.parametrize("expandable", [False, True])
def test_the_card_fills_up_and_its_context_counts(expandable, tmp_path):
    script = """
import torch
held = []
try:
    while True:
        held.append(torch.empty(2**30, dtype=torch.uint8, device="cuda:1"))
except torch.OutOfMemoryError:
    print(len(held), torch.cuda.memory_snapshot()[0]["is_expandable"])
"""
    machine = Machine(memory_bytes=10 * GIB, context_bytes=5 * GIB // 2, logs=tmp_path)
    settings = machine.environment() | {"PYTORCH_ALLOC_CONF": f"expandable_segments:{expandable}"}
    output = subprocess.check_output([sys.executable, "-c", script], env=settings, text=True)
    assert output.split() == ["7", str(expandable)]
    (calls,) = read_logs(tmp_path).values()
    assert [call.device for call in calls if call.kind == "context"] == [1]


@pytest.mark.parametrize("waits", [False, True])
def test_the_sanitizer_sees_what_triton_writes_to_part_of_a_tensor(waits):
    x, flat, side = numbers(), numbers(512), torch.cuda.Stream()
    with sanitized() as races:
        with torch.cuda.stream(side):
            twice[(1,)](x, flat[128:256], 128)
        x.sum()  # two reads do not race
        flat[256:].sum()
        if waits:
            torch.cuda.current_stream().wait_stream(side)
        flat[200:].mean()
    race = f"aten::mean on stream 0 races with twice on stream {side.cuda_stream}"
    assert races == ([] if waits else [race])


def test_a_triton_kernels_stores_are_followed_through_a_loop():
    compiled = running_sums[(1,)](numbers(), numbers(), numbers(), numbers(), 8)
    assert written_arguments(compiled.asm["ttir"]) == {"sums", "total"}


def test_the_sanitizer_sees_inductors_kernels():
    x, side = numbers(), torch.cuda.Stream()
    compiled = torch._inductor.compile(make_fx(lambda x: (x.cos() + 1,))(x), [x])
    compiled(x)
    with sanitized() as races:
        with torch.cuda.stream(side):
            x.fill_(1)
        compiled(x)
    assert len(races) == 1
    assert races[0].startswith("triton_poi_fused")


def test_the_sanitizer_sees_a_free_before_the_last_use():
    side = torch.cuda.Stream()
    with sanitized() as races:
        x = numbers()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.sum()
        del x
    assert races == [f"a free on stream 0 races with aten::sum on stream {side.cuda_stream}"]


def test_the_sanitizer_reports_a_launch_that_it_cannot_check():
    x = numbers()
    launch = twice[(1,)](x, x, 128)[1, 1, 1]
    with sanitized() as races:
        launch(x, x, 128)
    assert races == ["the sanitizer does not see twice"]


@pytest.mark.parametrize(("ranks", "load"), [(2, 1.3), (4, 1.1), (4, 1.8), (4, 1.0)])
def test_supplied_rows_vary_up_to_the_load(ranks, load):
    draws = [rows_by_rank(4096, ranks, load, step, "layer") for step in range(40)]
    assert {sum(sizes) for sizes in draws} == {4096}
    assert max(map(max, draws)) == int(4096 * load / ranks)
    assert len({*map(tuple, draws)}) > 15 or load == 1
