"""From Megatron's flags to a job."""

import math
import re
from typing import Any

from piper.frameworks.common.reading import Reading
from piper.frameworks.common.rules import expert_tp
from piper.frameworks.common.writing import element_bytes
from piper.frameworks.megatron.model import read_shape
from piper.frameworks.megatron.rules import MODULES, PIPELINE_INSIDE, unusable_flags
from piper.frameworks.megatron.stages import read_stages
from piper.schedules.strategy import Strategy

HARMLESS = re.compile(
    r"^--(no-|disable-|use-|enable-|override-)?("
    r"log|save|load|lr|min-lr|adam|eval|train-(iters|samples|tokens|data|weighted)|valid|test|exit|wandb|"
    r"tensorboard|data-(path|impl|cache|args)|dataloader|split|mock|tokenizer|tiktoken|vocab|merge|seed|"
    r"init-method|weight-decay|clip-grad|sgd|.*loss-scale|hysteresis|(dist-|auto-detect-)?ckpt|async-save|"
    r"finetune|pretrained|checkpoint-(args|opt)|opt.param|.*-timeout|distributed-backend|num-workers|mmap|"
    r"mcore-models|experimental$|max-position|eod|one-logger|timing|profile|pytorch-profiler|"
    r"local.rank|.*norm-eps|rope-(scaling|type|theta)|rotary-(scaling|base|percent|seq)|decoupled|kill-switch|abort-on|persistent|barrier|mscale|position-embedding$|"
    r"create-attention-mask|cpu-initialization|initialization|moe-(per-layer|z-loss|router-(load|pre|force))|"
    r"fp8-(amax|margin)|deepspeed|apply-(layernorm-1p|query-key)|query-key|ft-|rerun|trust-remote|"
    r"num-dataset|make-vocab|distributed-optimizer-instances|calculate-per-token|DDP-impl|yaml-cfg"
    r")|^(steps_per|wall_clock|gradient_clipping|prescale|fp16\.|bf16\.|optimizer\.|scheduler\.)"
)
"""Settings that bear neither on a step's time nor on its memory."""
EXCHANGES = {"ring": "p2p", "all_gather": "allgather", "all_to_all": "a2a"}
RECIPES = {"fp8": "tensorwise", "fp8_block": "blockwise", "mxfp8": "mxfp8"}
SHARDING = {0: "no_shard", 1: "optim", 2: "optim_grads", 3: "optim_grads_params"}
SWITCHES = {
    "overlap_reduce": "--overlap-grad-reduce", "overlap_gather": "--overlap-param-gather",
    "overlap_tp": "--tp-comm-overlap", "overlap_dispatch": "--overlap-moe-expert-parallel-comm",
    "expert_capacity": "--moe-pad-expert-input-to-capacity",
    "fused_experts": "--use-transformer-engine-op-fuser",
}  # fmt: skip
MICROBATCH_IN_JSON = "deepspeed:train_micro_batch_size_per_gpu"
_ONLY_IN_OLD = ("--DDP-impl", "--checkpoint-activations", "--model-parallel-size", "--data-impl")
_RAMPS = {"--rampup-batch-size": r"^(\d+ \d+) ", "--step-batch-size-schedule": r":(\d+)"}


def read(reading: Reading) -> None:
    settings = reading.settings
    is_deepspeed = settings.on("--deepspeed")
    is_old = is_deepspeed or bool(settings.first(*_ONLY_IN_OLD))
    is_old = is_old and (
        is_deepspeed or "transformer_engine" not in settings.words("--transformer-impl")
    )
    reading.dialect = (
        "megatron-deepspeed" if is_deepspeed else "megatron-lm" if is_old else "megatron"
    )
    reading.put("train.framework", reading.dialect)
    _degrees(reading)
    layers = reading.model(lambda: read_shape(reading, is_old))
    predicting = settings.count("--mtp-num-layers", default=0, least=0)
    if not reading.count("model.seq_len", "--seq-length", "--encoder-seq-length", default=None):
        raise reading.error("this has no --seq-length. Give --seq-len.")
    dp = reading.replicas()
    _batch(reading, dp)
    read_stages(reading, layers - predicting, predicting, lenient=is_deepspeed)
    _precision(reading)
    _sharding(reading, dp)
    _ramp(reading)
    _recomputation(reading)
    if not is_old:
        reading.keys["train.framework_options"] = _options(reading)
    optimizer = settings.text("--optimizer", default="adam")
    if optimizer == "sgd":
        reading.put("train.optimizer", "sgd", "--optimizer")
        reading.put("train.momentum", settings.number("--sgd-momentum", default=0.9))
    elif optimizer in ("muon", "dist_muon"):
        reading.put("train.optimizer", "muon", "--optimizer")
        reading.remarks.append("Its Muon is priced as Piper's, which works on whole matrices.")
    elif optimizer != "adam":
        reading.skip("--optimizer", "priced as Adam")
    # If the user's own strategy flags made one unusable, what is written leaves it out.
    if not is_old and not any(key.startswith("strategy.") for key in reading.given.keys):
        for flag, need in unusable_flags({**dict(Strategy()), **reading.table("strategy")}):
            reading.faults += [f"{flag} needs {need}."] * (flag in settings.all)
    reading.skip_the_rest(HARMLESS)


