"""Price the kernels of a PyTorch profiler trace, and set the prices beside their measured times.

    python -m experiments.trace_prices TRACE.json.gz [--profile h100]

The trace needs shapes (`record_shapes=True`). Kernels whose op it does not record cannot be priced.
"""

import argparse
import gzip
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from piper.cli.status import exit_status
from piper.errors import InputError, cause_of
from piper.ir.kernels.graph import Spec
from piper.ir.kernels.work import Work
from profiles import Profile, load_profile
from profiles.kernels import op_seconds
from profiles.launches import is_vectorised

_DTYPES = {
    "c10::BFloat16": torch.bfloat16, "c10::Half": torch.float16, "float": torch.float32,
    "double": torch.float64, "long int": torch.int64, "int": torch.int32, "bool": torch.bool,
}  # fmt: skip
_ELEMENTWISE = ("add", "copy_", "div", "mul", "neg", "pow", "rsqrt", "silu", "sub", "cos", "sin")
_DEVICE_EVENTS = ("kernel", "gpu_memcpy", "gpu_memset")


class Timed(NamedTuple):
    """One op, and the time of its kernels."""

    work: Work
    seconds: float


def read_trace(path: Path) -> tuple[list[Timed], float]:
    """The ops that can be priced, and the seconds of all other kernels."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            events = json.load(file)["traceEvents"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: this is no profiler trace: {cause_of(error)}.") from None
    ops = {e["args"].get("External id"): e for e in events if e.get("cat") == "cpu_op"}
    times: dict[object, float] = defaultdict(float)
    for event in events:
        if event.get("cat") in _DEVICE_EVENTS:
            times[event["args"].get("External id")] += event["dur"] / 1e6
    works = {key: _work(ops[key]) for key in times if key in ops}
    timed = [Timed(work, times[key]) for key, work in works.items() if work]
    if not timed:
        raise InputError(f"{path}: no kernel has an op with shapes. Use record_shapes=True.")
    return timed, sum(times.values()) - sum(seconds for _, seconds in timed)


def _work(op: dict[str, Any]) -> Work | None:
    name, args = op["name"].removeprefix("aten::"), op["args"]
    if "Input Strides" not in args:
        return None
    given = [*zip(args["Input Dims"], args["Input Strides"], args["Input type"], strict=True)]
    if name == "cat":
        # A trace does not give the type of a list of tensors.
        given = [(*part, "c10::BFloat16") for part in zip(*given[0][:2], strict=True)]
    tensors = [
        torch.empty_strided(shape, strides, dtype=_DTYPES[kind], device="meta")
        for shape, strides, kind in given
        if shape and kind in _DTYPES
    ]
    if not tensors:
        return None
    read, dtype = sum(x.nbytes for x in tensors), tensors[0].dtype
    if name in ("mm", "addmm"):
        (m, k), n = tensors[-2].shape, tensors[-1].shape[1]
        moved = read + m * n * dtype.itemsize
        return Work(name, "matmul", dtype, 2 * m * n * k, moved, (1, m, n, k))
    if name == "_flash_attention_forward":
        (batch, seq, heads, size), (_, keys, kv_heads, _) = tensors[0].shape, tensors[1].shape
        causal = int(args["Concrete Inputs"][8] == "True")
        flops = 4 * batch * heads * seq * keys * size // (1 + causal)
        dims = (batch, heads, kv_heads, seq, keys, size, causal)
        return Work(name, "attention", dtype, flops, read + tensors[0].nbytes, dims, flash=True)
    if name in ("mean", "sum"):
        return Work(name, "memory", dtype, 0, read)
    if name not in (*_ELEMENTWISE, "cat"):
        return None
    dense = all(x.is_contiguous() for x in tensors)
    if name == "copy_":
        result, *tensors = tensors
    else:
        result = torch.cat(tensors, -1) if name == "cat" else torch.broadcast_tensors(*tensors)[0]
        read += result.nbytes
    made, *operands = (Spec(tuple(x.shape), x.dtype) for x in (result, *tensors))
    strided = 0 if dense and is_vectorised(f"aten.{name}", made, operands) else result.numel()
    return Work(name, "memory", dtype, 0, read, strided_elements=strided)


def totals(profile: Profile, timed: Sequence[Timed]) -> dict[str, tuple[int, float, float]]:
    """For each kind of kernel and for all: how many ops, their measured seconds and their price."""
    counts: Counter[str] = Counter()
    sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for work, seconds in timed:
        for kind in ("strided" if work.strided_elements else work.kind, "all"):
            counts[kind] += 1
            sums[kind][0] += seconds
            sums[kind][1] += op_seconds(profile, work)[0]
    kinds = sorted(counts, key=lambda kind: (kind == "all", kind))
    return {kind: (counts[kind], sums[kind][0], sums[kind][1]) for kind in kinds}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Price the kernels of a profiler trace.")
    parser.add_argument("trace", type=Path)
    parser.add_argument("--profile", default="h100", help="a shipped profile or a file")
    options = parser.parse_args(arguments)
    with exit_status():
        profile, (timed, rest) = load_profile(options.profile), read_trace(options.trace)
        print("| kernels | ops | measured | priced | error |\n|---|---|---|---|---|")
        for kind, (count, measured, priced) in totals(profile, timed).items():
            times = f"{measured * 1e3:.2f} ms | {priced * 1e3:.2f} ms"
            print(f"| {kind} | {count} | {times} | {priced / measured - 1:+.1%} |")
        print(f"\nKernels that could not be priced took {rest * 1e3:.2f} ms.")


if __name__ == "__main__":
    main()
