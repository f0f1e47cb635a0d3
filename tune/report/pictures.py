"""A search's report."""

from pathlib import Path

from piper.files import write_text
from piper.progress import note
from piper.report import files
from tune.report.page import search_page
from tune.report.ranking import candidate_rows
from tune.result import Result

CANDIDATES_FILE = "candidates.csv"
PICTURE_FILES = (files.REPORT_FILE, CANDIDATES_FILE)


def write_pictures(result: Result, out: Path) -> None:
    """Write `PICTURE_FILES`. A failure is only noted, for the winner does not depend on them."""
    try:
        write_text(out / CANDIDATES_FILE, files.csv_text(candidate_rows(result)))
        write_text(out / files.REPORT_FILE, search_page(result).html())
    except Exception as error:
        (out / files.REPORT_FILE).unlink(missing_ok=True)
        note(f"The winner is saved, but its report failed: {error}")