def _degrees(reading: Reading) -> None:
    settings = reading.settings
    tp = reading.count("strategy.tp", "--tensor-model-parallel-size", "--model-parallel-size")
    reading.count("strategy.pp", "--pipeline-model-parallel-size")
    ep = reading.count("strategy.ep", "--expert-model-parallel-size", "--moe-expert-parallel-size")
    if reading.count("strategy.cp", "--context-parallel-size") > 1:
        kinds = [kind.lower().replace("_", "") for kind in settings.words("--cp-comm-type")] or [
            "p2p"
        ]
        exchange = next((ours for ours, theirs in EXCHANGES.items() if {*kinds} == {theirs}), None)
        reading.put("strategy.cp_exchange", exchange or "ring", "--cp-comm-type")
        if not exchange:
            reading.skip("--cp-comm-type", "priced as a ring")
    etp = settings.count("--expert-tensor-parallel-size", default=tp)
    if settings.count("--num-experts", default=0, least=0) > 1 and etp != expert_tp(None, ep, tp):
        reading.put("strategy.etp", etp, "--expert-tensor-parallel-size")
    reading.put(
        "strategy.sequence_parallel", (settings.on("--sequence-parallel") and tp > 1) or None
    )
    reading.put(
        "strategy.mesh_order", [*PIPELINE_INSIDE] if settings.on("--use-tp-pp-dp-mapping") else None
    )
    settings.used.add("--cp-comm-type")


def _batch(reading: Reading, dp: int) -> None:
    settings = reading.settings
    source = settings.first("--micro-batch-size", "--batch-size")
    if "strategy.microbatches" in reading.given.keys and "train.global_batch" in reading.given.keys:
        return reading.batch(0, 1)
    if not (
        each := settings.count(
            source or "", default=None, flag="--microbatches with --global-batch"
        )
    ):
        raise reading.error(
            "this has no --micro-batch-size. Give --microbatches and --global-batch."
        )
    reading.batch(
        reading.count("train.global_batch", "--global-batch-size", default=each * dp), each, source
    )
    stated = settings.count(MICROBATCH_IN_JSON, default=each)
    settings.used.update(("deepspeed:train_batch_size", "deepspeed:gradient_accumulation_steps"))
    if stated != each:
        reading.faults.append(
            f"DeepSpeed's JSON has a microbatch of {stated}, and the flags {each}."
        )
    return None


def _precision(reading: Reading) -> None:
    settings = reading.settings
    wide = "bf16" if settings.on("--bf16") else "fp16" if settings.on("--fp16") else "fp32"
    dtype, source = wide, settings.first("--fp8-format", "--fp8-hybrid", "--fp8-e4m3")
    if source:
        recipe = settings.choice("--fp8-recipe", among=("delayed", *RECIPES.values()), default=None)
        dtype = next((ours for ours, theirs in RECIPES.items() if theirs == recipe), "fp8")
    elif source := settings.first("--fp4-format"):
        dtype = "nvfp4"
    elif not reading.launch.dump and (
        idle := [key for key in settings.all if key.startswith("--fp8-")]
    ):
        reading.remarks.append(
            f"Without --fp8-format, {idle[0]} has no effect: this trains in {wide}."
        )
    settings.used.update(("--fp8-recipe", "--fp4-recipe", "--fp16"))
    if reading.put("model.dtype", dtype, source or "", "--bf16", "--fp16") != dtype:
        wide = (
            reading.keys["model.dtype"]
            if reading.keys["model.dtype"] in ("fp32", "fp16")
            else "bf16"
        )
    is_wide = settings.on("--accumulate-allreduce-grads-in-fp32")
    is_narrow = settings.on("--grad-reduce-in-bf16") or "16" in settings.text(
        "--main-grads-dtype", default=""
    )
    if (wide == "fp16" and not is_wide) or (wide == "bf16" and is_narrow):
        reading.put("train.grad_dtype", "bf16", "--grad-reduce-in-bf16", "--fp16")


