"""Predict each run in a table, and report the errors where the table has measurements.

python -m experiments.accuracy RUNS.csv --predictions OUT.csv
"""

import argparse
import csv
from collections.abc import Sequence
from pathlib import Path

from experiments.accuracy.arguments import check_output, parser_for
from experiments.accuracy.constants import read_constants
from experiments.accuracy.runs import Run, read_runs
from piper.cli.status import exit_status
from piper.errors import PiperError


def main(arguments: Sequence[str] | None = None) -> None:
    parser = parser_for("experiments.accuracy", "Simulate published training runs.")
    parser.add_argument("--predictions", type=Path, help="the CSV file to write")
    parser.add_argument("--defaults", action="store_true", help="use no framework's own constants")
    options = parser.parse_args(arguments)
    with exit_status():
        runs = read_runs(options.runs)
        if options.predictions:
            check_output(options.predictions, options.runs)
        _predict(runs, options)


def _predict(runs: list[Run], options: argparse.Namespace) -> None:
    constants = read_constants(options.constants)
    # Torch takes seconds to import, and bad input should not wait for it.
    from experiments.accuracy.batches import for_each, left_out_error
    from experiments.accuracy.predict import predict
    from experiments.accuracy.report import report

    calls = [(run.setup, constants.factors(run.setup, own=not options.defaults)) for run in runs]
    results = for_each("Simulating", predict, calls, options.processes)
    rows: list[Sequence[object]] = [("id", "step_seconds", "peak_memory_bytes", "fits")]
    pairs, faults = [], {}
    for run, result in zip(runs, results, strict=True):
        if isinstance(result, PiperError):
            faults[run.where] = result
            rows.append((run.id, "", "", ""))
        else:
            pairs.append((run, result))
            seconds = f"{result.step_seconds:.6g}"
            rows.append((run.id, seconds, result.peak_memory_bytes, int(result.fits)))
    if options.predictions:
        with options.predictions.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)
    print(report(pairs) or f"Simulated {len(pairs)} runs. The table has no measurements.")
    if faults:
        raise left_out_error(faults, len(runs))


if __name__ == "__main__":
    main()
