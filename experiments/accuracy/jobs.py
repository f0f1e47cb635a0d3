"""A run as a Piper job. What its source does not say gets the usual value."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from experiments.accuracy.frameworks import framework_of
from experiments.accuracy.runs import Setup
from piper.errors import InputError
from piper.ir.instructions import COMPUTE_STREAM
from piper.job.job import Job
from piper.job.tables import ClusterTable, ModelTable, TrainTable
from piper.models import PRESETS
from piper.schedules.builders.interleaved import interleaved_1f1b
from piper.schedules.families import FAMILIES
from piper.schedules.slots import Slot, overlap

# A800 and H800 are the same chips with slower links within a node.
_PROFILES = {
    "a100": "a100", "a800": "a100", "h100": "h100", "h800": "h100", "h200": "h200", "b200": "b200",
}  # fmt: skip
# Zero Bubble's searched schedules keep so many times `pp` microbatches.
_IN_FLIGHT = {"zb-1p": 1, "zb-2p": 2, "zb-2p-sync": 2, "zb-h2": 2}
_SCHEDULES = {
    **{name.replace("_", "-"): name for name in FAMILIES},
    "interleaved": "interleaved_1f1b",
    "zb-h1": "zerobubble",
    **dict.fromkeys(("auto", *_IN_FLIGHT), "auto"),
}
_MAX_PASSES = 2**19
_GPT_DROPOUT = 0.1
_VOCAB_UNIT = 64
# stas00/ml-engineering measured 135 Gbit/s on an Omni-Path of nominally 400.
_OMNI_PATH_SHARE = 135 / 400
_ONE_BUCKET_MIB = float(2**30)
# What the columns leave out of a mixture of experts.
_DETAILS = (
    "head_dim", "qk_norm", "shared_expert_ffn", "dense_layers", "kv_rank", "q_rank", "rope_dim",
)  # fmt: skip


def job_of(setup: Setup) -> Job:
    strategy = _strategy(setup)
    passes = strategy["microbatches"] * len(strategy["stage_layers"])
    if passes > _MAX_PASSES:
        raise InputError(f"stages × microbatches is {passes:,}; the limit is {_MAX_PASSES:,}.")
    samples = setup.dp * setup.micro_batch * strategy["microbatches"]
    reached = _OMNI_PATH_SHARE if re.search("omni.?path", setup.fabric) else 1.0
    cluster = ClusterTable(
        profile=_profile(setup.gpu),
        devices=setup.dp * setup.tp * setup.pp,
        devices_per_node=setup.gpus_per_node,
        memory_gib=setup.memory_gib,
        inter_node_gbps=setup.inter_node_gbps and setup.inter_node_gbps * reached,
    )
    return Job(_model(setup), cluster, TrainTable(global_batch=samples), strategy, {})


def is_searched(setup: Setup) -> bool:
    return _schedule(setup)[0] == "auto"


def _profile(gpu: str) -> str:
    found = re.search("|".join(_PROFILES), gpu)
    if not found:
        known = ", ".join(_PROFILES).upper()
        raise InputError(f"there is no profile for the GPU {gpu[:60]!r}. Name one of {known}.")
    return _PROFILES[found[0]]


def _model(setup: Setup) -> ModelTable:
    """A model with a gated MLP is in the style of Llama, and any other in that of GPT.

    Sizes that do not divide among the devices are padded, as the fullest device sees them.
    """
    gpt, unit = not setup.gated_mlp, math.lcm(_VOCAB_UNIT, setup.tp)
    framework, tied = framework_of(setup.framework), setup.tied_embeddings
    heads = _padded(setup.heads, setup.tp)
    kv_heads = heads if setup.kv_heads == setup.heads else math.gcd(setup.kv_heads or 0, heads)
    unfused = gpt if setup.flash_attention is None else not setup.flash_attention
    shape: dict[str, Any] = {
        "layers": setup.layers,
        "hidden": setup.hidden,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": _padded(max(1, setup.hidden // setup.heads), 1 if gpt else 2),
        "ffn": _padded(setup.ffn or 4 * setup.hidden, setup.tp),
        "vocab": _padded(setup.vocab or framework.vocab, unit),
        "tied_embeddings": gpt and framework.ties_embeddings if tied is None else tied,
        "attention": "unfused" if unfused else "fused",
        "dropout": _GPT_DROPOUT if gpt and framework.dropout else 0.0,
    }
    if setup.experts:
        experts = _padded(setup.experts, _expert_ranks(setup))
        shape |= {"experts": experts, "top_k": setup.top_k or min(2, setup.experts)}
        shape |= {"expert_ffn": setup.expert_ffn or shape["ffn"], **_details(setup)}
    shape |= dict(setup.noted_shape)
    if shape.get("kv_rank"):
        shape["kv_heads"] = heads
    shape["fused_qkv"] = not shape.get("kv_rank") and kv_heads % setup.tp == 0
    return ModelTable(
        name="gpt3-175b" if gpt else "llama3-8b",
        seq_len=setup.seq_len,
        dtype="fp32" if setup.dtype == "fp32" else "bf16",
        **shape,
    )


def _padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _expert_ranks(setup: Setup) -> int:
    return math.gcd(setup.ep, setup.dp * setup.tp) if setup.experts else 1


def _details(setup: Setup) -> dict[str, Any]:
    """Those of the preset that has the same width, heads and experts, if there is one."""
    for known in PRESETS.values():
        sizes = (known.hidden, known.heads, known.kv_heads, known.experts)
        if sizes == (setup.hidden, setup.heads, setup.kv_heads or setup.heads, setup.experts):
            return known.model_dump(include={*_DETAILS}, exclude_unset=True)
    return {}


def _strategy(setup: Setup) -> dict[str, Any]:
    framework = framework_of(setup.framework)
    schedule, per_device = _schedule(setup)
    strategy: dict[str, Any] = {
        "dp": setup.dp,
        "tp": setup.tp,
        "pp": setup.pp,
        "ep": _expert_ranks(setup),
        "schedule": schedule,
        "virtual_stages": per_device,
        "microbatches": -(-setup.global_batch // (setup.dp * setup.micro_batch)),
        # Frameworks of the time of bf16 shard the optimizer unless told otherwise.
        "zero": int(setup.dtype != "fp16") if setup.zero is None else setup.zero,
        "recompute": setup.recompute or "none",
        "sequence_parallel": setup.tp > 1
        and setup.seq_len % setup.tp == 0
        and (setup.gated_mlp if setup.sequence_parallel is None else setup.sequence_parallel),
        "stage_layers": _stage_layers(setup.layers, setup.pp * per_device),
    }
    if schedule == "auto" and setup.schedule in _IN_FLIGHT:
        strategy["in_flight"] = _IN_FLIGHT[setup.schedule] * setup.pp
    if setup.hides_dispatch and schedule == "interleaved_1f1b":
        strategy["schedule"] = overlapped_1f1b
    if strategy["zero"] >= 2 and setup.pp > 1:
        strategy["reshard"] = "step"
    elif strategy["zero"] == 2 and framework.fsdp:
        strategy |= {"zero": 3, "reshard": "microbatch"}
    elif strategy["zero"] < 2 and not framework.overlaps_reduction:
        strategy["bucket_mib"] = _ONE_BUCKET_MIB
        # In a pipeline, a reduction on the compute stream would hold up the last gradient's send.
        if setup.pp == 1:
            strategy["streams"] = {"reduce": COMPUTE_STREAM}
    return strategy


def _schedule(setup: Setup) -> tuple[str, int]:
    """The schedule, and the stages on each device. One that Piper lacks is taken as 1F1B."""
    if setup.pp == 1:
        return "1f1b", 1
    name, most = _SCHEDULES.get(setup.schedule), max(1, (setup.layers + 2) // setup.pp)
    if name in ("zb_v", "dualpipev") and most > 1:
        return name, 2
    if name in ("zerobubble", "dualpipe", "auto"):
        return name, 1
    count = min(most, setup.virtual_stages or (2 if name == "interleaved_1f1b" else 1))
    if name == "gpipe":
        return name, count
    return ("interleaved_1f1b" if count > 1 else "1f1b"), count


def overlapped_1f1b(
    rank: int, ranks: int, microbatches: int, virtual_stages: int = 2
) -> Iterator[Slot]:
    """Megatron Core's way to hide all-to-alls: one more forward first, then passes in pairs."""
    slots = list(interleaved_1f1b(rank, ranks, microbatches, virtual_stages))
    forwards = [slot for slot in slots if slot[0].pass_ == "F"]
    backwards = [slot for slot in slots if slot[0].pass_ == "B"]
    warmup = slots.index(backwards[0])
    yield from forwards[:warmup]
    for pair in itertools.zip_longest(forwards[warmup:], backwards, fillvalue=()):
        yield overlap(*pair)


def _stage_layers(layers: int, stages: int) -> tuple[int, ...]:
    """Even stages. If that takes it, the embedding and the head each have a layer's place."""
    if layers % stages == 0:
        return (layers // stages,) * stages
    if layers + 2 < stages:
        raise InputError(f"{layers} layers are too few for {stages} stages.")
    each, more = divmod(layers + 2, stages)
    counts = [each + (stage < more) for stage in range(stages)]
    counts[0] -= 1
    counts[-1] -= 1
    return tuple(counts)
