"""The file that nccl-tests writes with `-J`, as the run that its log would give."""

import re
from typing import Any

from piper.errors import InputError
from profiles.importers.findings import MAX_RANKS, MAX_SIZE
from profiles.importers.nccl_lines import TYPE_BYTES
from profiles.importers.nccl_rows import TEST_NAME, NcclTest, Row


def is_report(document: dict[str, Any]) -> bool:
    return "traceEvents" not in document and bool({"nccl_version", "results"} & document.keys())


def run_in(name: str, document: dict[str, Any]) -> NcclTest:
    """The file also holds the run's environment, of which nothing is kept."""
    results = document.get("results")
    if not isinstance(results, list) or not results:
        raise InputError(
            f"{name}: there are no usable rows: the test gave no results.{_errors(document)} "
            "Run it again, to its end."
        )
    run = NcclTest(line=1, name=_test_name(document))
    _add_devices(run, document.get("config"))
    for result in results:
        match result:
            case {"out_of_place": {"cpu_time": _}}:
                run.columns = ["cputime"]
            case _ if row := _row(result):
                run.rows.append(row)
            case _:
                run.broken_lines.append(1)
    return run


def _errors(document: dict[str, Any]) -> str:
    match document.get("errors"):
        case [str(error), *_] if error:
            return f" NCCL said: {error[:200]!r}."
    return ""


def _test_name(document: dict[str, Any]) -> str | None:
    match document.get("args"):
        case [str(program), *_] if named := TEST_NAME.search(re.split(r"[/\\]", program)[-1]):
            return named[1]
    return None


def _add_devices(run: NcclTest, config: Any) -> None:
    """Only the first device of each process is listed. Of a split test, the first group counts."""
    match config:
        case {"nthreads": int(threads), "ngpus": int(gpus), "devices": list(devices)} if (
            0 < threads * gpus * len(devices) <= min(MAX_RANKS, 2**20)
        ):
            for device in devices:
                match device:
                    case {"rank": int(rank), "hostname": str(host)} if not device.get("group"):
                        run.hosts |= dict.fromkeys(range(rank, rank + threads * gpus), host)
                        run.device_name = str(device.get("device_info", "")).strip()[:200]


def _row(result: Any) -> Row | None:
    match result:
        case {
            "size": int(size),
            "count": int(count),
            "type": str(type_),
            "out_of_place": {"time": time, "alg_bw": algbw, "bus_bw": busbw} as timed,
        } if type_ in TYPE_BYTES and all(map(_is_amount, (size, count, time, algbw, busbw))):
            root, in_place = str(result.get("root")).strip(), result.get("in_place")
            return Row(
                size,
                count * TYPE_BYTES[type_],
                str(result.get("redop") or "none"),
                int(root) if re.fullmatch(r"-?[0-9]{1,8}", root) else None,
                float(f"{time / 1e6:.12g}"),
                f"{algbw:.6f}",
                f"{busbw:.6f}",
                _check(timed),
                _check(in_place) if isinstance(in_place, dict) else None,
            )
    return None


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= MAX_SIZE


def _check(timed: dict[str, Any]) -> str:
    wrong = timed.get("nwrong")
    return f"{wrong:.0f}" if _is_amount(wrong) else "N/A"
