"""Reading nccl-tests logs, and working out the operation and ranks of those that do not say."""

import math
import re
from pathlib import Path

from piper.errors import InputError
from profiles.importers.findings import (
    MAX_RANKS,
    MAX_SECONDS,
    MIN_SECONDS,
    Findings,
    Hints,
    TimedTransfer,
    operation,
)
from profiles.importers.nccl_lines import LINE_END, lines_in
from profiles.importers.nccl_rows import NcclTest, Row, runs_in

_ANY_RANKS = range(2, MAX_RANKS + 1)
_NO_RANKS = range(0)
_FAILURE = re.compile(
    r"NCCL WARN|Test \w+ failure|\berror\b|Segmentation|Invalid number of GPUs|out of memory"
    r"|not found|No such file|timed out|non-zero (status|exit)|\bKilled\b",
    re.IGNORECASE,
)
_WRONG_COUNT = re.compile(r"[1-9]\d*|[1-9](\.\d+)?e\+(0[6-9]|[1-9]\d)")
# Old versions have a column called error.
_ROUTINE = re.compile(r"busbw|^\s*error\s*$")


class _UnusableError(Exception):
    """A test holds nothing for a profile, though others in its log may."""


def read(name: str, text: str, hints: Hints) -> Findings:
    return findings_of(name, runs_in(text), hints, text)


def findings_of(name: str, runs: list[NcclTest], hints: Hints, text: str = "") -> Findings:
    """What `runs` timed. If that is nothing, the error says why, with any failure in `text`."""
    findings = Findings(name)
    for run in runs:
        try:
            _add(findings, run, hints)
        except _UnusableError as reason:
            findings.notes.append(f"the table at line {run.line} {reason}")
    if not findings.transfers:
        raise InputError(f"{name}: there are no usable rows: {_why_empty(findings, text)}")
    return findings


def _why_empty(findings: Findings, text: str) -> str:
    reasons = "; ".join(findings.notes[:3]) or "it has no table of size, time, algbw and busbw"
    for number, line in lines_in(text):
        if _FAILURE.search(line[:1000]) and not _ROUTINE.search(line):
            whole = LINE_END.split(text)[number - 1]  # its label names the host
            said = "".join(filter(str.isprintable, whole.strip()[:200]))
            return f"{reasons}. The run failed at line {number}: {said}"
    if findings.notes or "nThread" in text:
        return f"{reasons}. Run the test again, to its end and on two ranks or more."
    return f"{reasons}. Give an nccl-tests log, a PyTorch profiler trace or a CSV table."


def _add(findings: Findings, run: NcclTest, hints: Hints) -> None:
    if run.name and not operation(run.name):
        raise _UnusableError(f"times {run.name}, which plans do not use")
    rows = _usable_rows(run, findings)
    where = f"{findings.name}, line {run.line}"
    fitting = _fitting_ranks(run, rows)
    op = _operation(run, fitting, hints, findings, where)
    ranks = _ranks(run, fitting.get(op, _NO_RANKS), hints, where)
    nodes = len(set(run.hosts.values())) if len(run.hosts) == ranks else hints.nodes
    if ranks not in (len(run.hosts), hints.ranks):
        findings.notes.append(f"line {run.line}: the sizes and bus bandwidth imply {ranks} ranks")
    findings.transfers += [TimedTransfer(op, ranks, row.bytes, row.seconds, nodes) for row in rows]
    findings.device_name = findings.device_name or run.device_name


def _usable_rows(run: NcclTest, findings: Findings) -> list[Row]:
    if "cputime" in run.columns:
        raise _UnusableError("has the host's launch times (-C 1), not those of the transfers")
    if not run.rows:
        raise _UnusableError("has no whole row" if run.broken_lines else "ends after its header")
    if any(row.root not in (None, -1) for row in run.rows) and not run.name:
        raise _UnusableError("times an operation with a root, which plans do not use")
    sized = [row for row in run.rows if row.bytes and MIN_SECONDS <= row.seconds <= MAX_SECONDS]
    if not sized:
        raise _UnusableError("has only rows of zero bytes or zero time")
    moved = any(float(row.algbw) > 0.1 for row in sized)
    idle_bus = moved and not any(float(row.busbw) for row in sized)
    if idle_bus or (len(run.hosts) == 1 and run.name == "sendrecv"):
        raise _UnusableError("ran on one rank, so nothing was sent")
    # Old versions print the largest error there, as in 2e-07, and new ones a count.
    right = [row for row in sized if not _WRONG_COUNT.fullmatch(row.check)]
    if not right:
        raise _UnusableError("reports wrong values in every row")
    if len(right) < len(sized):
        findings.notes.append(f"left out {len(sized) - len(right)} rows that report wrong values")
    if run.broken_lines:
        count, first = len(run.broken_lines), run.broken_lines[0]
        findings.notes.append(f"left out {count} cut or garbled rows, the first at line {first}")
    return right


