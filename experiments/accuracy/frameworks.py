"""How the frameworks behind published runs differ from Piper. Nothing here is fitted."""

from dataclasses import dataclass, replace
from typing import Literal

# The constants. docs/accuracy.md gives their meanings.
Name = Literal[
    "matmul", "grouped_matmul", "memory", "unfused_attention", "attention_a100", "attention_later",
    "slowest_device", "optimizer", "host", "backward_host", "collective_host", "within_node",
    "across_nodes", "weight_gather", "interference",
]  # fmt: skip


@dataclass(frozen=True)
class Framework:
    """The defaults describe a typical framework, and serve any that is not listed."""

    name: str = "default"
    """Frameworks of one name share their constants."""
    fitted: tuple[Name, ...] = ()
    """Its own constants, eight at most. The others keep their defaults."""
    vocab: int = 50_257
    """For a run that does not give one."""
    ties_embeddings: bool = True
    """Whether a GPT-style model does, where a run does not say."""
    dropout: bool = True
    """GPT-style models drop attention weights and each branch's output."""
    overlaps_reduction: bool = True
    """Otherwise gradients are reduced in one piece, after the last backward pass."""
    fsdp: bool = False
    """ZeRO-2 also gathers weights for each microbatch, and gradients travel in 16 bits."""
    synchronous: bool = False
    """The host waits for the device before each pass of a microbatch."""
    fuses_accumulation: bool = True
    """A weight gradient is added to its sum by the matmul that makes it."""
    eager_loss: bool = False
    """Cross entropy is a series of element-wise kernels on fp32 logits."""


_MEGATRON = Framework(
    "megatron-lm",
    ("matmul", "memory", "unfused_attention", "within_node", "across_nodes"),
    overlaps_reduction=False,
    synchronous=True,
    eager_loss=True,
)
_CORE = replace(
    _MEGATRON,
    name="megatron-core",
    fitted=("matmul", "grouped_matmul", "memory", "attention_later", "host", "within_node",
            "across_nodes", "optimizer"),
    synchronous=False,
)  # fmt: skip

FRAMEWORKS = {
    "megatron-lm": _MEGATRON,
    "megatron-lm-zb": replace(
        _MEGATRON,
        name="megatron-lm-zb",
        fitted=("matmul", "memory", "across_nodes", "optimizer"),
        vocab=32_000,  # The parameter counts that its models are named by imply this.
        ties_embeddings=False,
    ),
    "megatron-deepspeed": replace(
        _MEGATRON,
        name="megatron-deepspeed",
        fitted=("matmul", "memory", "slowest_device", "optimizer", "host", "backward_host",
                "collective_host", "weight_gather"),
        fuses_accumulation=False,
    ),
    "megatron-core": _CORE,
    "nemo": _CORE,  # It trains with Megatron Core.
    "composer-fsdp": Framework(
        "composer-fsdp",
        ("matmul", "memory", "attention_a100", "attention_later", "slowest_device", "across_nodes",
         "interference"),
        dropout=False,
        fsdp=True,
    ),
    "nemo-automodel": Framework(
        "nemo-automodel", ("matmul", "memory", "across_nodes"), fsdp=True, fuses_accumulation=False
    ),
}  # fmt: skip


def framework_of(name: str) -> Framework:
    return FRAMEWORKS.get(name, Framework())
