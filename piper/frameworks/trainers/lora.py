"""LoRA in the settings of TRL, axolotl, LLaMA-Factory and LLaVA."""

from collections.abc import Mapping
from typing import Any

from piper.frameworks.common.reading import Reading
from piper.frameworks.formats.settings import Settings, Values, label
from piper.frameworks.trainers.finding import AXOLOTL

_ON = ("true", "1", "yes", "lora", "")
_OFF = ("false", "full", "0", "no")
_SWITCHES = ("adapter", "use_peft", "use_lora", "lora_enable", "finetuning_type")
_UNREAD = (
    "load_in_4bit", "load_in_8bit", "bits", "quantization_bit", "unfrozen_parameters",
    "lora_modules_to_save",
)  # fmt: skip
_RANK, _ALPHA, _DROPOUT = ("lora_r", "lora_rank"), ("lora_alpha",), ("lora_dropout",)
_TARGETS = ("lora_target_modules", "lora_target")
_ALL = ("all", "all-linear")


def read_lora(reading: Reading) -> None:
    settings = reading.settings
    for key in filter(settings.first, _keys(_UNREAD)):
        if settings.all[key].text.lower() not in (*_OFF, "16", "32"):
            raise _unknown(reading, key)
    switches = [*filter(settings.first, _keys(_SWITCHES))]
    on = [key for key in switches if settings.all[key].text.lower() not in _OFF]
    for key in (key for key in on if settings.all[key].text.lower() not in _ON):
        raise _unknown(reading, key)
    rank = settings.count(*_keys(_RANK), default=None, least=0, flag="--lora-rank")
    targets = " ".join(settings.words(*_keys(_TARGETS))).replace(",", " ").split()
    found = {
        "rank": rank,
        "alpha": settings.number(*_keys(_ALPHA), default=None),
        "dropout": settings.number(*_keys(_DROPOUT), default=None),
        "targets": targets if targets and targets[0] not in _ALL else None,
    }
    is_all = settings.on(*_keys(["lora_target_linear"]))
    # A rank alone turns LoRA on only in a script that has no switch for it.
    if not (on if switches else rank):
        return
    table = {k: v for k, v in found.items() if v is not None and not (is_all and k == "targets")}
    table |= reading.given.keys.get("model.lora", {})
    reading.put("model.lora", table, *on, *_keys(_RANK))
    reading.keys["model.lora"] = table
    if "rank" not in table:
        raise reading.error("this does not say LoRA's rank. Give --lora-rank.", on[0])
    if not (targets or is_all or "targets" in table):
        reading.remarks.append("It names no layers for LoRA, and all linear layers are taken.")


def lora_values(lora: Mapping[str, Any] | None, settings: Settings, at: str) -> Values:
    """With the flags of TRL, unless the user's own settings have other names."""
    if lora is None:
        return {}

    def own(names: tuple[str, ...]) -> str:
        return settings.first(*_keys(names)) or at + names[0]

    targets = lora.get("targets", "all-linear")
    targets = [targets] if isinstance(targets, str) else targets
    values = {own(_RANK): lora["rank"]}
    if settings.all.keys() & _keys((*_SWITCHES, *_RANK)):
        switches = (key for key in _keys(_SWITCHES) if key in settings.all)
        return values | {key: "lora" if key.endswith(("r", "type")) else True for key in switches}
    values |= {own(_ALPHA): lora.get("alpha", 2 * lora["rank"]), own(_DROPOUT): lora["dropout"]}
    if at != AXOLOTL:
        return values | {"--use_peft": True, own(_TARGETS): targets}
    where = {f"{at}lora_target_linear": True} if targets[0] in _ALL else {own(_TARGETS): targets}
    return values | {f"{at}adapter": "lora", **where}


def _keys(names: Any) -> list[str]:
    return [prefix + name for name in names for prefix in ("--", AXOLOTL)]


def _unknown(reading: Reading, key: str) -> Exception:
    return reading.error(
        f"with {label(key)}, weights are quantised, or others than LoRA's are chosen for training. "
        "Piper cannot read that from here. Remove it to plan without.",
        key,
    )
