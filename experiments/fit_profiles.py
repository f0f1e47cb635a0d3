"""Fit the shipped profiles to published measurements, and print the errors on held-out rows.

    python -m experiments.fit_profiles DATA_DIR [--training FILE] [--trace FILE] [--out DIR]

DATA_DIR holds gemm.csv, attention.csv, moe.csv and collectives.csv; docs/profiles.md has their
sources and those of the two files. Each curve is fitted through the code that later prices with it.
"""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy.optimize import least_squares

from experiments.trace_prices import read_trace
from piper.errors import InputError
from piper.ir.kernels.work import Kind, Work
from profiles import Cluster, Profile, overheads, overlay, save_profile
from profiles.collectives import lone_team, transfer_cost
from profiles.files import SHIPPED_FOLDER
from profiles.format import Figure, Origin, OriginKind
from profiles.kernels import dimensions, op_seconds

OPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "p2p")
TRAINING = "hardware-modern/attention-training.csv"
TRACE = "traces/h100-qwen-forward-shapes.json.gz"
HELD_OUT_EVERY = 4
MOST_ROWS = 1500
# Training spends its time in long operations, so they count for more in a fit.
LONG_SECONDS = 2e-4
LONG_WEIGHT = 3
# In published runs, products take as long as their curve says on A100, and longer on later GPUs.
SUSTAINED_SHARES = {"h100": 0.87, "h200": 0.87, "b200": 0.78}
# Their number, and their clock in GHz.
MULTIPROCESSORS = {
    "a100": (108, 1.41),
    "h100": (132, 1.98),
    "h200": (132, 1.98),
    "b200": (148, 1.965),
}
# The shortest attention kernels in aic's tables take this long.
ATTENTION_FLOOR_SECONDS = 1.2e-5
FLASH_KERNELS = ("flash_attention_2", "torch_flash", "torch_sdpa")


class Datasheet(NamedTuple):
    """Dense TFLOP/s; GB/s, one way for links; the MiB that the driver reports; DGX NICs."""

    gpu: str
    memory_mib: int
    half_tflops: float
    fp32_tflops: float
    fp64_tflops: float
    memory_gb_per_second: float
    nvlink_gb_per_second: float
    node_gbps: float


DATASHEETS = {
    "a100": Datasheet("A100-SXM4-80GB", 81920, 312, 19.5, 19.5, 2039, 300, 1600),
    "h100": Datasheet("H100-SXM", 81559, 989, 67, 67, 3350, 450, 3200),
    "h200": Datasheet("H200-SXM", 143771, 989, 67, 67, 4800, 450, 3200),
    "b200": Datasheet("B200", 183359, 2250, 75, 37, 7700, 900, 3200),
}
CREDITS = {
    "aic": "NVIDIA, aiconfigurator-core 0.12.0 (Apache-2.0)",
    "ett": "Zhang et al., arXiv:2509.22832, DebarghaG/estimate-train-time (MIT)",
    "cudnn": "NVIDIA/cudnn-frontend (MIT) and SandAI-org/MagiAttention (Apache-2.0), benchmarks",
    "flash": "the same, and Dao-AILab/flash-attention (BSD-3-Clause)",
    "trace": "a profiler trace of Qwen1.5-0.5B on H100: AMD-AGI/TraceLens (MIT)",
    "vidur": "microsoft/vidur (MIT)",
    "fabric": "H100 and H200 with 8 x 400 Gb/s: xxrjun/nccl-tests-cluster and GoogleCloudPlatform/"
    "cluster-toolkit (Apache-2.0), aws-samples/awsome-distributed-training (MIT-0), "
    "microsoft/vidur (MIT)",
    "overlap": "H100, mean of both launch orders: uw-syfi/piper benchmark data (MIT)",
    "training": "step times on H100 against A100: mosaicml/llm-foundry; on B200: MooreThreads/"
    "SimuMax (both Apache-2.0)",
    **overheads.CREDITS,
}


class Sample(NamedTuple):
    """A measured time, and the arguments that ask a profile for the same."""

    case: Any
    seconds: float


Values = dict[str, float]
Predict = Callable[[Values, Sequence[Sample]], list[float]]


