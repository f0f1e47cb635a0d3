"""From the settings of DeepSpeed, accelerate, axolotl and the Trainer to a job."""

import contextlib
import json
import re

from piper.frameworks.common.reading import Reading
from piper.frameworks.common.writing import element_bytes
from piper.frameworks.formats.settings import label
from piper.frameworks.trainers.finding import ACCELERATE, AXOLOTL, DEEPSPEED, FSDP, JSON_KEYS
from piper.frameworks.trainers.lora import read_lora

HARMLESS = re.compile(
    r"^(--)?(\w+\.)?(fsdp_)?("
    r"(data|train_file|validation|test_data|val_set|eval|per_device_eval|do_|output|overwrite|log|sav|resume|"
    r"learning_rate|lr_|warmup|cosine|adam_|weight_decay|max_(grad|steps|train)|num_(train_)?epochs|seed|report|"
    r"wandb|run_name|hub_|push_|token|special_tokens|chat_template|trust_remote|cache_dir|preprocessing|"
    r"local_rank|ddp_timeout|remove_unused|train_on_inputs|strict|debug|model_type|tf32|pad_to|group_by|"
    r"compute_environment|machine_rank|main_|rdzv|same_network|tpu_|gpu_ids|num_(machines|processes)|config_file|"
    r"deepspeed_(multinode|hostfile)|zero3_|state_dict|auto_wrap|transformer_layer|cpu_ram|sync_module|use_orig|"
    r"steps_per_print|wall_clock|gradient_clipping|prescale|zero_(allow|force)|flops_prof|tensorboard|"
    r"loss_scale|initial_scale|hysteresis|min_loss|(stage3_)?gather_(fp)?16|flash_attention|sdp_attention|"
    r"gradient_checkpointing_kwargs|early_stopping|loss_watchdog|contiguous_gradients|reduce_scatter|allgather_partitions)"
    r")|^(scheduler|optimizer\.params)\.|pin_memory$"
)
ZERO = f"{DEEPSPEED}zero_optimization."
INLINE = f"{ACCELERATE}deepspeed_config."
MICROBATCH = (
    f"{DEEPSPEED}train_micro_batch_size_per_gpu",
    "--per_device_train_batch_size",
    f"{AXOLOTL}micro_batch_size",
)
ACCUMULATION = tuple(
    f"{where}gradient_accumulation_steps" for where in (DEEPSPEED, "--", AXOLOTL, INLINE)
)
GLOBAL_BATCH = f"{DEEPSPEED}train_batch_size"
REPLICA_BATCH = f"{AXOLOTL}batch_size"
SEQ_LEN = (
    "--max_length",
    "--max_seq_length",
    "--model_max_length",
    "--block_size",
    "--max_seq_len",
    "--cutoff_len",
    f"{AXOLOTL}sequence_len",
)
_MODEL = ("--model_name_or_path", "--model_name", "--model_id", f"{AXOLOTL}base_model")
_FSDP1 = {
    "1": "full_shard",
    "2": "shard_grad_op",
    "3": "no_shard",
    "4": "hybrid_shard",
    "5": "hybrid_shard_zero2",
}


def either(name: str) -> tuple[str, str]:
    """A setting that the Trainer and axolotl both have."""
    return f"--{name}", AXOLOTL + name


def fsdp_keys(name: str) -> list[str]:
    return [
        f"{ACCELERATE}fsdp_config.fsdp_{name}",
        *(f"{at}{p}{name}" for at in (f"{AXOLOTL}fsdp_config.", FSDP) for p in ("", "fsdp_")),
    ]


def size_keys(ours: str, axolotl: str) -> tuple[str, str]:
    return (
        f"{ACCELERATE}parallelism_config.parallelism_config_{ours}_size",
        f"{AXOLOTL}{axolotl}_size",
    )