def _fitting_ranks(run: NcclTest, rows: list[Row]) -> dict[str, range]:
    """The operations that could have printed `rows`, each with the rank counts that fit."""
    low, high = _bus_factor(rows)
    # These three print the count of one rank's part.
    parts = {row.bytes / row.count_bytes for row in rows if row.count_bytes}
    pieces = parts.pop() if len(parts) == 1 else 0
    by_bus = _ranks_with_share(low, high)
    parted = by_bus if pieces == 0 else _NO_RANKS
    if pieces == int(pieces) and int(pieces) in by_bus:
        parted = range(int(pieces), int(pieces) + 1)
    whole = pieces in (0, 1)
    reduces = any(row.redop not in (None, "none") for row in rows)
    # Only all-to-all and sendrecv leave their in-place results unchecked.
    checks = {
        (row.check != "N/A", row.in_place_check != "N/A") for row in rows if row.in_place_check
    }
    exchanges, gathers = (True, True) not in checks, (True, False) not in checks
    if "error" in run.columns and not reduces:  # old versions give all-gather no redop column
        exchanges, gathers = exchanges and "redop" in run.columns, "redop" not in run.columns
    fitting = {
        "all_reduce": (reduces and whole and gathers) and _ranks_with_share(low / 2, high / 2),
        "reduce_scatter": reduces and parted,
        "all_gather": (not reduces and gathers) and parted,
        "all_to_all": (not reduces and exchanges) and parted,
        "sendrecv": (whole and exchanges and low <= 1 <= high) and _ANY_RANKS,
    }
    return {op: ranks for op, ranks in fitting.items() if ranks}


def _bus_factor(rows: list[Row]) -> tuple[float, float]:
    """Bounds on busbw / algbw, from the rounding of the row that gives it best."""
    row = max(rows, key=lambda row: float(row.algbw))
    (bus, bus_error), (alg, alg_error) = (
        (float(text), 0.51 * 10.0 ** -len(text.partition(".")[2]))
        for text in (row.busbw, row.algbw)
    )
    high = (bus + bus_error) / (alg - alg_error) if alg > alg_error else math.inf
    return (bus - bus_error) / (alg + alg_error), high


def _ranks_with_share(low: float, high: float) -> range:
    """The n for which (n - 1) / n lies between `low` and `high`."""
    if low >= 1:
        return _NO_RANKS
    most = min(MAX_RANKS, math.floor(1 / (1 - high))) if high < 1 else MAX_RANKS
    return range(max(2, math.ceil(1 / (1 - low))), most + 1)


def _operation(
    run: NcclTest, fitting: dict[str, range], hints: Hints, findings: Findings, where: str
) -> str:
    if run.name and (named := operation(run.name)):
        return named
    if (mentioned := operation(run.mentioned or "")) in fitting:
        return str(mentioned)
    given = operation(hints.op or "")
    given = "sendrecv" if given == "p2p" else given
    if given and (given in fitting or not fitting):
        return given
    if given:
        raise InputError(
            f"{where}: this table is of {' or '.join(fitting)} by its columns and bus bandwidth, "
            f"not of {given}. Correct --op, or import the file on its own."
        )
    choices = [op for op, ranks in fitting.items() if len(run.hosts) in ranks] or list(fitting)
    basis = "columns and bus bandwidth"
    if len(choices) > 1:
        spelt = re.sub(r"[\s_-]", "", Path(findings.name).name.lower())
        choices = [op for op in choices if op.replace("_", "") in spelt] or choices
        basis = "columns and file name"
    if len(choices) != 1:
        could = f", and it could be {' or '.join(choices)}" if choices else ""
        raise InputError(f"{where}: the table does not name its operation{could}. Give --op.")
    findings.notes.append(f"line {run.line}: the {basis} imply {choices[0]}")
    return choices[0]


def _ranks(run: NcclTest, fitting: range, hints: Hints, where: str) -> int:
    listed = len(run.hosts)
    # A pasted list of devices is often cut short.
    if listed >= 2 and (not fitting or listed >= fitting[0]):
        return listed
    span = " to ".join(map(str, dict.fromkeys((*fitting[:1], *fitting[-1:]))))
    if hints.ranks and fitting and hints.ranks not in fitting:
        raise InputError(
            f"{where}: the table's bus bandwidth is that of {span} ranks, not {hints.ranks}. "
            "Correct --ranks, or import the file on its own."
        )
    if hints.ranks or len(fitting) == 1:
        return hints.ranks or fitting[0]
    could = f", and its bus bandwidth fits {span}" if fitting and fitting[-1] < MAX_RANKS else ""
    raise InputError(f"{where}: the log does not list its ranks{could}. Give --ranks.")
