"""The tests in an nccl-tests log: their headings, and the rows of their tables."""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from profiles.importers.nccl_lines import TYPE_BYTES, from_row_start, lines_in

_DEVICE = re.compile(
    r"#\s*Rank\s+(\d{1,8})\s+(?:Group\s+(\d{1,8})\s+)?Pid\s+\d+\s+on\s+(\S+)\s+device\s+\d+(.*)"
)
TEST_NAME = re.compile(r"(?<![a-z_])([a-z_]{1,20})_perf(?![a-z])")
_DECIMAL = re.compile(r"[0-9]{1,12}\.[0-9]{1,9}")
_NUMBER = re.compile(r"[0-9]{1,12}(\.[0-9]{1,9})?(e[+-]?[0-9]{1,2})?")


class Row(NamedTuple):
    """The out-of-place half of a row. The bandwidths are kept as printed, for their precision."""

    bytes: int
    count_bytes: int
    redop: str | None
    root: int | None
    seconds: float
    algbw: str
    busbw: str
    check: str
    in_place_check: str | None


@dataclass
class NcclTest:
    """One test. It calls itself `name`, and a command line before it calls it `mentioned`."""

    line: int = 0
    name: str | None = None
    mentioned: str | None = None
    hosts: dict[int, str] = field(default_factory=dict)
    device_name: str = ""
    columns: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    broken_lines: list[int] = field(default_factory=list)
    ended: bool = False


def runs_in(text: str) -> list[NcclTest]:
    """The log's tests that got as far as a table."""
    runs = [NcclTest()]
    started: list[str] = []
    for number, line in lines_in(text):
        words = line.split()
        if cells := from_row_start(words):
            started = []
        elif started and words and _NUMBER.fullmatch(words[0]):
            # The rest of a row that another message broke in two.
            cells = started + words
            runs[-1].broken_lines.pop()
        else:
            if _read_heading(runs, line, words, number):
                started = []
            continue
        if runs[-1].ended:
            runs.append(NcclTest())
        run, row = runs[-1], _row(cells, runs[-1].columns)
        if row and started and not _adds_up(row):
            row = None
        run.line = run.line or number
        if row:
            run.rows.append(row)
        else:
            run.broken_lines.append(number)
        started = [] if row else cells[:20]
    return [run for run in runs if run.line]


def _read_heading(runs: list[NcclTest], line: str, words: list[str], number: int) -> bool:
    """Note what `line` says of the coming table, if anything."""
    header = {"size", "algbw", "busbw"} <= set(words)
    device = _DEVICE.search(line)
    named = TEST_NAME.search(line) if "_perf" in line and "concluded" not in line else None
    if "Avg bus bandwidth" in line:
        runs[-1].ended = bool(runs[-1].line)
        return True
    starts = "test starting" in line or "nThread" in line
    if not (header or device or starts or (named and (runs[-1].ended or not runs[-1].line))):
        return False
    if runs[-1].line:
        runs.append(NcclTest())
    run = runs[-1]
    if header:
        run.columns, run.line = words, number
    elif device:
        # Groups of a split test are timed at once and are alike, so the first stands for all.
        if not int(device[2] or 0):
            run.hosts[int(device[1])] = device[3]
        run.device_name = device[4].rpartition("]")[2].strip()[:200]
    elif named and starts:
        run.name = named[1]
    elif named:
        run.mentioned = named[1]
    return True


def _row(cells: list[str], columns: list[str]) -> Row | None:
    size, count, type_, *rest = cells
    redop = rest.pop(0) if rest and rest[0].isalpha() else None
    # A long time is a whole number too, but after it only two decimals follow.
    rooted = (
        len(rest) > 3 and re.fullmatch(r"-?[0-9]{1,8}", rest[0]) and _DECIMAL.fullmatch(rest[3])
    )
    root = int(rest.pop(0)) if rooted else None
    if len(rest) < 4 or not _NUMBER.fullmatch(rest[0]):
        return None
    if not all(map(_DECIMAL.fullmatch, rest[1:3])):
        return None
    time, algbw, busbw, check = rest[:4]
    count_bytes, seconds = int(count) * TYPE_BYTES[type_], float(f"{float(time) / 1e6:.12g}")
    # Statistics of single iterations add four columns to each half.
    last = 11 if "i_min" in columns or len(rest) >= 16 else 7
    in_place_check = rest[last] if len(rest) > last else None
    return Row(int(size), count_bytes, redop, root, seconds, algbw, busbw, check, in_place_check)


def _adds_up(row: Row) -> bool:
    """Whether the bandwidth is the size over the time, as it is unless a number was cut in two."""
    return math.isclose(
        row.bytes, float(row.algbw) * 1e9 * row.seconds, rel_tol=0.06, abs_tol=1e7 * row.seconds
    )
