"""From a job to the settings of DeepSpeed, accelerate, axolotl and the Trainer."""

import json

import yaml

from piper.frameworks.common.reading import Launch
from piper.frameworks.common.writing import (
    VERSION,
    Setup,
    Wanted,
    beside_script,
    flags_of,
    script,
    torchrun,
)
from piper.frameworks.formats.marked import plain
from piper.frameworks.formats.settings import Settings, Values
from piper.frameworks.formats.trees import Tree, nested
from piper.frameworks.trainers.finding import ACCELERATE, AXOLOTL, DEEPSPEED, FSDP, JSON_KEYS
from piper.frameworks.trainers.lora import lora_values
from piper.frameworks.trainers.reading import (
    ACCUMULATION,
    GLOBAL_BATCH,
    INLINE,
    MICROBATCH,
    REPLICA_BATCH,
    SEQ_LEN,
    ZERO,
    fsdp_keys,
    size_keys,
)

_FILES = {
    DEEPSPEED: "deepspeed.json",
    ACCELERATE: "accelerate.yaml",
    AXOLOTL: "axolotl.yaml",
    FSDP: "fsdp.json",
}
_ONLY_IN_FSDP1 = (
    "sharding_strategy",
    "backward_prefetch",
    "backward_prefetch_policy",
    "forward_prefetch",
    "use_orig_params",
    "sync_module_states",
)


def _has(settings: Settings, prefix: str) -> bool:
    return any(document.prefix == prefix for document in settings.documents)


def _trainer(setup: Setup, settings: Settings) -> tuple[list[Values], dict[str, Values]]:
    """What the Trainer's flags or axolotl's file say, whichever shards the model."""
    strategy, is_axolotl = setup.strategy, _has(settings, AXOLOTL)
    at, full = AXOLOTL if is_axolotl else "--", setup.strategy.recompute == "full"
    batch: Values = {
        MICROBATCH[1 + is_axolotl]: setup.microbatch,
        f"{at}gradient_accumulation_steps": strategy.microbatches,
    }
    batch |= {ACCUMULATION[-1]: strategy.microbatches} if settings.first(ACCUMULATION[-1]) else {}
    batch |= {REPLICA_BATCH: None} if is_axolotl else {}
    recomputation: Values = {f"{at}gradient_checkpointing": full}
    recomputation |= {
        key: False for key in fsdp_keys("activation_checkpointing") if settings.on(key)
    }
    changes = ",".join(f"{key}={json.dumps(value)}" for key, value in setup.changes.items())
    model = (
        {f"{AXOLOTL}base_model": setup.model}
        if is_axolotl
        else {"--model_name_or_path": setup.model, "--config_overrides": changes or None}
    )
    job = {
        "model": model,
        "model.seq_len": {settings.first(*SEQ_LEN) or SEQ_LEN[-is_axolotl]: setup.seq_len},
        "model.dtype": {
            f"{at}{dtype}": setup.dtype.replace("fp8", "bf16") == dtype or None
            for dtype in ("bf16", "fp16")
        },
        "model.lora": lora_values(setup.lora, settings, at),
        "train": {
            "--max_steps": None if "epochs" in setup.train else setup.train["steps"],
            "--num_train_epochs": setup.train.get("epochs"),
            "--packing": setup.train.get("packing") or None,
            "--optim": "sgd" if setup.train["optimizer"] == "sgd" else None,
            "--learning_rate": setup.train["lr"],
        },
    }
    return [batch, recomputation, {f"{at}torch_compile": strategy.compile or None}], job


def wanted_of_deepspeed(setup: Setup, settings: Settings) -> Wanted:
    strategy, (layout, job) = setup.strategy, _trainer(setup, settings)
    away = "cpu" if strategy.offload else None
    batch = {
        GLOBAL_BATCH: setup.global_batch,
        MICROBATCH[0]: setup.microbatch,
        ACCUMULATION[0]: strategy.microbatches,
    }
    is_inline = settings.first(f"{INLINE}zero_stage")
    is_open = bool(settings.all) and not _has(settings, DEEPSPEED)
    layout += [
        {
            k: v
            for k, v in batch.items()
            if not is_open and not (k in settings.all and not settings.first(k))
        },
        {is_inline or f"{ZERO}stage": strategy.zero},
        {f"{INLINE}offload_optimizer_device": away or "none"}
        if is_inline
        else {f"{ZERO}offload_optimizer.device": away, f"{ZERO}cpu_offload": None},
        {
            key: "none"
            for key in (f"{ZERO}offload_param.device", f"{INLINE}offload_param_device")
            if settings.first(key) and not (away and strategy.zero == 3)
        },
        {f"{ZERO}overlap_comm": setup.options.overlap_reduce},
        {f"{ZERO}{kind}_bucket_size": setup.bucket_elements for kind in ("reduce", "allgather")},
        {f"{ZERO}mics_shard_size": strategy.dp_shard if strategy.zero == 3 else None},
        {f"{DEEPSPEED}tensor_parallel.autotp_size": strategy.tp if strategy.tp > 1 else None},
        {
            f"{DEEPSPEED}expert_parallel.{key}": value if strategy.ep > 1 else None
            for key, value in (("enabled", True), ("autoep_size", strategy.ep))
        },
    ]
    job["model.dtype"] |= {
        f"{DEEPSPEED}{dtype}.enabled": setup.dtype == dtype for dtype in ("bf16", "fp16")
    }
    is_wide = setup.grad_dtype == "fp32" and setup.dtype != "fp32"
    job["train.grad_dtype"] = {
        f"{DEEPSPEED}data_types.grad_accum_dtype": "fp32" if is_wide else None
    }
    job["train"] |= {
        f"{DEEPSPEED}gradient_clipping": setup.train.get("clip_norm", 0.0),
        "--max_grad_norm": setup.train.get("clip_norm", 0.0),
    }
    return Wanted(layout, job)


