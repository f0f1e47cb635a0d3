"""Fit each framework's constants to a table of runs, and report errors on models left out.

    python -m experiments.accuracy.fit RUNS.csv --out constants.json

Each run is compiled once. A round simulates it and fits the constants along its critical path.
"""

import argparse
import functools
import hashlib
import pickle
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from experiments.accuracy import predict
from experiments.accuracy.arguments import check_output, count, parser_for
from experiments.accuracy.batches import for_each, left_out_error
from experiments.accuracy.constants import read_constants
from experiments.accuracy.jobs import is_searched
from experiments.accuracy.regression import Regression
from experiments.accuracy.report import report
from experiments.accuracy.runs import Run, Setup, read_runs
from piper.cli.status import exit_status
from piper.errors import InputError, PiperError

Result = TypeVar("Result")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = parser_for("experiments.accuracy.fit", "Fit the frameworks' constants to runs.")
    parser.add_argument("--out", type=Path, help="where to write the fitted constants")
    parser.add_argument("--rounds", type=count, default=1, help="take 3 from a poor start")
    parser.add_argument("--keep", type=Path, help="a folder for simulations, to resume from")
    options = parser.parse_args(arguments)
    with exit_status(), tempfile.TemporaryDirectory(prefix="piper-plans-") as folder:
        runs = read_runs(options.runs)
        if not any(run.step_seconds for run in runs):
            raise InputError(
                f"{options.runs}: no run has step_seconds, so there is nothing to fit."
            )
        if options.out:
            check_output(options.out, options.runs)
        if options.keep:
            check_output(options.keep / "plans", options.runs)
        _fit(runs, options, options.keep or Path(folder))


def _fit(runs: list[Run], options: argparse.Namespace, folder: Path) -> None:
    def simulated(
        label: str, choices: Sequence[Sequence[Mapping[str, float]]], for_fit: bool
    ) -> list[list[tuple[Run, predict.Estimate]]]:
        calls = [
            (run.setup, folder, choice, for_fit) for run, choice in zip(runs, choices, strict=True)
        ]
        columns: list[list[tuple[Run, predict.Estimate]]] = [[] for _ in max(choices, key=len)]
        results = for_each(label, _estimates, calls, options.processes)
        for run, result in zip(runs, results, strict=True):
            if isinstance(result, PiperError):
                faults[run.where] = result
                continue
            for column, estimate in zip(columns, result, strict=False):
                column.append((run, estimate))
        return columns

    faults: dict[str, PiperError] = {}
    constants = read_constants(options.constants)
    for number in range(options.rounds):
        # Piper's search need not find the order that ran, which is no fault of the prices.
        factors = [
            [constants.factors(r.setup)] if r.step_seconds and not is_searched(r.setup) else []
            for r in runs
        ]
        found = simulated(f"Round {number + 1}", factors, True)
        regression = Regression(found[0] if found else [], constants)
        constants = regression.fit()
    if options.out:
        options.out.write_text(constants.model_dump_json(indent=1) + "\n", encoding="utf-8")
    left_out = {model: regression.fit(without=model) for model in {run.model for run in runs}}
    choices = [[left_out[r.model].factors(r.setup, own) for own in (True, False)] for r in runs]
    own, defaults = simulated("Leaving models out", choices, False)
    print(report(own, {"without the framework's constants": defaults}))
    if faults:
        raise left_out_error(faults, len(runs))


def _estimates(
    setup: Setup, folder: Path, choices: Sequence[Mapping[str, float]], for_fit: bool
) -> list[predict.Estimate]:
    """Plans wait on disk between rounds: those of some hundred runs take gigabytes."""
    program = functools.cache(lambda: _kept(folder, setup, lambda: predict.compiled(setup)))

    def estimate(factors: Mapping[str, float]) -> predict.Estimate:
        key = (setup, factors, for_fit)
        return _kept(folder, key, lambda: predict.estimate(setup, program(), factors, for_fit))

    return [*map(estimate, choices)]


def _kept(folder: Path, key: object, make: Callable[[], Result]) -> Result:
    path = folder / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    result: Result
    if path.exists():
        result = pickle.loads(path.read_bytes())
    else:
        result, partial = make(), path.with_suffix(".partial")
        partial.write_bytes(pickle.dumps(result))
        partial.replace(path)
    return result


if __name__ == "__main__":
    main()
