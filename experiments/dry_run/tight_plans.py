"""Random plans, each on cards so small that the simulator says that it only just fits."""

import random
from dataclasses import dataclass
from typing import Any

from experiments.dry_run import watching
from experiments.dry_run.bench import RANKS, Bench, batch_of, subject_of
from experiments.gpu_check.cases import FAMILIES
from piper.capture.subject import Subject
from piper.compiler.compile import compile_subject
from piper.errors import InputError
from piper.ir.plan import Program
from piper.schedules.strategy import Strategy
from profiles import Cluster, load_profile
from profiles.cluster import GIB
from sim import Prediction, simulate

SEEDS = range(20)
MOST_SPARE = 0.05
# Two steps with random expert rows, and two with the full load on one rank.
_STEPS = 4


@dataclass(frozen=True)
class TightPlan:
    model: str
    fields: dict[str, Any]
    subject: Subject
    prediction: Prediction

    @property
    def card_bytes(self) -> int:
        return self.prediction.room.total_bytes

    @property
    def spare(self) -> float:
        """The share of the usable memory that the prediction leaves free."""
        return 1 - self.prediction.peak_memory_bytes / self.prediction.usable_memory_bytes


@dataclass(frozen=True)
class Peaks:
    """The worst device's. `held_bytes` has the context, NCCL and all that the allocator took.

    At each of its `retries`, the allocator waited for the device and gave back its cache.
    """

    allocated_bytes: int
    held_bytes: int
    retries: int


def tight_plan(seed: int) -> TightPlan:
    """Two in three plans are of the model with experts, since those fragment the memory."""
    draw, model = random.Random(seed), "moe" if seed % 3 else "dense"
    while True:
        fields = _fields(draw, model)
        subject = subject_of(model, fields["dp"] * fields["microbatches"] * draw.choice((1, 2)))
        try:
            program = compile_subject(subject, Strategy(**fields))
        except InputError:
            continue
        load = round(draw.uniform(1.1, 1.8), 2) if model == "moe" else 1.0
        prediction = _on_small_cards(program, load, draw.uniform(0.001, MOST_SPARE - 0.001))
        return TightPlan(model, fields, subject, prediction)


def run_plan(bench: Bench, plan: TightPlan, card_bytes: int | None = None) -> Peaks:
    """Raises `OutOfMemoryError` if the plan does not fit after all."""
    program, load = plan.prediction.program, plan.prediction.expert_load
    with bench.loaded(plan.subject, program, card_bytes or plan.card_bytes, load) as training:
        bench.on_workers(watching.take_memory_use)
        peaks = [training.step(batch_of(plan.subject)).peak_memory_bytes for _ in range(_STEPS)]
        held, retries = zip(*bench.on_workers(watching.take_memory_use), strict=True)
    return Peaks(max(filter(None, peaks)), max(held), max(retries))


def _fields(draw: random.Random, model: str) -> dict[str, Any]:
    pp = draw.choice((1, 2) if model == "moe" else (1, 2, 2, 4))
    tp = draw.choice([size for size in (1, 1, 2) if pp * size <= RANKS])
    dp = RANKS // (pp * tp)
    fields = {
        "pp": pp,
        "dp": dp,
        "tp": tp,
        "microbatches": draw.choice((2, 4, 8)),
        "recompute": draw.choice(("none", "none", "selective", "full")),
    }
    if pp > 1:
        fields["schedule"] = draw.choice(FAMILIES)
    if dp > 1:
        fields["zero"] = draw.randrange(4)
    if tp > 1:
        fields["sequence_parallel"] = draw.random() < 0.5
    if model == "moe":
        fields["ep"] = draw.choice((2, dp * tp))
    return fields


def _on_small_cards(program: Program, expert_load: float, spare: float) -> Prediction:
    profile = load_profile("h100")
    roomy = simulate(program, Cluster(profile), expert_load=expert_load)
    room = roomy.room
    free = room.usable_bytes + room.fragmentation_bytes
    wanted = roomy.peak_memory_bytes / (1 - spare) * free / room.usable_bytes
    cluster = Cluster(profile, memory_gib=(room.total_bytes - free + wanted) / GIB)
    return simulate(program, cluster, expert_load=expert_load)