def wanted_of_fsdp(setup: Setup, settings: Settings) -> Wanted:
    s, (layout, job) = setup.strategy, _trainer(setup, settings)
    is_axolotl, is_sharded = _has(settings, AXOLOTL), s.zero == 3
    shards = (s.dp_shard or s.dp) if is_sharded else 1
    sizes = {
        size_keys("dp_shard", "dp_shard"): shards,
        size_keys("dp_replicate", "dp_replicate"): s.dp // shards,
        size_keys("tp", "tensor_parallel"): s.tp,
        size_keys("cp", "context_parallel"): s.cp,
    }
    is_flat = s.tp * s.cp == 1 and shards in (1, s.dp)
    is_stated = any(settings.first(keys[is_axolotl]) for keys in sizes)
    mesh: Values = {
        keys[is_axolotl]: size if is_stated or not is_flat else None for keys, size in sizes.items()
    }
    if s.cp > 1 and not is_axolotl:
        mesh[size_keys("cp", "")[0].replace("size", "comm_strategy")] = (
            "alltoall" if s.cp_exchange == "ring" else "allgather"
        )
    sharding: Values = {key: None for name in _ONLY_IN_FSDP1 for key in fsdp_keys(name)}
    sharding |= {"--fsdp": None, f"{AXOLOTL}fsdp": None}
    sharding[f"{AXOLOTL}fsdp_version" if is_axolotl else fsdp_keys("version")[0]] = (
        2 if is_sharded else None
    )
    own = {
        "reshard_after_forward": s.reshard == "pass",
        "offload_params": bool(s.offload),
        "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    }
    for name, value in own.items():
        sharding[settings.first(*fsdp_keys(name)) or fsdp_keys(name)[is_axolotl]] = (
            value if is_sharded else None
        )
    if not is_axolotl:
        sharding[f"{ACCELERATE}distributed_type"] = (
            "FSDP" if is_sharded else "MULTI_GPU" if s.devices > 1 else "NO"
        )
        job["model.dtype"] |= {
            f"{ACCELERATE}mixed_precision": setup.dtype.replace("fp32", "no"),
            f"{ACCELERATE}fp8_config.backend": "AO" if setup.dtype == "fp8" else None,
        }
        job["cluster.devices"] = {
            f"{ACCELERATE}num_processes": s.devices,
            f"{ACCELERATE}num_machines": setup.nodes,
        }
    elif not is_sharded:
        sharding |= {key: None for key in settings.all if key.startswith(f"{AXOLOTL}fsdp")}
    return Wanted([*layout, mesh, sharding], job)


def files(setup: Setup, settings: Settings, launch: Launch | None) -> dict[str, str]:
    found = {
        _FILES[each.prefix]: each.source.text
        for each in settings.documents
        if isinstance(each, Tree)
    }
    values = {key: each.value for key, each in settings.all.items()}
    for prefix, name in _FILES.items():
        if name not in found and (tables := nested(values, prefix)):
            heading = f"# Written by Piper (format version {VERSION}).\n"
            is_json = prefix == DEEPSPEED
            found[name] = (
                json.dumps(tables, indent=2) + "\n" if is_json else heading + yaml.safe_dump(tables)
            )
    has_json = _FILES[DEEPSPEED] in found
    flag = "--deepspeed_config" if "--deepspeed_config" in settings.all else "--deepspeed"
    paths = {flag: beside_script(_FILES[DEEPSPEED])} if has_json else {}
    paths |= {"--fsdp_config": beside_script(_FILES[FSDP])} if _FILES[FSDP] in found else {}
    entry = [launch.entry if launch and launch.entry else plain("train.py")]
    launcher, purpose = torchrun(setup), "a training script that takes the Trainer's flags."
    if _FILES[AXOLOTL] in found:
        launcher, entry, purpose = (
            f"{launcher} -m axolotl.cli.train",
            [beside_script(_FILES[AXOLOTL])],
            "axolotl.",
        )
    elif _FILES[ACCELERATE] in found:
        launcher = (
            f'accelerate launch --config_file "$HERE/{_FILES[ACCELERATE]}" --num_processes '
            f"{setup.strategy.devices} --num_machines {setup.nodes}"
        )
        if setup.nodes > 1:
            launcher += (
                ' \\\n    --machine_rank "${NODE_RANK:?}" --main_process_ip "${MASTER_ADDR:?}" '
                '--main_process_port "${MASTER_PORT:-29500}"'
            )
    is_deepspeed = has_json or settings.first(*JSON_KEYS, f"{INLINE}zero_stage")
    name = "deepspeed.sh" if is_deepspeed else "fsdp.sh"
    return found | {name: script(purpose, settings, launcher, entry, flags_of(settings, **paths))}
