"""From a job to Megatron's flags, and a script that launches it."""

from piper.errors import InputError
from piper.frameworks.common.reading import Launch
from piper.frameworks.common.rules import expert_tp, is_usual_order
from piper.frameworks.common.writing import Setup, Wanted, beside_script, flags_of, script, torchrun
from piper.frameworks.formats.marked import plain
from piper.frameworks.formats.settings import Settings, Values
from piper.frameworks.formats.trees import Tree
from piper.frameworks.megatron.model import model_flags
from piper.frameworks.megatron.reading import (
    EXCHANGES,
    MICROBATCH_IN_JSON,
    RECIPES,
    SHARDING,
    SWITCHES,
)
from piper.frameworks.megatron.rules import MODULES, unusable_flags
from piper.frameworks.megatron.stages import stage_flags

SCRIPT, _JSON = "megatron.sh", "deepspeed.json"
_CONNECTIONS = "$CUDA_DEVICE_MAX_CONNECTIONS"
_HYPERPARAMETERS = {
    "steps": "--train-iters", "lr": "--lr", "min_lr": "--min-lr", "weight_decay": "--weight-decay",
    "clip_norm": "--clip-grad", "eps": "--adam-eps", "momentum": "--sgd-momentum",
    "warmup_steps": "--lr-warmup-iters", "decay_until": "--lr-decay-iters", "seed": "--seed",
}  # fmt: skip
_MOCK_DATA = {"--mock-data": True, "--tokenizer-type": "NullTokenizer", "--split": "99,1,0"}


def wanted(setup: Setup, settings: Settings) -> Wanted:
    strategy, options = setup.strategy, setup.options
    job = {
        "model": _model(setup),
        "model.seq_len": {
            "--seq-length": setup.seq_len,
            "--max-position-embeddings": setup.seq_len,
        },
        **_numerics(setup),
        "train": _training(setup, settings),
    }
    switches = {
        flag: getattr(options, name) for name, flag in SWITCHES.items() if "overlap" in name
    }
    layout = [
        *_degrees(setup),
        _sharding(setup, settings),
        _recomputation(setup),
        switches,
        {"--ddp-bucket-size": setup.bucket_elements},
        _experts(setup) if setup.shape and setup.shape.experts else {},
        _graphs(setup),
        {flag: None for flag, _ in unusable_flags(dict(strategy))},
    ]
    # Megatron wants kernels launched in order for tensor and context parallelism, and FSDP does
    # not.
    if strategy.zero > 1 or strategy.tp * strategy.cp > 1:
        overlaps = strategy.zero > 1 or (options.overlap_dispatch and strategy.ep > 1)
        layout.append({_CONNECTIONS: 32 if overlaps else 1})
    return Wanted(
        [_without_false(group) for group in layout], {k: _without_false(v) for k, v in job.items()}
    )


def wanted_of_old(setup: Setup, settings: Settings) -> Wanted:
    """For a fork or an old release, which is only ever changed from its user's own file."""
    strategy, whole = setup.strategy, wanted(setup, settings)
    full, batch = strategy.recompute == "full", setup.global_batch
    recomputation: Values = {"--checkpoint-activations": full}
    if "--deepspeed" in settings.all:
        recomputation["--deepspeed-activation-checkpointing"] = full
    if settings.first("--recompute-granularity", "--recompute-activations"):
        recomputation = _recomputation(setup)
    in_json = {
        MICROBATCH_IN_JSON: setup.microbatch,
        "deepspeed:train_batch_size": batch,
        "deepspeed:gradient_accumulation_steps": strategy.microbatches,
    }
    renamed = "--model-parallel-size" in settings.all
    layout = [
        {"--model-parallel-size" if renamed else "--tensor-model-parallel-size": strategy.tp},
        {"--pipeline-model-parallel-size": strategy.pp},
        stage_flags(strategy.stage_layers or (), strategy.pp, 0),
        {"--micro-batch-size": setup.microbatch, "--global-batch-size": batch},
        {key: value for key, value in in_json.items() if settings.first(key)},
        recomputation,
        {"--no-pipeline-parallel": None} if strategy.pp > 1 else {},
    ]
    return Wanted([*map(_without_false, layout)], whole.job)


