"""Whether this machine has the memory and the disk for a run, found out before it starts."""

import shutil
from pathlib import Path

from piper.capture.subject import Subject
from piper.errors import InputError
from piper.ir.analysis.memory import host_peak_bytes, peak_bytes
from piper.ir.kernels.precision import RECIPES, Recipe
from piper.ir.plan import Program
from piper.machine import gpu_count, host_memory_bytes
from piper.text import bytes_text
from piper.training.storage.adapters import adapter_of
from piper.training.storage.export import SHARD_BYTES


def check_memory(subject: Subject, program: Program, optimizer_states: int, on_gpus: bool) -> None:
    """The driver holds real weights or a file's worth, CPU ranks their plans' peaks, and the ranks
    on this machine what they offload."""
    check_runnable(program.recipe)
    real = sum(weight.nbytes for weight in subject.module.parameters() if not weight.is_meta)
    needed = max(real, min(weight_bytes(subject), SHARD_BYTES))
    for plan in program.plans:
        held = host_peak_bytes(plan, optimizer_states=optimizer_states)
        if not on_gpus:
            held += peak_bytes(plan, optimizer_states=optimizer_states)
        needed += held * len(plan.devices) * (not on_gpus or program.devices <= gpu_count())
    if needed > (total := host_memory_bytes()):
        raise InputError(
            f"the job needs {bytes_text(needed)} of main memory, but this machine has "
            f"{bytes_text(total)}. Use a smaller model or seq_len, more microbatches, zero or "
            "recompute, or predict the job with piper-sim."
        )


def check_runnable(recipe: Recipe | None) -> None:
    if recipe and not recipe.runs:
        runs = " or ".join(name for name, other in RECIPES.items() if other.runs)
        raise InputError(
            f"Piper's workers have no kernels for {recipe}, so it can be simulated but not "
            f"trained. Train in {runs}, or in bf16."
        )


def check_space(folder: Path, subject: Subject, merges: bool) -> None:
    needed, module = weight_bytes(subject), subject.module
    if adapter_of(module) and not merges:
        needed = sum(weight.nbytes for weight in module.parameters() if weight.requires_grad)
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"The weights take {bytes_text(needed)}, but {folder} has {bytes_text(free)} free. "
            "Make room, or give --out another folder."
        )


def weight_bytes(subject: Subject) -> int:
    return sum(weight.nbytes for weight in subject.module.parameters())