def fit(label: str, samples: Sequence[Sample], start: Values, predict: Predict) -> Values:
    """Fit positive parameters to three quarters of `samples`, and report errors on the rest."""
    if len(samples) < 2 * HELD_OUT_EVERY:
        raise InputError(f"There are too few rows to fit {label}: {len(samples)}.")
    order = np.random.default_rng(0).permutation(len(samples))
    cut = len(samples) // HELD_OUT_EVERY
    held, used = [samples[i] for i in order[:cut]], [samples[i] for i in order[cut:][:MOST_ROWS]]
    guess = np.log(list(start.values()))
    measured = np.array([sample.seconds for sample in used])
    weights = np.where(measured >= LONG_SECONDS, LONG_WEIGHT, 1)

    def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        predicted = predict(dict(zip(start, np.exp(logs).tolist(), strict=True)), used)
        # A weak pull to the start settles the parameters that the rows do not.
        return np.append(weights * np.log(predicted / measured), (logs - guess) / 50)

    best = least_squares(residuals, guess, loss="soft_l1", f_scale=0.2, ftol=1e-4).x
    values = {name: float(f"{value:.3g}") for name, value in zip(start, np.exp(best), strict=True)}
    truth = np.array([sample.seconds for sample in held])
    errors = np.abs(predict(values, held) / truth - 1)
    long = errors[truth >= LONG_SECONDS]
    figures = [f"{errors.mean():.1%}", f"{np.percentile(errors, 90):.1%}"]
    figures.append(f"{long.mean():.1%}" if long.size else "none")
    print(f"| {label} | {len(held)} | {' | '.join(figures)} |", flush=True)
    return values


def datasheet_profile(name: str) -> Profile:
    sheet = DATASHEETS[name]

    def stated(value: float) -> Figure:
        return Figure.of(value, "datasheet")

    def assumed(value: float) -> Figure:
        return Figure.of(value, "assumed")

    half, fp32, fp64 = (stated(tflops * 1e12) for tflops in sheet[2:5])
    factors = {"matmul": 1.4, "memory": 1.08, "communication": 1.33}
    overlap = Origin(kind="fitted" if name == "h100" else "assumed", source="overlap")
    launches = {"op": 8e-6, "view": 2e-6, "instruction": 2e-6, "communication": 3e-5, "step": 2e-3}
    return Profile.model_validate({
        "name": name,
        "credits": CREDITS,
        "device": {
            "kind": "cuda",
            "name": sheet.gpu,
            "memory_bytes": assumed(sheet.memory_mib * 2**20),
            "context_bytes": assumed(1.5 * 2**30),
            "workspace_bytes": overheads.WORKSPACE_BYTES,
            "allocator_headroom": overheads.ALLOCATOR_HEADROOM,
            "peak_flops": {"bf16": half, "fp16": half, "fp32": fp32, "fp64": fp64},
            "memory_bytes_per_second": stated(sheet.memory_gb_per_second * 1e9),
        },
        "host": {f"{what}_seconds": assumed(value) for what, value in launches.items()},
        "network": {
            "devices_per_node": 8,
            "intra_node": {"bytes_per_second": stated(sheet.nvlink_gb_per_second * 1e9)},
            "inter_node": {"bytes_per_second": stated(sheet.node_gbps * 1e9 / 8)},
            "communicator": overheads.COMMUNICATOR,
        },
        "interference": {
            **{k: Figure(value=v, origin=overlap) for k, v in factors.items()},
            "waiting": Figure.of(overheads.WAITING.value, overlap.kind, "waiting"),
        },
    })  # fmt: skip


def product(kind: Kind, batch: int, m: int, n: int, k: int) -> Work:
    nbytes = 2 * batch * (m * k + k * n + m * n)
    return Work(kind, kind, torch.bfloat16, 2 * batch * m * n * k, nbytes, (batch, m, n, k))


def gemm_samples(rows: pd.DataFrame) -> list[Sample]:
    cases = rows[["m", "n", "k", "seconds"]].itertuples(index=False)
    return [Sample([product("matmul", 1, m, n, k)], seconds) for m, n, k, seconds in cases]


def attention_samples(rows: pd.DataFrame, flash: bool = False) -> list[Sample]:
    """A row times the forward pass, the backward pass or both."""
    samples = []
    sizes = ["batch", "heads", "kv_heads", "seq", "head_dim", "v_head_dim", "causal"]
    cases = rows[[*sizes, "direction", "seconds"]].itertuples(index=False)
    for batch, heads, kv_heads, seq, size, value_size, causal, direction, seconds in cases:
        flops = 2 * batch * heads * seq * seq * (size + value_size) // (1 + causal)
        nbytes = 2 * batch * (heads + kv_heads) * seq * (size + value_size)
        dims = (batch, heads, kv_heads, seq, seq, size, causal)
        forward = Work("attention", "attention", torch.bfloat16, flops, nbytes, dims, flash=flash)
        backward = replace(
            forward, kind="attention_backward", flops=flops * 5 // 2, bytes=nbytes * 2
        )
        passes = {"fwd": [forward], "bwd": [backward], "fwd+bwd": [forward, backward]}
        samples.append(Sample(passes[direction], seconds))
    return samples


