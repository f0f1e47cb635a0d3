"""The names of a report's files, and its tables as CSV."""

import csv
import io
from collections.abc import Mapping, Sequence

REPORT_FILE = "report.html"
TRACE_FILE = "trace.json"
OPERATIONS_FILE = "operations.csv"
DAG_FILE = "dag.dot"

CSV_VERSION = 1
_FORMULA_SIGNS = ("=", "+", "-", "@")


def csv_text(rows: Sequence[Mapping[str, object]]) -> str:
    """A table whose last column is the format's version."""
    text = io.StringIO()
    headings = [*dict.fromkeys(key for row in rows for key in row), "version"]
    writer = csv.writer(text)
    writer.writerow(map(_inert, headings))
    for row in rows:
        writer.writerow([*(_inert(row.get(key)) for key in headings[:-1]), CSV_VERSION])
    return text.getvalue()


def _inert(value: object) -> object:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_SIGNS):
        return f"'{value}"
    return value
