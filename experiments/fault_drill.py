"""Break `piper-run` at random moments, in each of several ways, and compare the final weights.

    python -m experiments.fault_drill [--kills 30] [--kills-per-run 1] [--parallel 1] [--seed 0]

After a worker's death the driver must restart by itself. After any other fault, the same command is
run again: the driver's death, a signal to all processes, a closed log, a rate that ruins the
weights, or an export that cannot be written. Each run must end with the weights and logged losses
of an unbroken one, bit for bit.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
from safetensors.numpy import load_file

ROOT = Path(__file__).parents[1]
STEPS = 100
JOB = f"""
[model]
name = "tiny"
layers = 2
dropout = 0.1

[train]
global_batch = 4
steps = {STEPS}
data = "{ROOT / "examples/bakery.txt"}"
warmup_steps = 5
lr_decay = "cosine"
clip_norm = 1.0
checkpoint_every = 4
checkpoint_minutes = 0.01
keep_checkpoints = 2
max_restarts = 100

[strategy]
dp = 2
zero = 3
"""
_EXIT_SECONDS = 30
_EVENTS = ("SIGHUP", "SIGUSR1", "SIGTERM", "closed log", "ruinous rate", "failed export")


class Kill(NamedTuple):
    """Kill the "driver" or a "worker", or cause an event, `delay_seconds` after `step` or into the
    next save."""

    victim: str
    step: int
    in_save: bool
    delay_seconds: float = 0.0


class Run:
    """One `piper-run`, started as often as it takes."""

    def __init__(self, job: Path, out: Path, *flags: str) -> None:
        self.out, self.log = out, out.with_suffix(".log")
        code = "from piper.cli.entry import run; run()"
        self._command = [sys.executable, "-c", code, str(job), "--out", str(out), "--no-report"]
        self._command += ["--launcher", "spawn", "--device", "cpu", *flags]
        self._seen: set[psutil.Process] = set()
        self.start()

    def start(self, *flags: str) -> None:
        self.driver = subprocess.Popen(
            [*self._command, *flags],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            start_new_session=True,
        )
        with self.log.open("ab") as log, self.driver.stdout or log as output:
            self._logger = subprocess.Popen(["cat"], stdin=output, stdout=log)

    def workers(self) -> list[psutil.Process]:
        found = []
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self.driver.pid).children(recursive=True)
            self._seen.update(children)
            found = [child for child in children if child.name() == "piper-worker"]
        return found

    def step(self) -> int:
        """The last that was logged."""
        with contextlib.suppress(FileNotFoundError, ValueError, IndexError):
            lines = (self.out / "metrics.jsonl").read_bytes().rsplit(b"\n", 2)
            return json.loads(lines[-2])["step"]
        return 0

    def unfinished_saves(self) -> set[Path]:
        """Those after the latest checkpoint. An earlier folder without a manifest is being
        deleted."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            files = {*max(self.out.glob("checkpoints/step-*")).iterdir()}
            return set() if any(file.name == "piper.json" for file in files) else files
        return set()

    def wait_for(self, condition: Callable[[], object], seconds: float = 0.05) -> bool:
        """False if the run ends first."""
        while not condition():
            if self.driver.poll() is not None:
                return False
            time.sleep(seconds)
        return True

    def kill(self, kill: Kill, rng: random.Random) -> str | None:
        """Say what was hit, or None if the run ended first."""
        # What an earlier start left must not be taken for this one's progress.
        stale, least = self.unfinished_saves(), kill.step and max(kill.step, self.step() + 1)
        if not (self.wait_for(lambda: self.step() >= least) and self.wait_for(self.workers, 1)):
            return None
        if kill.in_save and not self.wait_for(lambda: self.unfinished_saves() - stale, 0.001):
            return None
        time.sleep(kill.delay_seconds)
        # The driver is held, so that where the blow fell can be told for certain.
        driver = psutil.Process(self.driver.pid)
        driver.suspend()
        workers, step = self.workers(), self.step()
        where = "in a step" if step else "at the start"
        where = "in a save" if self.unfinished_saves() - stale else where
        if not workers:
            driver.resume()
            return None
        if kill.victim in _EVENTS:
            self._befall(kill.victim, driver)
        elif kill.victim == "driver":
            driver.kill()
            self.driver.wait()
            self.start()
        else:
            rng.choice(workers).kill()
            driver.resume()
            self.wait_for(lambda: not any(map(_is_alive, workers)))
        return f"{kill.victim} {where}"

    def _befall(self, event: str, driver: psutil.Process) -> None:
        """Each must end the run with a checkpoint of its last step."""
        export = self.out / "model.safetensors"
        if event == "closed log":
            self._logger.kill()
        elif event == "failed export":
            export.mkdir()
        else:
            for process in (driver, *driver.children(recursive=True)):
                process.send_signal(getattr(signal, event, signal.SIGTERM))
        driver.resume()
        status = self.driver.wait()
        if not (self.out / f"checkpoints/step-{self.step():08d}/piper.json").exists():
            raise RuntimeError(f"{event}: status {status}, and no save:\n{self.log.read_text()}")
        if event == "failed export":
            export.rmdir()
        if event == "ruinous rate":
            self.start("--lr", "1e9")
            self.finish(status=1)
        self.start()

    def finish(self, status: int = 0) -> None:
        if self.driver.wait() != status:
            raise RuntimeError(f"status {self.driver.returncode}:\n{self.log.read_text()}")
        deadline = time.monotonic() + _EXIT_SECONDS
        while left := [*filter(_is_alive, self._seen)]:
            if time.monotonic() > deadline:
                raise RuntimeError(f"processes were left behind: {left}")
            time.sleep(0.1)

    def outcome(self) -> tuple[list[tuple[int, float]], dict[str, bytes]]:
        records = map(json.loads, (self.out / "metrics.jsonl").read_text().splitlines())
        weights = load_file(self.out / "model.safetensors")
        return [(r["step"], r["loss"]) for r in records], {
            n: w.tobytes() for n, w in weights.items()
        }


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def drawn(rng: random.Random, count: int) -> list[Kill]:
    kills: list[Kill] = []
    for step in sorted(rng.sample(range(1, STEPS // 2), count)):
        victim, moment = rng.choice(["worker", "driver"] * 3 + [*_EVENTS]), rng.random()
        if moment < 0.1 and not kills and victim not in _EVENTS:
            kills.append(Kill(victim, 0, False, rng.uniform(0, 3)))
        else:
            kills.append(Kill(victim, step, moment > 0.5, rng.uniform(0, 0.05)))
    return kills


def broken(
    job: Path, out: Path, kills: Sequence[Kill], rng: random.Random
) -> tuple[Run, list[str]]:
    run = Run(job, out)
    try:
        hits = [hit for kill in kills if (hit := run.kill(kill, rng))]
        run.finish()
    finally:
        run.driver.kill()
    return run, hits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"kills": 30, "kills-per-run": 1, "parallel": 1, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    tally, verdicts = Counter[str](), list[bool]()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.parallel) as threads:
        (job := Path(folder, "job.toml")).write_text(JOB)

        def drill(number: int, count: int) -> tuple[Run, list[str]]:
            rng = random.Random(f"{options.seed} {number}")
            return broken(job, Path(folder, str(number)), drawn(rng, count), rng)

        unbroken = threads.submit(drill, 0, 0)
        # A run may end before all of its kills, and then there are more runs.
        while (left := options.kills - tally.total()) > 0:
            counts = [min(options.kills_per_run, n) for n in range(left, 0, -options.kills_per_run)]
            for run, hits in threads.map(drill, itertools.count(len(verdicts) + 1), counts):
                verdicts.append(run.outcome() == unbroken.result()[0].outcome())
                tally.update(hits)
                print(f"{', '.join(hits)}: {'same' if verdicts[-1] else 'DIFFERS'}", flush=True)
    print(f"{tally.total()} faults in {len(verdicts)} runs; {verdicts.count(False)} differ.")
    print(dict(tally))
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