def moe_samples(rows: pd.DataFrame) -> list[Sample]:
    """A row times a gated expert layer: two grouped products, and moving rows around them."""
    samples = []
    columns = ["tokens", "hidden", "ffn", "topk", "experts", "tp", "ep", "seconds"]
    for tokens, hidden, ffn, topk, experts, tp, ep, seconds in rows[columns].itertuples(
        index=False
    ):
        groups, each, width = experts // ep, tokens * topk // experts, ffn // tp
        moved = 2 * groups * each * (3 * hidden + 3 * width)
        ops = [
            product("grouped_matmul", groups, each, 2 * width, hidden),
            product("grouped_matmul", groups, each, hidden, width),
            Work("rows", "memory", torch.bfloat16, 0, moved),
        ]
        samples.append(Sample(ops, seconds))
    return samples


def op_times(profile: Profile, samples: Sequence[Sample]) -> list[float]:
    return [sum(op_seconds(profile, work)[0] for work in sample.case) for sample in samples]


def ranges_of(points: Sequence[dict[Any, int]]) -> dict[str, tuple[int, int]]:
    return {
        name: (min(p[name] for p in points), max(p[name] for p in points)) for name in points[0]
    }


def fit_memory(profile: Profile, gemm: pd.DataFrame) -> Profile:
    """A product with few rows only streams its weights. These exceed the L2 cache."""

    def changed(values: Values) -> Profile:
        figures = {name: Figure.of(value, "fitted", "aic") for name, value in values.items()}
        return overlay(profile, {"device": figures})

    floor = float(f"{gemm.seconds[gemm.n * gemm.k <= 2**14].median():.3g}")
    profile = changed({"kernel_floor_seconds": floor})
    samples = gemm_samples(gemm[(gemm.m <= 16) & (gemm.n * gemm.k >= 2**26)])
    label, start = f"{profile.name} memory", {"memory_efficiency": 0.8}
    return changed(fit(label, samples, start, lambda v, rows: op_times(changed(v), rows)))


def fit_kernel(
    profile: Profile,
    kind: Kind,
    samples: Sequence[Sample],
    source: str,
    start: Values,
    **fixed: Any,
) -> Profile:
    points = [dimensions(work) for sample in samples for work in sample.case if work.kind == kind]
    origin = Origin(kind="fitted", source=source)
    known = {"origin": origin, "ranges": ranges_of(points), "dtypes": ("bf16", "fp16"), **fixed}

    def changed(values: Values) -> Profile:
        return overlay(profile, {"curves": {kind: known | values}})

    label = f"{profile.name} {kind} ({source})"
    return changed(fit(label, samples, start, lambda v, rows: op_times(changed(v), rows)))


def fit_attention(profile: Profile, rows: pd.DataFrame, source: str, flash: bool) -> Profile:
    """Both directions at once, since some rows time only their sum."""
    samples, prefix = attention_samples(rows, flash), "flash_" * flash
    start = {"efficiency": 0.6, "startup_depth": 100, "softmax_width": 20}
    fixed = {"tile": 128, "tail_depth": 2**14, "dtypes": ("bf16", "fp16")}
    if profile.name == "a100":
        start |= {"floor_seconds": 1e-5, "tail_outputs": 5e3}
    else:
        # Their rows are all long and have many heads, and a fit would take the benchmark's host
        # for a floor. The tail is one wave of tiles, as the fit finds on the A100.
        fixed["floor_seconds"] = ATTENTION_FLOOR_SECONDS
        fixed["tail_outputs"] = 128 * MULTIPROCESSORS[profile.name][0]
    fixed["origin"] = Origin(kind="fitted", source=source)
    kinds = ("attention", "attention_backward")
    works = [work for sample in samples for work in sample.case]
    ranges = {kind: ranges_of([dimensions(w) for w in works if w.kind == kind]) for kind in kinds}

    # Short sequences and narrow heads were timed on FlashAttention-2 only as that sum.
    shared = ("startup_depth", "softmax_width") if flash else ()
    keys = {kind: {n: n if n in shared else kind + n for n in start} for kind in kinds}

    def changed(values: Values) -> Profile:
        curves = {
            prefix + kind: fixed
            | {"ranges": ranges[kind]}
            | {n: values[keys[kind][n]] for n in start}
            for kind in kinds
        }
        return overlay(profile, {"curves": curves})

    both = {keys[kind][name]: value for kind in kinds for name, value in start.items()}
    label = f"{profile.name} {prefix}attention, both ways ({source})"
    return changed(fit(label, samples, both, lambda v, rows: op_times(changed(v), rows)))


