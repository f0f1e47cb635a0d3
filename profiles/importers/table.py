"""Reading CSV tables of collectives, matmuls, attention and expert layers."""

import csv
import io
import re
from collections.abc import Callable

from piper.errors import InputError, suggest
from profiles.format import Dtype, OpKind
from profiles.importers.cells import Cells
from profiles.importers.findings import (
    MAX_RANKS,
    OPERATIONS,
    Findings,
    Hints,
    TimedKernel,
    TimedTransfer,
    gpu_model,
    operation,
)

_COLUMNS = {
    "collectives": ("op", "ranks", "bytes", "seconds"),
    "matmul": ("dtype", "m", "n", "k", "seconds"),
    "attention": ("dtype", "direction", "causal", "batch", "seq", "heads", "head_dim", "seconds"),
    "experts": ("dtype", "tokens", "hidden", "ffn", "topk", "experts", "seconds"),
}
_DTYPES: dict[str, Dtype] = {
    "bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16", "half": "fp16",
    "fp32": "fp32", "float32": "fp32", "float": "fp32", "fp64": "fp64", "float64": "fp64",
    "double": "fp64", "fp8": "fp8",
}  # fmt: skip
_DIRECTIONS: dict[str, OpKind] = {
    "fwd": "attention", "forward": "attention",
    "bwd": "attention_backward", "backward": "attention_backward",
}  # fmt: skip
_SYNONYMS = {
    "operation": "op", "collective": "op", "size": "bytes", "size_b": "bytes",
    "size_bytes": "bytes", "message_size": "bytes", "gpus": "ranks", "nranks": "ranks",
    "world_size": "ranks", "seq_len": "seq", "batch_size": "batch", "top_k": "topk",
}  # fmt: skip
_UNITS = {
    **dict.fromkeys(("s", "sec", "seconds"), 1.0),
    **dict.fromkeys(("ms", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "µs", "μs", "\ufffds", "microseconds"), 1e-6),
    **dict.fromkeys(("ns", "nanoseconds"), 1e-9),
}
_TIME = re.compile(r"^(time|latency|duration)_")
_ASIDE = re.compile(r"#|(total|sum|mean|average)s?:?\s*$", re.IGNORECASE)
_HEADER_LINES = 50
_MAX_DIMENSION = 2**31


def is_table(text: str) -> bool:
    """Whether a line near the top has most of the columns of a table that we know."""
    columns = _known(_header(text)[2])
    return "busbw" not in columns and len({*columns} & {*_COLUMNS[_kind(columns)]}) >= 3


def read(name: str, text: str, hints: Hints) -> Findings:
    skipped, delimiter, written = _header(text)
    columns = _known(written)
    kind = _kind(columns)
    _check_columns(f"{name}, line {skipped + 1}", columns, kind, hints)
    findings = Findings(name)
    rows = _chosen(_rows(name, text, skipped, delimiter, written), hints, findings)
    rows = _kept(rows, lambda row: row.has("seconds"), "have no time", findings)
    if kind == "collectives":
        rows = _kept(rows, _moves_data, "have zero bytes or one rank", findings)
        findings.transfers = [_transfer(row, hints) for row in rows]
    else:
        rows = _kept(rows, _is_balanced, "have uneven routing", findings)
        reader = {"matmul": _matmul, "attention": _attention, "experts": _experts}[kind]
        findings.kernels = [reader(row) for row in rows]
    if not rows:
        reason = "; ".join(findings.notes) or "nothing follows the header"
        raise InputError(f"{name}: there are no usable rows: {reason}.")
    findings.device_name = rows[0].values.get("gpu", "").strip()[:200]
    return findings


def _header(text: str) -> tuple[int, str, list[str]]:
    """The lines before the header, the delimiter, and the columns."""
    known = {column for columns in _COLUMNS.values() for column in columns}
    lines = io.StringIO(text[:200_000], newline=None).readlines()[:_HEADER_LINES]
    found = [
        (at, delimiter, [*map(_column, line.split(delimiter))])
        for at, line in enumerate(lines)
        for delimiter in ",;\t|"
    ]
    return max(found, key=lambda header: len(known.intersection(_known(header[2]))))


def _column(cell: str) -> str:
    return re.sub(r"[\s()\[\]_-]+", "_", cell.strip(' #"\n\t').lower()).strip("_")


def _known(written: list[str]) -> list[str]:
    """The columns under our names. Another name counts only where ours is absent."""
    ours = ["seconds" if _unit(column) else _SYNONYMS.get(column, column) for column in written]
    return [old if new in written else new for old, new in zip(written, ours, strict=True)]


def _unit(column: str) -> float | None:
    """The seconds in one unit of a column of times, such as time_us. A bare "s" may be a size."""
    return None if column == "s" else _UNITS.get(_TIME.sub("", column))


def _kind(columns: list[str]) -> str:
    return max(_COLUMNS, key=lambda kind: len({*_COLUMNS[kind]} & {*columns}) / len(_COLUMNS[kind]))


def _check_columns(where: str, columns: list[str], kind: str, hints: Hints) -> None:
    given = {*columns, "op" if hints.op else "", "ranks" if hints.ranks else ""}
    if missing := [column for column in _COLUMNS[kind] if column not in given]:
        raise InputError(
            f"{where}: the header lacks {', '.join(missing)}. A table of {kind} needs the columns "
            f"{', '.join(_COLUMNS[kind])}. For times in another unit, write time_ms or time_us."
        )
    if twice := [column for column in _COLUMNS[kind] if columns.count(column) > 1]:
        raise InputError(f"{where}: the column {twice[0]} appears twice. Remove one.")
    for column in hints.only.keys() - {*columns}:
        raise InputError(f"{where}: there is no column '{column}'. {suggest(column, columns)}")