def _without_false(flags: Values) -> Values:
    return {flag: None if value is False else value for flag, value in flags.items()}


def _model(setup: Setup) -> Values:
    if setup.shape is None:
        raise InputError(
            f"Megatron's flags cannot describe {setup.model}. Take the nearest preset, and change "
            "its sizes under [model]."
        )
    return model_flags(setup.shape)


def _degrees(setup: Setup) -> list[Values]:
    s = setup.strategy
    predicting = setup.shape.mtp_layers if setup.shape else 0
    return [
        {"--tensor-model-parallel-size": s.tp},
        {"--sequence-parallel": s.sequence_parallel and s.tp > 1},
        {"--context-parallel-size": s.cp, "--cp-comm-type": s.cp > 1 and EXCHANGES[s.cp_exchange]},
        {"--hierarchical-context-parallel-sizes": None},
        {"--pipeline-model-parallel-size": s.pp},
        stage_flags(s.stage_layers or (), s.pp, predicting),
        {"--use-tp-pp-dp-mapping": not is_usual_order(s.mesh_order, s.pp, s.dp, s.cp, s.tp)},
        {"--micro-batch-size": setup.microbatch, "--global-batch-size": setup.global_batch},
    ]


def _sharding(setup: Setup, settings: Settings) -> Values:
    strategy, fsdp = setup.strategy, setup.strategy.zero > 1
    sets = strategy.dp // strategy.dp_shard if strategy.zero and strategy.dp_shard else 1
    away = "optimizer" in strategy.offload
    flags: Values = {
        "--use-distributed-optimizer": strategy.zero > 0,
        "--use-megatron-fsdp": fsdp,
        "--data-parallel-sharding-strategy": fsdp and SHARDING[strategy.zero],
        "--use-custom-fsdp": None,
        "--use-torch-fsdp2": None,
        "--num-distributed-optimizer-instances": sets > 1 and sets,
        "--optimizer-cpu-offload": away,
        "--use-precision-aware-optimizer": away or setup.options.bf16_moments,
        "--cpu-offloading-num-layers": strategy.offload_layers,
    }
    if fsdp or "fsdp_dtensor" in settings.words("--ckpt-format"):
        flags["--ckpt-format"] = fsdp and "fsdp_dtensor"
    return flags


def _recomputation(setup: Setup) -> Values:
    strategy, full = setup.strategy, setup.strategy.recompute == "full"
    names = [MODULES[name] for name in strategy.recompute_modules]
    names += ["moe"] * ("mlp" in names and bool(setup.shape and setup.shape.experts))
    some = strategy.recompute_layers
    return {
        "--recompute-granularity": "full" if full else "selective" if names else None,
        "--recompute-method": full and ("uniform" if some is None else "block"),
        "--recompute-num-layers": full and (1 if some is None else some),
        "--recompute-modules": names or None,
        **dict.fromkeys(
            ("--recompute-activations", "--checkpoint-activations", "--moe-layer-recompute")
        ),
    }


def _experts(setup: Setup) -> Values:
    strategy, dispatcher = setup.strategy, setup.options.dispatcher
    is_flex = dispatcher != "all_to_all"
    return {
        "--expert-model-parallel-size": strategy.ep,
        "--expert-tensor-parallel-size": expert_tp(strategy.etp, strategy.ep, strategy.tp),
        "--moe-grouped-gemm": True,
        "--moe-token-dispatcher-type": "flex" if is_flex else "alltoall",
        "--moe-flex-dispatcher-backend": is_flex and dispatcher,
        "--moe-enable-deepep": None,
    }


