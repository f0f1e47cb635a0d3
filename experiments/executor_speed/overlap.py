"""Overlapped slots against the same passes in turn, on a link as slow as the compute."""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from experiments.executor_speed import cases
from experiments.slow_link import on_slow_link
from piper.capture.subject import capture_subject
from piper.cluster import start_workers
from piper.compiler.compile import compile_subject
from piper.errors import RunError
from piper.ir import instructions as ir
from piper.ir.plan import Program
from piper.training.training import StepResult, Training

_SHAPE = {"layers": 4, "hidden": 256, "seq_len": 128, "experts": 8, "expert_ffn": 512, "vocab": 256}
_MICROBATCHES = 12
_SAMPLES = 4 * _MICROBATCHES * cases.RANKS


def compare(rounds: int) -> Iterator[dict[str, Any]]:
    """A first run, on plain loopback, finds the rate."""
    free = _measure(1, ["in turn"])["in turn"]
    mbit = free["link_bytes"] * 8e-6 / free["compute_seconds"]
    command = on_slow_link(mbit, [sys.executable, "-m", __name__, str(rounds)])
    child = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if child.returncode:
        raise RunError("The run on the limited link failed.")
    found = json.loads(child.stdout)
    for slots, row in found.items():
        ratio = found["in turn"]["step_seconds"] / row["step_seconds"]
        yield {"slots": slots, "link_mbit": mbit, **row, "speed_ratio": ratio}


def _directives(overlapped: bool) -> list[dict[str, Any]]:
    devices = list(range(cases.RANKS))
    passes = [{"MB": at, "PASS": name} for at in range(_MICROBATCHES) for name in "FB"]
    pairs = [passes[at : at + 2] for at in range(1, len(passes) - 1, 2)]
    slots = [passes[:1], *pairs, passes[-1:]] if overlapped else [[each] for each in passes]
    return [
        {"op": "split", "filter": {}, "dim_name": "MB", "num_microbatches": _MICROBATCHES},
        {"op": "place", "filter": {}, "devices": devices},
        {"op": "replicate", "filter": {}, "devices": devices, "reduce_stream": "dp_stream"},
        {"op": "shard", "filter": {"EP": "*"}, "devices": devices, "stream": "ep_stream"},
        {"op": "order", "filters": slots},
    ]


def _measure(rounds: int, sides: list[str]) -> dict[str, dict[str, float]]:
    module = cases.model_of(_SHAPE)
    batch = (cases.tokens_of(module, _SAMPLES),) * 2
    subject = capture_subject(module, batch)
    programs = {side: compile_subject(subject, _directives(side != "in turn")) for side in sides}
    turns: dict[str, list[dict[str, float]]] = {side: [] for side in sides}
    with start_workers(cases.RANKS, launcher="spawn", device="cpu") as pool:
        for _ in range(rounds):
            for side, program in programs.items():
                with Training(subject, program, pool, optimizer=cases.adamw) as training:
                    training.step(batch)
                    turns[side].append(_parts(program, training.step(batch, timeline=True)))
    return {
        side: {key: statistics.median(row[key] for row in rows) for key in rows[0]}
        for side, rows in turns.items()
    }


def _parts(program: Program, step: StepResult) -> dict[str, float]:
    (plan,) = program.plans
    spent = [(plan.entries[span.entry][0], span.end - span.start) for span in step.spans]
    routed = [(i, s) for i, s in spent if isinstance(i, ir.Collective) and i.purpose == "ep"]
    return {
        "step_seconds": step.seconds,
        "compute_seconds": sum(s for i, s in spent if isinstance(i, ir.Block)),
        "all_to_all_seconds": sum(s for _, s in routed),
        # Each of the two ranks sends half of its rows, and both ways share the link.
        "link_bytes": sum(i.nbytes() for i, _ in routed),
    }


if __name__ == "__main__":
    print(json.dumps(_measure(int(sys.argv[1]), ["in turn", "overlapped"])))
