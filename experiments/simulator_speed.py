"""The CPU time and memory that it takes to compile, verify and simulate large jobs.

    python -m experiments.simulator_speed [--rounds N]

Each timing runs in a fresh copy of a process that has only captured the model, so no kernel, plan
or price is left from another.
"""

import argparse
import gc
import multiprocessing
import resource
import statistics
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

from piper.capture.subject import Subject
from piper.compiler.compile import compile_subject
from piper.job.job import Job
from piper.job.tables import ClusterTable, ModelTable, TrainTable
from piper.schedules.strategy import Strategy
from profiles import Cluster, load_profile
from sim.step import simulate

CASES = (
    ("llama3-70b", Strategy(tp=4, pp=8, dp=8, microbatches=32)),
    ("llama3-70b", Strategy(tp=4, pp=8, dp=8, microbatches=320)),
    ("llama3-70b", Strategy(tp=4, pp=8, dp=80, microbatches=32)),
    ("llama3-405b", Strategy(tp=8, pp=16, dp=12, microbatches=32)),
    ("llama3-405b", Strategy(tp=8, pp=16, dp=128, microbatches=32)),
    ("llama3-405b", Strategy(tp=8, pp=16, dp=128, microbatches=320)),
    ("llama3-405b", Strategy(tp=8, pp=16, dp=1280, microbatches=32)),
)


class Timing(NamedTuple):
    compile_seconds: float
    simulate_seconds: float
    peak_mib: float


def _time(subject: Subject, strategy: Strategy, results: Connection) -> None:
    start = time.process_time()
    program = compile_subject(subject, strategy)
    compiled = time.process_time()
    simulate(program, Cluster(load_profile("h100")))
    end = time.process_time()
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    results.send(Timing(compiled - start, end - compiled, peak_kib / 1024))


def timed(subject: Subject, strategy: Strategy) -> Timing:
    context = multiprocessing.get_context("fork")
    mine, theirs = context.Pipe()
    child = context.Process(target=_time, args=(subject, strategy, theirs))
    child.start()
    theirs.close()
    timing: Timing = mine.recv()
    child.join()
    return timing


def main() -> None:
    parser = argparse.ArgumentParser(description="Time compiling and simulating large jobs.")
    parser.add_argument("--rounds", type=int, default=3, help="timings to take the median of")
    rounds = max(1, parser.parse_args().rounds)
    print("| model | tp × pp × dp | microbatches | compile | simulate | both | process |")
    print("|---|---|---|---|---|---|---|")
    for name, s in CASES:
        train = TrainTable(global_batch=s.dp * s.microbatches)
        job = Job(ModelTable(name=name, dtype="bf16"), ClusterTable(), train, {}, {})
        subject = job.subject(real_weights=False)
        # Or a full collection of the capture's garbage falls into some timings, by chance.
        gc.collect()
        timings = [timed(subject, s) for _ in range(rounds)]
        compiling, simulating, mib = map(statistics.median, zip(*timings, strict=True))
        times = " | ".join(f"{t:.2f} s" for t in (compiling, simulating, compiling + simulating))
        degrees = f"{s.tp} × {s.pp} × {s.dp}"
        print(f"| {name} | {degrees} | {s.microbatches} | {times} | {mib:.0f} MiB |", flush=True)


if __name__ == "__main__":
    main()