def read(reading: Reading) -> None:
    settings = reading.settings
    kind = settings.text(f"{ACCELERATE}distributed_type", default="").upper()
    is_deepspeed = (
        bool(settings.first(*JSON_KEYS, f"{ACCELERATE}use_deepspeed")) or kind == "DEEPSPEED"
    )
    is_deepspeed = is_deepspeed or any(key.startswith(DEEPSPEED) for key in settings.all)
    reading.dialect = "deepspeed" if is_deepspeed else "fsdp"
    reading.put("train.framework", reading.dialect)
    if kind not in ("", "DEEPSPEED", "FSDP", "MULTI_GPU", "NO"):
        raise reading.error(
            f"Piper does not model distributed_type {kind:.40}.", f"{ACCELERATE}distributed_type"
        )
    _model(reading)
    _precision(reading)
    dp = _deepspeed(reading) if is_deepspeed else _fsdp(reading, kind)
    _batch(reading, dp)
    _recomputation(reading)
    dynamo = (
        settings.text(f"{ACCELERATE}dynamo_config.dynamo_backend", default="no").lower() != "no"
    )
    reading.put("strategy.compile", settings.on(*either("torch_compile")) or dynamo or None)
    key = settings.first(f"{DEEPSPEED}optimizer.type", "--optim", f"{AXOLOTL}optimizer")
    if not re.fullmatch(
        r"(fused|cpu)?adamw?(_(torch|hf|apex)(_fused)?)?",
        settings.text(key or "", default="adam").lower(),
    ):
        reading.skip(key, "priced as AdamW")
    if settings.text(*either("attn_implementation"), default="") == "eager":
        reading.skip(settings.first(*either("attn_implementation")), "priced as fused attention")
    reading.skip_the_rest(HARMLESS)


def _model(reading: Reading) -> None:
    settings, given = reading.settings, reading.given.keys
    read_lora(reading)
    if "model.name" not in given:
        if not (name := settings.text(*_MODEL, default=None, flag="--model")):
            lacks = ["--seq-len"] * (not settings.first(*SEQ_LEN))
            lacks += ["--devices"] * (
                not reading.launch.size.devices and not settings.first(f"{ACCELERATE}num_processes")
            )
            lacks += ["--global-batch"] * (not settings.first(*MICROBATCH, GLOBAL_BATCH))
            flags = [
                flag
                for flag in lacks
                if not any(key.endswith(flag[2:].replace("-", "_")) for key in given)
            ]
            raise reading.error(f"this names no model. Give {', '.join(['--model', *flags])}.")
        reading.put("model.name", name, *_MODEL)
        for pair in filter(None, settings.text("--config_overrides", default="").split(",")):
            key, _, value = pair.partition("=")
            with contextlib.suppress(ValueError):
                value = json.loads(value)
            reading.put(f"model.{re.sub(r'[^a-z0-9_]', '_', key)}", value, "--config_overrides")
    settings.used.update((*_MODEL, "--config_overrides"))
    if not reading.count("model.seq_len", *SEQ_LEN, default=None):
        reading.remarks.append(
            "It gives no length of a sample. For another than this, give --seq-len."
        )


def _precision(reading: Reading) -> None:
    settings = reading.settings
    mixed = settings.choice(
        f"{ACCELERATE}mixed_precision", among=("no", "bf16", "fp16", "fp8"), default=None
    )
    on = [
        dtype
        for dtype in ("fp8", "bf16", "fp16")
        if settings.on(
            f"{DEEPSPEED}{dtype}.enabled",
            f"{DEEPSPEED}{dtype.replace('bf', 'bfloat')}.enabled",
            *either(dtype),
        )
        or dtype == mixed
    ]
    is_open = [
        key
        for key, each in settings.all.items()
        if re.search("(bf|fp)16", key) and each.text == "auto"
    ]
    is_open += [""] * (
        mixed is None
        and any(document.prefix == ACCELERATE for document in settings.documents)
        and len(settings.documents) == 1
    )
    if not on and is_open and "model.dtype" not in reading.given.keys:
        on = ["fp16" if is_open[0] and not any("bf16" in key for key in is_open) else "bf16"]
        reading.remarks.append(
            f"It leaves the precision to the trainer, and {on[0]} is taken. For another, give "
            "--dtype."
        )
    reading.put("model.dtype", on[0] if on else "fp32")
    if settings.text(key := f"{DEEPSPEED}data_types.grad_accum_dtype", default="") == "fp32" and on:
        reading.put("train.grad_dtype", "fp32", key)


