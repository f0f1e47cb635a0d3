"""Measured steps, from the results of `piper-run` and `piper-tune` or from the command line."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from piper.errors import InputError
from piper.files import VERSION, check_version
from piper.inputs.json_files import read_json
from tune.defaults import RESULT

_MAX_MIB = 256
_TIME = re.compile(r"\s*(\d+\.?\d*(?:e[+-]?\d{1,2})?|\.\d+)\s*(ms|s)?(?:$|[\s:]+|,(?!\d))")
_PAIR = re.compile(r"[\s,]*([\w-]+)\s*=\s*(\[[^\]]*\]|\{[^}]*\}|[^\s,]+)[\s,]*")
_LONGEST_TEXT = 4096


@dataclass(frozen=True)
class Measurement:
    """One step time. `fields` change the job's strategy or, if they are `whole`, replace it.

    The rest is what the source says of the job and the hardware, if anything.
    """

    where: str
    seconds: float
    fields: Mapping[str, Any]
    whole: bool = False
    global_batch: int | None = None
    seq_len: int | None = None
    model: str | None = None
    device: str | None = None


def from_text(text: str) -> Measurement:
    """Such as "1.31", or "840ms pp=2 schedule=zb_v global_batch=64"."""
    where = f"--step {text[:80]!r}"
    wrong = InputError(
        f"{where}: write a time in seconds or ms, then any KEY=VALUE, as in '1.31 pp=2 zero=1'."
    )
    time = _TIME.match(text)
    if not time or not float(time[1]) or len(text) > _LONGEST_TEXT:
        raise wrong
    if _PAIR.sub("", text[time.end() :]).strip():
        raise wrong
    pairs = _PAIR.findall(text, time.end())
    fields = {key.replace("-", "_"): _value(value) for key, value in pairs}
    samples = fields.pop("global_batch", None)
    if samples is not None and not _is_count(samples):
        raise InputError(f"{where}: global_batch must be a positive whole number.")
    seconds = float(time[1]) / (1000 if time[2] == "ms" else 1)
    return Measurement(where, seconds, fields, global_batch=samples)


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text.replace("'", '"'))
    except (ValueError, RecursionError):
        return text


def result_file(path: Path) -> Path:
    return path / RESULT if path.is_dir() else path


def from_result(path: Path) -> list[Measurement]:
    """What `--out` wrote, or `--json` printed."""
    data = _parsed(path)
    common = {"whole": True, "model": _text(data, "model"), "device": _text(data, "device")}
    match data:
        case {"candidates": list(candidates), "global_batch": samples} if _is_count(samples):
            found = [
                Measurement(f"{path}, candidate {at}", *timed, global_batch=samples, **common)
                for at, candidate in enumerate(candidates, 1)
                if (timed := _measured(candidate))
            ]
            if not found:
                raise InputError(
                    f"{path}: no candidate was run. Tune with --validate on the hardware itself."
                )
            return found
        case {"losses": _, "strategy": dict(fields), "step_seconds": seconds} if _is_time(seconds):
            samples = _whole(data.get("samples_per_second"), seconds)
            tokens = _whole(data.get("tokens_per_second"), seconds)
            length = tokens // samples if tokens and samples else None
            return [
                Measurement(
                    str(path), seconds, fields, global_batch=samples, seq_len=length, **common
                )
            ]
    raise InputError(
        f"{path}: this holds no measured step. Give the {RESULT} of piper-run or piper-tune."
    )


def _parsed(path: Path) -> dict[str, Any]:
    data = read_json(path, "result", _MAX_MIB)
    match data:
        case {"version": int(version)}:
            check_version(path, version, VERSION)
    return data if isinstance(data, dict) else {}


def _measured(candidate: Any) -> tuple[float, dict[str, Any]] | None:
    match candidate:
        case {"strategy": dict(fields), "measured": {"step_seconds": time}} if _is_time(time):
            return time, fields
    return None


def _text(data: Mapping[str, Any], key: str) -> Any:
    return data[key] if isinstance(data.get(key), str) else None


def _whole(rate: Any, seconds: float) -> int | None:
    return round(rate * seconds) if _is_time(rate) else None


def _is_time(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 1e15


def _is_count(value: Any) -> bool:
    return type(value) is int and 1 <= value <= 2**24