def _rows(name: str, text: str, skipped: int, delimiter: str, written: list[str]) -> list[Cells]:
    columns = _known(written)
    time = written[columns.index("seconds")]
    lines = io.StringIO(text, newline=None).readlines()[skipped + 1 :]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for cells in reader:
            where = f"{name}, line {skipped + 1 + reader.line_num}"
            row = Cells(where, dict(zip(columns, cells, strict=False)), _unit(time) or 1.0)
            filled = [cell for cell in cells if cell.strip(" :-")]
            # Blank lines, remarks, totals, and the header again where tables were joined.
            if len(filled) < 2 or _ASIDE.match(cells[0]) or _column(row.text("seconds")) == time:
                continue
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise InputError(
                    f"{where}: there are {len(cells)} cells for {len(columns)} columns. "
                    f"Put a value that holds {delimiter!r} in double quotes."
                )
            rows.append(row)
    except csv.Error as error:
        raise InputError(f"{name}, line {skipped + 1 + reader.line_num}: {error}.") from None
    return rows


def _chosen(rows: list[Cells], hints: Hints, findings: Findings) -> list[Cells]:
    """The rows that `hints` pick, which must all be of one machine."""
    for column, value in hints.only.items():
        seen = {row.text(column) for row in rows}
        rows = [row for row in rows if row.text(column) == value.lower()]
        if seen and not rows:
            fix = suggest(value.lower(), sorted(seen)[:30])
            raise InputError(f"{findings.name}: no row has {column} = '{value}'. {fix}")
    gpus = {row.text("gpu") for row in rows} - {""}
    model = gpu_model(hints.device_name)
    wanted = gpus & {hints.device_name.lower()} or {
        g for g in gpus if model and gpu_model(g) == model
    }
    if len(gpus) > 1 and wanted:
        rows = _kept(rows, lambda row: row.text("gpu") in wanted, "are of other GPUs", findings)
    for column in ("system", "gpu"):
        if len(values := sorted({row.text(column) for row in rows} - {""})) > 1:
            raise InputError(
                f"{findings.name}: the table mixes {', '.join(values[:30])}. A profile is of one "
                f"{column}: choose it, as in --only {column}={values[0]}."
            )
    return rows


def _kept(
    rows: list[Cells], keep: Callable[[Cells], bool], fault: str, findings: Findings
) -> list[Cells]:
    kept = list(filter(keep, rows))
    if len(kept) < len(rows):
        findings.notes.append(f"left out {len(rows) - len(kept)} rows that {fault}")
    return kept


def _moves_data(row: Cells) -> bool:
    return row.whole("bytes", 0) > 0 and not (row.has("ranks") and row.whole("ranks") == 1)


def _is_balanced(row: Cells) -> bool:
    return row.text("routing") in ("", "balanced")


def _transfer(row: Cells, hints: Hints) -> TimedTransfer:
    op = operation(row.text("op") or hints.op or "")
    if op is None:
        raise row.fault("op", f"is unknown. {suggest(row.text('op')[:60], OPERATIONS)}")
    ranks = (not row.has("ranks") and hints.ranks) or row.whole("ranks", 2, MAX_RANKS)
    nodes = row.whole("nodes", 1, ranks) if row.has("nodes") else hints.nodes
    return TimedTransfer(op, ranks, row.whole("bytes"), row.seconds(), nodes)


def _sizes(row: Cells, *columns: str) -> list[int]:
    return [row.whole(column, 1, _MAX_DIMENSION) for column in columns]


def _matmul(row: Cells) -> TimedKernel:
    dims = (1, *_sizes(row, "m", "n", "k"))
    return TimedKernel("matmul", row.choice("dtype", _DTYPES), (dims,), row.seconds())


def _attention(row: Cells) -> TimedKernel:
    batch, heads, seq, size = _sizes(row, "batch", "heads", "seq", "head_dim")
    kv_heads = row.whole("kv_heads", 1, heads) if row.has("kv_heads") else heads
    dims = (batch, heads, kv_heads, seq, seq, size, row.flag("causal"))
    kind = row.choice("direction", _DIRECTIONS)
    return TimedKernel(kind, row.choice("dtype", _DTYPES), (dims,), row.seconds())


def _experts(row: Cells) -> TimedKernel:
    """A row times one rank's gated layer: two grouped matmuls, and moving rows around them."""
    tokens, hidden, ffn, topk, experts = _sizes(row, "tokens", "hidden", "ffn", "topk", "experts")
    tp = row.whole("tp", 1, ffn) if row.has("tp") else 1
    ep = row.whole("ep", 1, experts) if row.has("ep") else 1
    groups, each, width = experts // ep, -(-tokens * topk // experts), ffn // tp
    dims = ((groups, each, 2 * width, hidden), (groups, each, hidden, width))
    moved_bytes = 2 * groups * each * (3 * hidden + 3 * width)
    return TimedKernel(
        "grouped_matmul", row.choice("dtype", _DTYPES), dims, row.seconds(), moved_bytes
    )
