"""The job's keys that are also flags."""

import enum
import inspect
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from piper.errors import InputError
from piper.inputs.places import flag_of
from piper.schedules.strategy import Strategy

_PANELS = {"model": "Job", "cluster": "Job", "train": "Job", "strategy": "Strategy"}


class Launcher(enum.StrEnum):
    RAY = "ray"
    SPAWN = "spawn"
    TORCHRUN = "torchrun"


class DeviceKind(enum.StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


DeviceOption = Annotated[
    DeviceKind | None, typer.Option(help="By default the GPUs, if there are any.")
]


@dataclass(frozen=True)
class Flag:
    """A flag that takes the place of the job file's dotted `key`."""

    key: str
    kind: Any
    help: str

    @property
    def name(self) -> str:
        return f"flag_{self.key.replace('.', '_')}"

    def parameter(self) -> inspect.Parameter:
        panel = _PANELS[self.key.partition(".")[0]]
        option = typer.Option(
            flag_of(self.key), help=self.help, show_default=False, rich_help_panel=panel
        )
        return keyword(self.name, Annotated[self.kind | None, option], None)


def option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def numbers(flag: str, text: str | None) -> list[int]:
    words = [] if text is None else text.replace(",", " ").split() or [""]
    try:
        if any(len(word) == 3 and word.startswith("0") for word in words):  # as in 1,024
            raise ValueError
        return [*map(int, words)]
    except ValueError:
        raise InputError(f"{flag} takes numbers such as 64,128,1024, not {text!r}.") from None


def keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, annotation=annotation, default=default)


JOB_FLAGS = (
    Flag("model.name", str, "A preset, a Hugging Face id, folder or config, or file.py:function."),
    Flag("model.seq_len", int, "Tokens in a sample."),
    Flag(
        "model.dtype",
        str,
        "fp32, fp64; on fp32 master weights bf16, fp16, fp8, fp8_row, fp8_block, mxfp8 or nvfp4.",
    ),
    Flag("model.lora.rank", int, "Train LoRA adapters of this rank, and freeze the rest."),
    Flag(
        "cluster.profile", str, "local (the default), a GPU such as h100, gb200 or l40s, or a file."
    ),
    Flag("cluster.devices", int, "Devices in all."),
    Flag("cluster.devices_per_node", int, "Devices in one node."),
    Flag("cluster.memory_gib", float, "Memory of one device."),
    Flag("cluster.inter_node_gbps", float, "Gbit/s over all NICs of one node."),
    Flag("cluster.fabric", str, "infiniband (the default), roce, efa, ethernet or omni-path."),
    Flag("cluster.oversubscription", float, "Of the network between nodes: 4 for 4:1."),
    Flag("cluster.nvlink_domain", int, "Devices that NVLink joins, such as the 72 of a rack."),
    Flag("cluster.intra_node_gbps", float, "Gbit/s of a device's NVLink or PCIe link, one way."),
    Flag("cluster.devices_per_link", int, "PCIe cards that share one link."),
    Flag("cluster.host_memory_gib", float, "Main memory of one node, for offloading."),
    Flag("train.framework", str, "Predict for megatron, torchtitan, deepspeed, fsdp or another."),
    Flag("train.framework_options", str, "Its switches, such as overlap_tp,cuda_graphs=step."),
    Flag("train.grad_dtype", str, "fp32, or bf16 to add up and reduce gradients in that."),
    Flag(
        "train.expert_load", float, "Rows of the busiest device's experts, over their even share."
    ),
    Flag("train.global_batch", int, "Samples in a step, over all devices."),
    Flag(
        "train.data", str, "Files of text, conversations or tokens; a data set; file.py:function."
    ),
)
STRATEGY_FLAGS = tuple(
    Flag(f"strategy.{name}", declared.flag, declared.help)
    for name, declared in Strategy.declarations().items()
    if declared.flag
)
RUN_FLAGS = (
    Flag("train.steps", int, "The step to train up to."),
    Flag("train.epochs", float, "Passes over the data, in place of steps."),
    Flag("train.log_to", str, "tensorboard, wandb, or both with a comma."),
    Flag(
        "train.export_dtype", str, "The type of the weights that are written: fp32, bf16 or fp16."
    ),
    Flag("model.lora.merge", bool, "Write the model with its LoRA adapter merged into it."),
    Flag("train.lr", float, "The learning rate."),
    Flag("train.checkpoint_every", int, "Steps between checkpoints."),
    Flag("train.timeout", float, "Seconds that a step may take."),
)
