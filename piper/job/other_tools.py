"""Keys that people know from other trainers, and what a job has for them."""

from collections.abc import Collection

# For each of our keys, its names in transformers, TRL, axolotl, DeepSpeed, Megatron and TorchTitan.
_NAMES = {
    "train.lr": "learning_rate max_lr peak_lr",
    "train.steps": "max_steps train_iters train_steps max_iters num_steps iterations total_steps",
    "train.epochs": "num_epochs num_train_epochs max_epochs",
    "train.packing": "sample_packing pack_sequences reset_position_ids reset_attention_mask",
    "train.log_to": "report_to log_with tensorboard_dir enable_tensorboard wandb_project",
    "train.global_batch": "global_batch_size train_batch_size batch_size batch",
    "train.clip_norm": "max_grad_norm gradient_clipping clip_grad grad_clip max_norm",
    "train.lr_decay": "lr_scheduler lr_scheduler_type lr_decay_style scheduler decay_type",
    "train.warmup_steps": "lr_warmup_iters warmup_iters num_warmup_steps warmup",
    "train.decay_until": "lr_decay_iters",
    "train.betas": "adam_beta1 adam_beta2 beta1 beta2",
    "train.eps": "adam_epsilon adam_eps",
    "train.optimizer": "optim",
    "train.data": "dataset datasets data_path dataset_path train_file data_files train_data",
    "train.text_key": "dataset_text_field text_column text_field",
    "train.eval_every": "eval_steps eval_interval",
    "train.eval_batches": "eval_iters",
    "train.checkpoint_every": "save_steps save_interval checkpoint_interval",
    "train.keep_checkpoints": "save_total_limit keep_latest_k",
    "model.name": "model_name_or_path model_name base_model",
    "model.seq_len": "seq_length sequence_len max_seq_length max_length block_size n_positions",
    "model.dtype": "bf16 torch_dtype precision mixed_precision fp8 fp8_recipe",
    "strategy.microbatches": "gradient_accumulation_steps grad_accum accumulate_grad_batches",
    "strategy.recompute": "gradient_checkpointing activation_checkpointing recompute_granularity",
    "strategy.zero": "zero_stage zero_optimization fsdp use_distributed_optimizer",
    "strategy.tp": "tensor_model_parallel_size tensor_parallel_size tensor_parallel_degree",
    "strategy.pp": "pipeline_model_parallel_size pipeline_parallel_size pipeline_parallel_degree",
    "strategy.ep": "expert_model_parallel_size expert_parallel_size expert_parallel_degree",
    "strategy.cp": "context_parallel_size context_parallel_degree",
    "strategy.cp_exchange": "cp_comm_type context_parallel_rotate_method",
    "strategy.etp": "expert_tensor_parallel_size expert_tensor_parallel_degree",
    "strategy.dp_shard": "data_parallel_shard_degree zero_hpz_partition_size",
    "strategy.offload": "offload_optimizer cpu_offload optimizer_cpu_offload cpu_offloading",
    "strategy.recompute_layers": "recompute_num_layers",
    "train.grad_dtype": "grad_reduce_in_bf16 grad_accum_dtype mixed_precision_reduce",
    "strategy.dp": "data_parallel_size data_parallel_degree",
    "strategy.compile": "torch_compile",
    "cluster.devices": "world_size num_gpus gpus num_processes",
    "cluster.devices_per_node": "nproc_per_node gpus_per_node",
}
# One size of a model under its names in a preset, in transformers and in Megatron.
SIZES = (
    "layers num_hidden_layers num_layers n_layer n_layers",
    "hidden hidden_size n_embd d_model dim",
    "heads num_attention_heads n_head n_heads",
    "kv_heads num_key_value_heads num_query_groups n_kv_heads",
    "ffn intermediate_size ffn_hidden_size",
    "vocab vocab_size",
    "experts num_experts num_local_experts n_routed_experts",
    "top_k num_experts_per_tok moe_router_topk",
    "tied_embeddings tie_word_embeddings",
    "mtp_layers mtp_num_layers num_nextn_predict_layers",
    "q_rank q_lora_rank",
    "kv_rank kv_lora_rank",
)
_ADVICE = {
    "micro_batch_size per_device_train_batch_size train_micro_batch_size_per_gpu": (
        "A microbatch has global_batch / (dp × microbatches) samples. Set those."
    ),
    "lora rank lora_r lora_rank lora_alpha lora_dropout lora_target_modules adapter use_peft": (
        "For LoRA, write [model.lora] with rank, alpha and targets, or give --lora-rank."
    ),
    "warmup_ratio lr_warmup_fraction": "Set warmup_steps under [train] to that share of steps.",
    "output_dir save out": "Give the folder with --out.",
    "resume resume_from_checkpoint load": "Give the checkpoint with --resume.",
    "fp16": 'Set dtype under [model]: "bf16" to train, or "fp16" only to simulate.',
    "logging_steps log_interval log_every": "Every step is logged, in metrics.jsonl. Remove it.",
}


def advice_on(key: str, known: Collection[str]) -> str | None:
    """`known` are the keys of the table in which `key` was found."""
    key = key.lower().replace("-", "_")
    for names in map(str.split, SIZES):
        for ours in (name for name in names if key in names and name in known):
            return f"This model calls it {ours}."
    for dotted in (dotted for dotted, names in _NAMES.items() if key in names.split()):
        table, ours = dotted.split(".")
        return f"Piper's key for that is {ours}, under [{table}]."
    return next((advice for names, advice in _ADVICE.items() if key in names.split()), None)


def lora_advice(key: str) -> str | None:
    """For a key of peft's `LoraConfig`."""
    names = {"r": "rank", "target_modules": "targets"}
    ours = names.get(bare := key.removeprefix("lora_"), bare)
    return (
        f"Piper's key for that is {ours}."
        if ours in ("rank", "alpha", "targets", "dropout")
        else None
    )