def fit_attentions(profile: Profile, data: dict[str, pd.DataFrame]) -> Profile:
    """The A100's best kernel is FlashAttention-2. The H100 and H200 have one chip, and few rows
    each, so they share theirs."""
    if profile.name == "a100":
        rows = data["attention"].query("source == 'ett'")
        return fit_attention(profile, rows.assign(v_head_dim=rows.head_dim), "ett", False)
    gpus = ["B200"] if profile.name == "b200" else ["H100-SXM", "H200-SXM"]
    rows = data["training"].query("deterministic != 1 and dtype in ('bf16', 'fp16')")
    rows = rows[rows.gpu.isin(gpus) & rows.window.isna() & (rows.seconds >= LONG_SECONDS)]
    profile = fit_attention(profile, rows[rows.kernel.str.contains("cudnn")], "cudnn", False)
    return fit_attention(profile, rows[rows.kernel.isin(FLASH_KERNELS)], "flash", True)


def with_strided_rate(profile: Profile, trace: Path) -> Profile:
    """The rate of an H100's long strided kernels, scaled to the profile's own multiprocessors."""
    timed = [op for op in read_trace(trace)[0] if op.work.strided_elements >= 2**20]
    floor = profile.device.kernel_floor_seconds.value
    rate = sum(work.strided_elements for work, _ in timed) / sum(s - floor for _, s in timed)
    rate *= math.prod(MULTIPROCESSORS[profile.name]) / math.prod(MULTIPROCESSORS["h100"])
    kind: OriginKind = "fitted" if profile.name == "h100" else "assumed"
    figure = Figure.of(float(f"{rate:.3g}"), kind, "trace")
    return overlay(profile, {"device": {"strided_elements_per_second": figure}})


def borrowed(curve: Any, source: str, **changes: float) -> Any:
    return curve.model_copy(update={"origin": Origin(kind="assumed", source=source), **changes})


def fit_kernels(name: str, data: dict[str, pd.DataFrame]) -> Profile:
    gemm, moe = (
        data[table][(data[table].gpu == DATASHEETS[name].gpu) & (data[table].source != "ett")]
        for table in ("gemm", "moe")
    )
    profile = fit_memory(datasheet_profile(name), gemm)
    start = {"efficiency": 0.8, "floor_seconds": 3e-6, "startup_depth": 50}
    tail = {"tail_outputs": 5e5, "tail_depth": 4e3}
    samples = gemm_samples(gemm[gemm[["m", "n", "k"]].min(axis=1) >= 64])
    profile = fit_kernel(profile, "matmul", samples, "aic", start | tail, tile=64)
    dense = profile.curves["matmul"]
    if (balanced := moe[moe.routing == "balanced"]).empty:
        profile = overlay(profile, {"curves": {"grouped_matmul": borrowed(dense, "as matmul")}})
    else:
        # The best rows beat every dense product, so the large-size rate is not theirs to set.
        start = {"floor_seconds": 1e-5, "startup_depth": 100}
        fixed = {"efficiency": dense.efficiency, "tile": 64}
        profile = fit_kernel(
            profile, "grouped_matmul", moe_samples(balanced), "aic", start, **fixed
        )
    return fit_attentions(profile, data)


def fit_collective(
    profile: Profile, link: str, op: Any, rows: pd.DataFrame, source: str
) -> Profile:
    cases = rows[["bytes", "ranks", "nodes", "seconds"]].itertuples(index=False)
    samples = [Sample((size, ranks, nodes), seconds) for size, ranks, nodes, seconds in cases]
    ranges = ranges_of([{"bytes": s.case[0], "ranks": s.case[1]} for s in samples])
    sizes = sorted(set(rows.ranks)) if link == "intra_node" else [2]
    start = {"latency_seconds": 1e-5, "ramp_seconds": 3e-6, "ramp_bytes": 1e5}
    start |= {str(size): 0.8 for size in sizes} | ({} if op == "p2p" else {"hop_seconds": 1e-6})

    def changed(values: Values) -> Profile:
        curve = {name: value for name, value in values.items() if not name.isdigit()}
        efficiency = {name: value for name, value in values.items() if name.isdigit()}
        known = {"origin": Origin(kind="fitted", source=source), "ranges": ranges}
        curves = {op: {**known, "efficiency": efficiency, **curve}}
        return overlay(profile, {"network": {link: {"curves": curves}}})

    def predict(values: Values, cases: Sequence[Sample]) -> list[float]:
        cluster = Cluster(changed(values))
        return [
            transfer_cost(cluster, op, size, lone_team(cluster, op, ranks, nodes)).total_seconds
            for (size, ranks, nodes), _ in cases
        ]

    return changed(fit(f"{profile.name} {link} {op}", samples, start, predict))