def _processes(reading: Reading) -> None:
    """accelerate's own file says how many it starts."""
    settings, size = reading.settings, reading.launch.size
    key = settings.first(f"{ACCELERATE}num_processes") or ""
    if key and size.devices and any(word.holes for word in settings.all[key].words):
        return
    if (count := settings.count(key, default=None, flag="--devices")) not in (None, size.devices):
        nodes = settings.count(f"{ACCELERATE}num_machines", default=1)
        reading.size = size._replace(devices=count, per_node=count // nodes or None)


def _deepspeed(reading: Reading) -> int:
    settings = reading.settings
    _processes(reading)
    tp = settings.count(
        f"{DEEPSPEED}tensor_parallel.autotp_size",
        size_keys("tp", "tensor_parallel")[1],
        default=1,
        least=0,
    )
    reading.put("strategy.tp", tp or 1, f"{DEEPSPEED}tensor_parallel.autotp_size")
    if settings.on(f"{DEEPSPEED}expert_parallel.enabled"):
        reading.count("strategy.ep", f"{DEEPSPEED}expert_parallel.autoep_size")
    has_json = any(document.prefix == DEEPSPEED for document in settings.documents)
    zero = settings.count(f"{ZERO}stage", f"{INLINE}zero_stage", default=None, least=0)
    zero = 0 if zero is None and has_json else zero
    zero = reading.put("strategy.zero", zero, f"{ZERO}stage")
    if zero is None:
        zero = reading.put("strategy.zero", reading.given.fills.get("strategy.zero"))
    if zero is None:
        raise reading.error(
            "DeepSpeed's JSON is not at hand. Start Piper where this is started, or give --zero.",
            settings.first(*JSON_KEYS),
        )
    shards = settings.count(f"{ZERO}mics_shard_size", default=-1, least=-1)
    if shards > 0 and zero == 3:
        reading.put("strategy.dp_shard", shards, f"{ZERO}mics_shard_size")
    dp = reading.replicas(multiple=max(shards, 1))
    if elements := settings.count(f"{ZERO}reduce_bucket_size", default=None):
        mib = elements * element_bytes(reading.keys["model.dtype"]) / 2**20
        reading.put("strategy.bucket_mib", mib, f"{ZERO}reduce_bucket_size")
    if settings.count(f"{ZERO}allgather_bucket_size", default=elements) != elements:
        reading.skip(f"{ZERO}allgather_bucket_size", "taken as reduce_bucket_size")
    where = settings.first(f"{ZERO}offload_optimizer.device", f"{INLINE}offload_optimizer_device")
    if where or settings.on(f"{ZERO}cpu_offload"):
        reading.put("strategy.offload", ["optimizer"], where or f"{ZERO}cpu_offload")
        reading.remarks.append(
            "Its optimizer on the CPU is priced as copying the state to the GPU and back."
        )
        if settings.text(where or "", default="cpu") != "cpu":
            reading.skip(where, "priced as main memory")
    reading.skip(
        settings.first(f"{ZERO}offload_param.device", f"{INLINE}offload_param_device"),
        "weights stay on the GPUs",
    )
    reading.keys["train.framework_options"] = {
        "overlap_reduce": settings.on(f"{ZERO}overlap_comm", default=zero == 3)
    }
    return dp


def _fsdp(reading: Reading, kind: str) -> int:
    settings = reading.settings
    _processes(reading)
    reading.count("strategy.tp", *size_keys("tp", "tensor_parallel"))
    if (
        reading.count(
            "strategy.cp",
            *size_keys("cp", "context_parallel"),
            f"{AXOLOTL}sequence_parallel_degree",
        )
        > 1
    ):
        usual = "alltoall" if settings.first(f"{AXOLOTL}base_model") else "allgather"
        exchange = settings.text(
            size_keys("cp", "")[0].replace("size", "comm_strategy"), default=usual
        )
        reading.put("strategy.cp_exchange", "ring" if exchange == "alltoall" else "all_gather")
    if any(document.prefix == FSDP for document in settings.documents):
        settings.used.add("--fsdp_config")
    words = [
        *settings.words(*fsdp_keys("sharding_strategy")),
        *settings.words(*fsdp_keys("reshard_after_forward")),
    ]
    how = " ".join(
        _FSDP1.get(word, word) for word in [*words, *settings.words(*either("fsdp"))]
    ).lower()
    is_sharded = kind == "FSDP" or (
        not kind
        and (
            how
            or settings.on(f"{ACCELERATE}use_fsdp")
            or any(key.startswith(f"{AXOLOTL}fsdp") for key in settings.all)
        )
    )
    is_fsdp2 = settings.count(*fsdp_keys("version"), f"{AXOLOTL}fsdp_version", default=1) > 1
    reading.facts["is_fsdp1_by_default"] = bool(is_sharded and not (is_fsdp2 or how or kind))
    is_divided = reading.keys["strategy.tp"] * reading.keys["strategy.cp"] > 1
    if is_sharded and not is_fsdp2 and (is_divided or re.search("true|false", how)):
        reading.faults.append("These settings need fsdp_version 2.")
    zero = reading.put("strategy.zero", 3 if is_sharded and "no_shard" not in how else 0)
    shards = settings.count(*size_keys("dp_shard", "dp_shard"), default=None)
    sets = settings.count(*size_keys("dp_replicate", "dp_replicate"), default=None)
    is_whole = bool(settings.first(size_keys("dp_shard", "")[0]) or (shards and sets))
    dp = reading.replicas(
        (shards or 1) * (sets or 1) if is_whole else None, (shards or 1) if (sets or 2) > 1 else 1
    )
    if "hybrid" in how:
        shards = reading.size.per_node or min(dp, 8)
    elif reading.is_resized and (sets == 1 or (is_whole and dp % (shards or 1))):
        shards = sets = None
    if zero and (shards := shards or (sets and dp // sets)) and shards < dp:
        reading.put("strategy.dp_shard", shards, *size_keys("dp_shard", "dp_shard"))
    if zero and re.search("false|shard_grad_op|zero2", how):
        reading.put("strategy.reshard", "microbatch", *fsdp_keys("reshard_after_forward"))
    if zero and (settings.on(*fsdp_keys("offload_params")) or "offload" in how):
        reading.put("strategy.offload", ["optimizer"], *fsdp_keys("offload_params"))
        reading.remarks.append(
            "FSDP's offloading also moves weights and gradients, which is not priced."
        )
    return dp


def _agreed(reading: Reading, keys: tuple[str, ...]) -> int | None:
    values = [value for key in keys if (value := reading.settings.count(key, default=None))]
    if len({*values}) > 1:
        reading.faults.append(f"{label(keys[0])} is both {values[0]} and {values[1]}.")
    return values[0] if values else None


def _batch(reading: Reading, dp: int) -> None:
    settings, given = reading.settings, {**reading.given.fills, **reading.given.keys}
    each, count = _agreed(reading, MICROBATCH), _agreed(reading, ACCUMULATION)
    stated = settings.count(GLOBAL_BATCH, default=None)
    if each and not count and (own := settings.count(REPLICA_BATCH, default=None)):
        count = max(own // each, 1)
    if each and count and stated and stated != each * count * dp and not reading.is_resized:
        reading.faults.append(f"train_batch_size = {stated} is not {each} × {count} × dp = {dp}.")
    is_open = any(settings.all[key].text == "auto" for key in ACCUMULATION if key in settings.all)
    is_open = is_open and not settings.first(*MICROBATCH[1:])  # whose trainer takes 1
    whole = each and (count or not is_open) and each * (count or 1) * dp
    if not (samples := given.get("train.global_batch") or stated or whole):
        raise reading.error(
            "this leaves the batch to the trainer. Give --global-batch and --microbatches."
        )
    if not each:
        count = (
            given.get("strategy.microbatches") or count or (1 if stated and not is_open else None)
        )
        each = max(1, samples // (dp * count)) if count else 1
        if not count:
            reading.remarks.append(
                "It gives no microbatch, so one has one sample. For more, give --microbatches."
            )
    reading.batch(samples, each, settings.first(*MICROBATCH))


def _recomputation(reading: Reading) -> None:
    settings = reading.settings
    keys = [*either("gradient_checkpointing"), *fsdp_keys("activation_checkpointing")]
    modes = [settings.all[key].text.lower() for key in keys if settings.first(key)]
    if any(mode.startswith("offload") or mode == "unsloth" for mode in modes):
        reading.skip(settings.first(*keys), "activations stay on the GPUs")
    is_full = any(mode not in ("false", "0", "no") for mode in modes)
    has_trainer = any(document.prefix in ("--", AXOLOTL) for document in settings.documents)
    mode = (
        "full"
        if is_full
        else "none"
        if has_trainer
        else reading.given.fills.get("strategy.recompute")
    )
    if reading.put("strategy.recompute", mode, *keys) is None and not modes:
        reading.remarks.append(
            "Only the training script can turn recomputation on, and none is taken. Else give "
            "--recompute full."
        )