def _graphs(setup: Setup) -> Values:
    graphs, routed = setup.options.cuda_graphs, bool(setup.shape and setup.shape.experts)
    modules = ["attn"] * (graphs == "attention") + ["moe_router", "moe_preprocess"] * routed
    flags: Values = {
        "--cuda-graph-impl": {"none": None, "step": "full_iteration"}.get(
            graphs, "transformer_engine"
        ),
        "--cuda-graph-modules": graphs in ("router", "attention") and modules,
        **dict.fromkeys(("--cuda-graph-scope", "--enable-cuda-graph", "--external-cuda-graph")),
    }
    return flags | ({"--no-check-for-nan-in-loss-and-grad": True} if graphs == "step" else {})


def _numerics(setup: Setup) -> dict[str, Values]:
    dtype, options, narrow = setup.dtype, setup.options, setup.grad_dtype == "bf16"
    is_delayed = dtype == "fp8" and options.delayed_scaling
    precision = {
        "--bf16": dtype not in ("fp32", "fp16"),
        "--fp16": dtype == "fp16",
        "--fp8-format": dtype in RECIPES and ("hybrid" if dtype == "fp8" else "e4m3"),
        "--fp8-recipe": "delayed" if is_delayed else RECIPES.get(dtype),
        "--fp4-format": dtype == "nvfp4" and "e2m1",
    }
    gradients = {
        "--grad-reduce-in-bf16": narrow and dtype not in ("fp32", "fp16"),
        "--accumulate-allreduce-grads-in-fp32": not narrow and dtype == "fp16",
    }
    kept, moments = options.bf16_last_layers, options.bf16_moments and "bf16"
    return {
        "model.dtype": precision | gradients,
        "train.grad_dtype": gradients,
        "delayed_scaling": precision,
        "fused_experts": {SWITCHES["fused_experts"]: options.fused_experts},
        "bf16_moments": {"--exp-avg-dtype": moments, "--exp-avg-sq-dtype": moments},
        "expert_capacity": {
            SWITCHES["expert_capacity"]: options.expert_capacity,
            "--moe-expert-capacity-factor": options.expert_capacity and 1.0,
        },
        "bf16_last_layers": {
            "--first-last-layers-bf16": kept > 0,
            "--num-layers-at-start-in-bf16": 0 if kept else None,
            "--num-layers-at-end-in-bf16": kept or None,
        },
    }


def _training(setup: Setup, settings: Settings) -> Values:
    """A log has its own hyperparameters and data. A job's data is not in Megatron's format."""
    if settings.all:
        return {}
    train = setup.train
    betas = dict(zip(("--adam-beta1", "--adam-beta2"), train.get("betas", ()), strict=False))
    return {
        "--optimizer": train["optimizer"].replace("adamw", "adam"),
        **{flag: train.get(name) or None for name, flag in _HYPERPARAMETERS.items()},
        **({"--sgd-momentum": train.get("momentum", 0)} if train["optimizer"] == "sgd" else {}),
        "--clip-grad": train.get("clip_norm", 0),
        **betas,
        "--lr-decay-style": train["lr_decay"].replace("none", "constant"),
        "--eval-iters": 0,
        "--eval-interval": train["steps"],
        **_MOCK_DATA,
    }


def files(setup: Setup, settings: Settings, launch: Launch | None) -> dict[str, str]:
    entry = launch.entry if launch and launch.entry else plain("pretrain_gpt.py")
    purpose = "Megatron. Start it from Megatron-LM's folder."
    if launch is None:
        purpose += (
            "\n# It trains on mock data: replace --mock-data and the tokenizer with your own."
        )
    elif launch.dump:
        purpose += "\n# It was made from a list of arguments. Compare it with your own script."
    found, paths = {}, {}
    for tree in (each for each in settings.documents if each.prefix == "deepspeed:"):
        if isinstance(tree, Tree):
            found[_JSON] = tree.source.text
            paths["--deepspeed_config"] = beside_script(_JSON)
    return found | {
        SCRIPT: script(purpose, settings, torchrun(setup), [entry], flags_of(settings, **paths))
    }
