"""How far the simulator, with the `local` profile, is from the executor on two ranks.

    python -m experiments.local_accuracy [--mbit 400] [--model tiny] [--json FILE]

Each round measures a fresh profile and then runs every strategy; medians over the rounds count.
Nothing is fitted to the steps. Keep the machine otherwise idle.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import sim
from experiments.slow_link import on_slow_link
from piper.capture.subject import Subject
from piper.cluster import Pool, start_workers
from piper.errors import PiperError
from piper.ir.plan import Program
from piper.job import Job, load_job
from piper.schedules.strategy import Strategy
from piper.training.training import Training
from profiles import Cluster
from profiles.local import LocalProfile

# Changes to the preset `tiny`, whose steps are mostly overhead. Those of `small` are arithmetic.
MODELS: dict[str, dict[str, int]] = {
    "tiny": {},
    "small": {"layers": 4, "hidden": 256, "ffn": 512, "vocab": 1024, "seq_len": 64},
}
_ONE_STREAM = {"reduce": "dp_stream", "gather": "dp_stream"}
STRATEGIES: dict[str, dict[str, Any]] = {
    "gpipe": {"pp": 2, "microbatches": 4, "schedule": "gpipe"},
    "1f1b": {"pp": 2, "microbatches": 4},
    "1f1b, full recompute": {"pp": 2, "microbatches": 2, "recompute": "full"},
    "interleaved_1f1b": {"pp": 2, "microbatches": 4, "schedule": "interleaved_1f1b"},
    "zerobubble": {"pp": 2, "microbatches": 4, "schedule": "zerobubble"},
    "dualpipev": {"pp": 2, "microbatches": 4, "schedule": "dualpipev"},
    "dp": {"dp": 2},
    "dp, small buckets": {"dp": 2, "bucket_mib": 0.25},
    "zero-1": {"dp": 2, "zero": 1, "microbatches": 2},
    "zero-2": {"dp": 2, "zero": 2},
    "zero-3": {"dp": 2, "zero": 3},
    "zero-3, one stream": {"dp": 2, "zero": 3, "streams": _ONE_STREAM},
    "tp": {"tp": 2},
    "tp, sequence parallel": {"tp": 2, "sequence_parallel": True},
    "ep": {"dp": 2, "ep": 2},
    "ep, 2 microbatches": {"dp": 2, "ep": 2, "microbatches": 2},
}
_GLOBAL_BATCH = 8
_EXPERTS = 4
_ROUNDS = 3
_TURN_SECONDS = 0.2


class Case(NamedTuple):
    name: str
    job: Job
    subject: Subject
    program: Program


class Outcome(NamedTuple):
    model: str
    mbit: float | None
    strategy: str
    measured_by_round: Sequence[float]
    simulated_by_round: Sequence[float]

    @property
    def measured_seconds(self) -> float:
        return statistics.median(self.measured_by_round)

    @property
    def simulated_seconds(self) -> float:
        return statistics.median(self.simulated_by_round)

    def error(self, profile: int | None = None) -> float:
        """Of the median prediction, or of that from one round's profile."""
        seconds = self.simulated_seconds if profile is None else self.simulated_by_round[profile]
        return seconds / self.measured_seconds - 1


def cases_of(model: str) -> list[Case]:
    settings = {f"model.{key}": value for key, value in {"name": "tiny", **MODELS[model]}.items()}
    settings["train.global_batch"] = _GLOBAL_BATCH
    jobs = [load_job(None, settings), load_job(None, {**settings, "model.experts": _EXPERTS})]
    dense, sparse = ((job, job.subject(real_weights=True)) for job in jobs)
    return [
        Case(name, job, subject, job.compile(subject, Strategy(**fields)))
        for name, fields in STRATEGIES.items()
        for job, subject in [sparse if "ep" in fields else dense]
    ]


def compare(model: str, mbit: float | None, rounds: int) -> list[Outcome]:
    """On the link that this process has."""
    cases = cases_of(model)
    programs = [case.program for case in cases]
    simulated, measured = [], []
    with start_workers(2, launcher="spawn") as pool:
        for _ in range(rounds):
            cluster = Cluster(LocalProfile(fresh=True).covering(programs, pool))
            measured.append([_step_seconds(case, pool) for case in cases])
            simulated.append([sim.simulate(program, cluster).step_seconds for program in programs])
    return [
        Outcome(model, mbit, case.name, [r[at] for r in measured], [r[at] for r in simulated])
        for at, case in enumerate(cases)
    ]


def _step_seconds(case: Case, pool: Pool) -> float:
    batches, timed = case.job.batches(case.subject), list[float]()
    with Training(case.subject, case.program, pool, optimizer=case.job.optimizer()) as training:
        training.step(next(batches))
        end = time.monotonic() + _TURN_SECONDS
        while not timed or time.monotonic() < end:
            timed.append(training.step(next(batches)).seconds)
    return statistics.median(timed)


def _in_a_process(model: str, mbit: float | None, rounds: int) -> list[Outcome]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "outcomes.json"
        line = [sys.executable, "-m", "experiments.local_accuracy", "--here", "--json", str(file)]
        line += ["--model", model, "--rounds", str(rounds), "--mbit", str(mbit or 0)]
        subprocess.run(on_slow_link(mbit, line) if mbit else line, check=True)
        return [Outcome(**row) for row in json.loads(file.read_text())["outcomes"]]


def summary(outcomes: Sequence[Outcome]) -> str:
    link = f"{outcomes[0].mbit:g} Mbit/s" if outcomes[0].mbit else "no limit"
    lines = [f"{outcomes[0].model + ', ' + link:24}  measured  simulated   error"]
    for each in outcomes:
        times = f"{each.measured_seconds * 1e3:7.1f} ms {each.simulated_seconds * 1e3:7.1f} ms"
        lines.append(f"{each.strategy:24}{times} {each.error():+7.1%}")
    errors = [abs(each.error()) for each in outcomes]
    best = min(each.measured_seconds for each in outcomes)
    pick = min(outcomes, key=lambda each: each.simulated_seconds)
    lines.append(
        f"median error {statistics.median(errors):.1%}, worst {max(errors):.1%}; the simulated "
        f"best is {pick.measured_seconds / best - 1:.1%} slower than the measured best"
    )
    rounds = range(len(outcomes[0].simulated_by_round))
    alone = (statistics.median(abs(each.error(at)) for each in outcomes) for at in rounds)
    lines.append(f"median error of each profile alone: {', '.join(f'{e:.1%}' for e in alone)}\n")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare simulated and measured steps.")
    parser.add_argument("--model", choices=MODELS, action="append", help="by default all")
    parser.add_argument("--mbit", type=float, action="append", help="0 and 400; 0 is no limit")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=_ROUNDS)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    outcomes: list[Outcome] = []
    for model in options.model or MODELS:
        for mbit in options.mbit or (0, 400):
            if options.here:
                outcomes += compare(model, mbit or None, options.rounds)
                continue
            try:
                found = _in_a_process(model, mbit or None, options.rounds)
            except (PiperError, subprocess.CalledProcessError) as error:
                sys.exit(str(error))
            print(summary(found), flush=True)
            outcomes += found
    if options.json:
        rows = [each._asdict() for each in outcomes]
        options.json.write_text(json.dumps({"version": 1, "outcomes": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
