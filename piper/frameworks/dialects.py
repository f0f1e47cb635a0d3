"""Each framework's releases that are configured alike, with their rules and their writers."""

from collections.abc import Callable
from typing import NamedTuple

from piper.frameworks.catalogue import FRAMEWORKS
from piper.frameworks.common.reading import Launch
from piper.frameworks.common.rules import Rules, schedules
from piper.frameworks.common.writing import Setup, Wanted
from piper.frameworks.formats.settings import Settings
from piper.frameworks.megatron import rules as megatron_rules
from piper.frameworks.megatron import writing as megatron
from piper.frameworks.torchtitan import rules as torchtitan_rules
from piper.frameworks.torchtitan import writing as torchtitan
from piper.frameworks.trainers import rules as trainer_rules
from piper.frameworks.trainers import writing as trainers


class Dialect(NamedTuple):
    """`wanted` is given the user's own settings, and `files` those with the changes made. One that
    `needs_file` is written only from the user's own."""

    framework: str
    rules: Rules
    wanted: Callable[[Setup, Settings], Wanted]
    files: Callable[[Setup, Settings, Launch | None], dict[str, str]]
    needs_file: bool = False


DIALECTS = {
    "megatron": Dialect("megatron", megatron_rules.MEGATRON, megatron.wanted, megatron.files),
    "megatron-lm": Dialect(
        "megatron-lm", megatron_rules.MEGATRON_LM, megatron.wanted_of_old, megatron.files, True
    ),
    "megatron-deepspeed": Dialect(
        "megatron-deepspeed",
        megatron_rules.MEGATRON_DEEPSPEED,
        megatron.wanted_of_old,
        megatron.files,
        True,
    ),
    "torchtitan": Dialect(
        "torchtitan", torchtitan_rules.TORCHTITAN, torchtitan.wanted, torchtitan.files
    ),
    "torchtitan-toml": Dialect(
        "torchtitan", torchtitan_rules.TORCHTITAN_TOML, torchtitan.wanted_as_toml, torchtitan.files
    ),
    "deepspeed": Dialect(
        "deepspeed", trainer_rules.DEEPSPEED, trainers.wanted_of_deepspeed, trainers.files
    ),
    "fsdp": Dialect("fsdp", trainer_rules.FSDP, trainers.wanted_of_fsdp, trainers.files),
}


def unsaid(framework: str, lora: bool, optimizer: str, epochs: bool, packing: bool) -> str:
    """What of a job the framework's launch has no setting for, and what to do instead."""
    is_trainer = framework in ("deepspeed", "fsdp")
    others = ("sgd",) if is_trainer else ("sgd", "muon") if "megatron" in framework else ()
    if lora and not is_trainer:
        return "LoRA. Remove that, or choose --framework fsdp or deepspeed"
    if optimizer not in ("adam", "adamw", *others):
        return f"the optimizer {optimizer}. Choose adamw"
    if packing and not is_trainer:
        return "packing. Remove that, since its own loader joins the documents"
    return "epochs. Give steps or tokens instead" if epochs and not is_trainer else ""


def dialects_of(framework: str) -> list[Dialect]:
    """Those that can be written without a file of the user's, the latest first."""
    return [
        each for each in DIALECTS.values() if each.framework == framework and not each.needs_file
    ]


def rules_without_dialect(framework: str) -> Rules | None:
    """Of a framework that is only simulated, we know the schedules at most."""
    if framework in FRAMEWORKS and FRAMEWORKS[framework].family == "megatron":
        return megatron_rules.MEGATRON
    names = FRAMEWORKS[framework].schedules if framework in FRAMEWORKS else None
    return Rules(framework, (schedules(*names),), kept=()) if names else None