def fit_network(profile: Profile, rows: pd.DataFrame, h100: Profile | None) -> Profile:
    """Only H100 nodes were timed on a known fabric, so the others borrow their curves."""
    name = profile.name
    rows = rows.assign(op=rows.op.replace({"alltoall": "all_to_all"}))
    for op in OPS:
        system, source = (f"vidur-{name}-dgx", "vidur") if op == "p2p" else (f"aic-{name}", "aic")
        systems = [system]
        if name == "h100" and op != "p2p":
            systems, source = [system, "h100-10node"], "aic, fabric"
        own = rows[rows.system.isin(systems) & (rows.op == op) & (rows.nodes == 1)]
        if own.empty and h100:
            curves = {op: borrowed(h100.network.intra_node.curves["p2p"], "as h100: vidur")}
            profile = overlay(profile, {"network": {"intra_node": {"curves": curves}}})
        else:
            profile = fit_collective(profile, "intra_node", op, own, source)
    if h100:
        curves = {o: borrowed(c, "fabric") for o, c in Cluster(h100).inter_node.curves.items()}
        # Two of the three pairs of A100 nodes in the tables stay below the rate of a ring.
        curves["all_reduce"] = borrowed(curves["all_reduce"], "fabric", ring_only=name == "a100")
        return overlay(profile, {"network": {"inter_node": {"curves": curves}}})
    systems = ["h100-10node", "aws-p5", "gcp-a3-ultra", "vidur-h100-dgx"]
    across = rows[rows.system.isin(systems) & (rows.nodes > 1)]
    # Between two nodes with one rank each, sendrecv is a message in each direction.
    across = across.assign(
        op=across.op.mask((across.op == "sendrecv") & (across.ranks == 2), "p2p")
    )
    for op in OPS:
        # A reduce-scatter is an all-gather in reverse, and only the latter has small sizes.
        alike = ["all_gather", op] if op == "reduce_scatter" else [op]
        profile = fit_collective(profile, "inter_node", op, across[across.op.isin(alike)], "fabric")
    return profile


def fit_profiles(folder: Path, training: Path, trace: Path) -> list[Profile]:
    data = {}
    for table in ("gemm", "attention", "moe", "collectives"):
        if not (path := folder / f"{table}.csv").is_file():
            raise InputError(f"{path}: there is no such file. Name the folder of the four tables.")
        data[table] = pd.read_csv(path)
    if not training.is_file():
        raise InputError(f"{training}: there is no such file. Name it with --training.")
    data["training"] = pd.read_csv(training)
    print("| curve | rows held out | mean error | 90th percentile | mean, from 0.2 ms |")
    print("|---|---|---|---|---|")
    h100 = fit_network(fit_kernels("h100", data), data["collectives"], None)
    others = (fit_kernels(name, data) for name in DATASHEETS if name != "h100")
    fitted = [h100, *(fit_network(profile, data["collectives"], h100) for profile in others)]
    return [with_strided_rate(in_training(profile), trace) for profile in fitted]


def in_training(profile: Profile) -> Profile:
    """Add what the tables cannot show, since they time short bursts of well-aligned products."""
    device = {"unaligned_slowdown": Figure.of(3, "assumed")}
    if share := SUSTAINED_SHARES.get(profile.name):
        kind: OriginKind = "assumed" if profile.name == "h200" else "fitted"
        device["sustained_share"] = Figure.of(share, kind, "training")
    return overlay(profile, {"device": device, "credits": CREDITS})


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Fit the shipped profiles to measurements.")
    parser.add_argument("data_dir", type=Path, help="the folder of gemm.csv and the other tables")
    parser.add_argument("--out", type=Path, default=SHIPPED_FOLDER, help="where to write profiles")
    parser.add_argument("--training", type=Path, help=f"by default {TRAINING} beside DATA_DIR")
    parser.add_argument("--trace", type=Path, help=f"by default {TRACE} beside DATA_DIR")
    options = parser.parse_args(arguments)
    beside = options.data_dir.resolve().parent
    files = options.training or beside / TRAINING, options.trace or beside / TRACE
    try:
        for profile in fit_profiles(options.data_dir, *files):
            save_profile(profile, options.out / f"{profile.name}.json")
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