def _sharding(reading: Reading, dp: int) -> None:
    settings = reading.settings
    zero = int(
        settings.on("--use-distributed-optimizer")
        or settings.text("--optimizer", default="") == "dist_muon"
    )
    how = settings.choice(
        "--data-parallel-sharding-strategy", among=SHARDING.values(), default=SHARDING[3]
    )
    if settings.on("--use-megatron-fsdp", "--use-custom-fsdp"):
        zero = [*SHARDING.values()].index(how)
    elif settings.on("--use-torch-fsdp2"):
        zero = 3
    elif reading.dialect == "megatron-deepspeed":
        zero = settings.count(
            "deepspeed:zero_optimization.stage", "--zero-stage", default=1, least=0
        )
        settings.used.add("--no-pipeline-parallel")
        if not zero and reading.keys["model.dtype"] == "bf16":
            reading.remarks.append(
                "In bf16, DeepSpeed shards the optimizer even at stage 0. For that, give --zero 1."
            )
    zero = reading.put("strategy.zero", zero, "--zero-stage", "--use-distributed-optimizer")
    sets = settings.count(flag := "--num-distributed-optimizer-instances", default=1)
    if dp % sets:
        reading.skip(flag, "it does not divide dp")
    elif sets > 1 and zero:
        reading.put("strategy.dp_shard", dp // sets, flag)
    if (elements := settings.count("--ddp-bucket-size", default=None)) and settings.on(
        SWITCHES["overlap_reduce"]
    ):
        mib = elements * element_bytes(reading.keys["model.dtype"]) / 2**20
        reading.put("strategy.bucket_mib", mib, "--ddp-bucket-size")
    offload = []
    if flag := settings.first("--optimizer-cpu-offload", "--cpu-optimizer") or "":
        offload.append("optimizer")
        reading.remarks.append(
            f"{flag} is priced as copying the optimizer's state to the GPU and back."
        )
    if layers := settings.count("--cpu-offloading-num-layers", default=0, least=0):
        offload.append("activations")
    if "activations" in (reading.put("strategy.offload", offload or None) or ()):
        reading.put("strategy.offload_layers", layers or None, "--cpu-offloading-num-layers")


def _ramp(reading: Reading) -> None:
    """The final batch is simulated, but a layout must run the earlier ones too."""
    settings = reading.settings
    for flag, pattern in _RAMPS.items():
        if flag in settings.all and (found := re.findall(pattern, settings.all[flag].text)):
            step = math.gcd(*map(int, " ".join(found).split()))
            reading.facts |= {"batch_step": step, "final_batch": reading.keys["train.global_batch"]}
            settings.used.add(flag)
            reading.skip(flag, "the final batch is simulated")


def _recomputation(reading: Reading) -> None:
    """What Megatron calls selective recomputes a few modules, and far less than Piper's does."""
    settings = reading.settings
    mode = settings.choice("--recompute-granularity", among=("full", "selective"), default=None)
    mode = "selective" if settings.on("--recompute-activations") else mode
    method = settings.choice(
        "--recompute-method",
        "--activations-checkpoint-method",
        among=("uniform", "block"),
        default=None,
    )
    source = settings.first(
        "--recompute-num-layers", "--activations-checkpoint-num-layers", "--checkpoint-num-layers"
    )
    count = settings.count(source or "", default=None, least=0)
    names = re.findall(r"\w+", " ".join(settings.words("--recompute-modules"))) or ["core_attn"]
    names = (names if mode == "selective" else []) + ["moe"] * settings.on("--moe-layer-recompute")
    is_old = reading.dialect != "megatron"
    if settings.on("--checkpoint-activations") or (is_old and method and not mode):
        mode = "full"
    if any(key.startswith("strategy.recompute") for key in reading.given.keys):
        if mode == "full" and "strategy.recompute_modules" not in reading.given.keys:
            reading.put("strategy.recompute", "full")
    elif mode == "full":
        reading.put(
            "strategy.recompute", "full", "--recompute-granularity", "--checkpoint-activations"
        )
        if method == "block":
            reading.put("strategy.recompute_layers", count, "--recompute-method")
        elif (count or 1) > 1:
            reading.skip(source, "each layer is recomputed alone")
        if not is_old and not (method and count is not None):
            reading.faults.append(
                "Full recomputation needs --recompute-method and --recompute-num-layers."
            )
    elif names:
        reading.put(
            "strategy.recompute_modules",
            _modules(reading, names) or None,
            "--recompute-granularity",
        )


def _modules(reading: Reading, names: list[str]) -> list[str]:
    routed = reading.settings.count("--num-experts", default=0, least=0) > 1
    known = {theirs: ours for ours, theirs in MODULES.items()}
    if routed:
        known["moe"] = known.pop("mlp")
    if reading.keys["strategy.cp"] > 1:  # Piper cannot run these again between a ring's steps
        del known["mla_up_proj"]
        if reading.keys.get("strategy.cp_exchange") != "all_to_all":
            del known["core_attn"]
    if left := sorted({*names} - known.keys() - ({"mlp"} if "moe" in names else set())):
        flag = reading.settings.first(
            "--recompute-modules", "--recompute-granularity", "--recompute-activations"
        )
        reading.skip(flag, f"{', '.join(left)} is not recomputed")
    return [ours for theirs, ours in known.items() if theirs in names]


def _options(reading: Reading) -> dict[str, Any]:
    settings, dtype = reading.settings, reading.keys["model.dtype"]
    options: dict[str, Any] = {name: settings.on(flag) for name, flag in SWITCHES.items()}
    if (
        options["expert_capacity"]
        and settings.number("--moe-expert-capacity-factor", default=1) != 1
    ):
        reading.skip("--moe-expert-capacity-factor", "taken as 1")
    options["delayed_scaling"] = (
        dtype == "fp8" and settings.text("--fp8-recipe", default="delayed") == "delayed"
    )
    moments = [settings.text(f"--exp-avg{kind}-dtype", default="") for kind in ("", "-sq")]
    options["bf16_moments"] = settings.on("--use-precision-aware-optimizer") and all(
        "16" in m for m in moments
    )
    if settings.on("--first-last-layers-bf16"):
        options["bf16_last_layers"] = settings.count(
            "--num-layers-at-end-in-bf16", default=1, least=0
        )
    if settings.count("--num-experts", default=0, least=0) > 1:
        options["dispatcher"] = _dispatcher(reading)
    graphs = settings.text("--cuda-graph-impl", default="")
    scope = " ".join(settings.words("--cuda-graph-modules", "--cuda-graph-scope"))
    if graphs or settings.on("--enable-cuda-graph", "--external-cuda-graph"):
        is_partial = "moe_router" in scope and "attn" not in scope
        options["cuda_graphs"] = (
            "step"
            if "full_iteration" in graphs + scope
            else "router"
            if is_partial
            else "attention"
        )
    return options


def _dispatcher(reading: Reading) -> str:
    settings, flag = reading.settings, "--moe-token-dispatcher-type"
    kind = settings.text(flag, default="allgather")
    backend = settings.text("--moe-flex-dispatcher-backend", default="deepep")
    settings.used.add("--moe-enable-deepep")
    if not settings.on("--moe-grouped-gemm"):
        reading.unmodelled["--moe-grouped-gemm"] = "no --moe-grouped-gemm (priced with it)"
    if kind == "flex":
        reading.skip(
            "--moe-router-group-topk", "for its effect on traffic, give the option nodes_per_token"
        )
        return "hybridep" if backend == "hybridep" else "deepep"
    if kind == "allgather" and reading.keys["strategy.ep"] > 1:
        reading.unmodelled[flag] = f"{flag} allgather (priced as alltoall)"
    return "all_to_all"
