"""What `piper-profile import` does and reports."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from piper.cli import output
from piper.errors import several
from piper.job.tables import LOCAL
from piper.progress import note
from piper.text import facts, seconds_text
from profiles.files import SHIPPED, load_profile, save_profile
from profiles.importers.files import read_findings
from profiles.importers.findings import Findings, Hints, TimedTransfer, gpu_model
from profiles.importers.merge import Imported, merge
from profiles.local import LocalProfile

_DEFAULT_BASE = "h100"


def import_files(
    paths: Sequence[Path], base_name: str | None, out: Path | None, hints: Hints
) -> output.Report:
    stored = load_profile(base_name) if base_name not in (None, LOCAL) else None
    if stored:
        hints = dataclasses.replace(hints, device_name=stored.device.name)
    files = [read_findings(path, hints) for path in paths]
    base_name = base_name or _fitting_base(files)
    base = stored or (
        LocalProfile().covering([]) if base_name == LOCAL else load_profile(base_name)
    )
    result = merge(base, files)
    for remark in result.notes:
        note(f"note: {remark}.")
    if result.untimed:
        note(f"note: {', '.join(result.untimed)} were not timed, and keep {base_name}'s speed.")
    if out is not None:
        save_profile(result.profile.model_copy(update={"name": out.stem}), out)
    rows = {"base": base_name, **_rows(result), "written": str(out or "nothing; give --out FILE")}
    data = {"base": base_name, "out": out, **_data(result)}
    return output.Report(data, [f"Imported {several(len(files), 'file')}", facts(rows)])


def _fitting_base(files: Sequence[Findings]) -> str:
    if all(file.on_cpu for file in files):
        return LOCAL
    for file in files:
        if (model := gpu_model(file.device_name)) in SHIPPED:
            small = model == "a100" and "40GB" in file.device_name.upper()
            return "a100-40" if small else str(model)
    note(f"note: the files name no shipped GPU, so the base is {_DEFAULT_BASE}. See --base.")
    return _DEFAULT_BASE


def _data(result: Imported) -> dict[str, Any]:
    keys = ("op", "ranks", "nodes", "bytes", "seconds")
    return {
        "collectives": [{key: getattr(timed, key) for key in keys} for timed in result.transfers],
        "curves": [fit._asdict() for fit in result.fits],
        "notes": result.notes,
    }


def _rows(result: Imported) -> dict[str, str]:
    groups: dict[str, list[TimedTransfer]] = defaultdict(list)
    for timed in result.transfers:
        nodes = several(timed.nodes or 1, "node")
        groups[f"{timed.op}, {timed.ranks} ranks on {nodes}"].append(timed)
    rows = {}
    for group, transfers in groups.items():
        largest = max(transfers, key=lambda timed: (timed.bytes, -timed.seconds))
        rows[group] = (
            f"{len(transfers)} times, from {min(timed.bytes for timed in transfers):,} to "
            f"{largest.bytes:,} bytes, which take {seconds_text(largest.seconds)}"
        )
    for fit in result.fits:
        rows[f"{fit.kind}, {' and '.join(fit.dtypes)}"] = (
            f"{fit.samples} shapes; their mean error was {fit.error_before:.1%}, "
            f"and is {fit.error_after:.1%}"
        )
    return rows
