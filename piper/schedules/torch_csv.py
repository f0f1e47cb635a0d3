"""A program's order as the compute-only schedule CSV of `torch.distributed.pipelining`."""

import itertools
import math
from collections.abc import Iterator

from piper.errors import InputError, PlanError
from piper.ir import instructions as ir
from piper.ir.plan import Plan, Program
from piper.schedules.auto.replay import replay
from piper.schedules.auto.workload import PassCost, Stage, Workload
from piper.schedules.slots import Slot, Task

CSV_FILE = "schedule.csv"

_LETTERS = {"F": "F", "B": "B", "BI": "I", "BW": "W"}


def schedule_csv(program: Program) -> str:
    """A row of actions for each pipeline rank, in the order of their first devices.

    Raises `InputError` if PyTorch could not run the program's order.
    """
    if len(program.plans) < 2:
        raise _refusal("it has no pipeline")
    _check_whole_stages(program)
    rows = [_slots(plan) for plan in sorted(program.plans, key=lambda plan: min(plan.devices))]
    homes = _homes(rows)
    for rank, row in enumerate(rows):
        row.extend(_idle_backwards(row, [s for s, r in enumerate(homes) if r == rank], program))
    _check_runnable(rows, homes, program.microbatches)
    return "".join(",".join(map(_action, row)) + "\n" for row in rows)


def _refusal(reason: str) -> InputError:
    return InputError(f"The plan has no schedule CSV for PyTorch, since {reason}.")


def _action(slot: Slot) -> str:
    actions = [f"{stage}{_LETTERS[pass_]}{mb}" for stage, mb, pass_ in slot]
    return actions[0] if len(slot) == 1 else f"({';'.join(actions)})OVERLAP_F_B"


def _check_whole_stages(program: Program) -> None:
    named = {"PP", "PASS", *(d["dim_name"] for d in program.directives if d["op"] == "split")}
    for directive in program.directives:
        slots = directive.get("filters")
        for filter_ in itertools.chain.from_iterable(slots if isinstance(slots, list) else ()):
            for tag in sorted(filter_.keys() - named):
                raise _refusal(f"it orders parts of a stage, by {tag}, and PyTorch only whole ones")


def _slots(plan: Plan) -> list[Slot]:
    """PyTorch overlaps a forward with a whole backward pass. Other mates run in turn."""
    extents = _extents(plan)
    slots: list[Slot] = []
    for task, (first, _) in extents.items():
        stage, mb, pass_ = task
        # Where one half has no work, the other is the whole backward pass.
        other = {"BI": Task(stage, mb, "BW"), "BW": Task(stage, mb, "BI")}.get(pass_, task)
        before = slots[-1] if slots else ()
        if other not in extents:
            slots.append((Task(stage, mb, "B"),))
        elif [t.pass_ for t in (*before, task)] == ["F", "B"] and extents[before[0]][1] > first:
            slots[-1] += (task,)
        else:
            slots.append((task,))
    return slots


def _extents(plan: Plan) -> dict[Task, tuple[int, int]]:
    """The first and last entry of each pass, in the order in which the passes begin."""
    extents: dict[Task, tuple[int, int]] = {}
    for at, (instruction, mb) in enumerate(plan.entries):
        inner = instruction.instructions if isinstance(instruction, ir.Block) else ()
        origins = (i.origin for i in inner if isinstance(i, ir.Compute))
        origin = next((origin for origin in origins if origin.pass_ in _LETTERS), None)
        if origin and mb is not None:
            stage = dict(origin.tags).get("PP")
            if stage is None:
                raise _refusal(f"{origin.module or 'a part of the model'} is in no PP stage")
            task = Task(stage, mb, origin.pass_)  # type: ignore[arg-type]
            extents[task] = (extents.get(task, (at,))[0], at)
    return extents


def _homes(rows: list[list[Slot]]) -> list[int]:
    homes: dict[int, int] = {}
    for rank, row in enumerate(rows):
        for task in itertools.chain.from_iterable(row):
            if homes.setdefault(task.stage, rank) != rank:
                raise _refusal(f"stage {task.stage} runs on two ranks, and in PyTorch on one")
    for stage in set(range(max(homes))) - homes.keys():
        raise _refusal(f"stage {stage} has no work")
    return [rank for _, rank in sorted(homes.items())]


def _idle_backwards(row: list[Slot], stages: list[int], program: Program) -> Iterator[Slot]:
    """PyTorch wants a backward pass even of a stage that is frozen."""
    done = {task[:2] for slot in row for task in slot if task.pass_ != "F"}
    for mb, stage in itertools.product(range(program.microbatches), reversed(stages)):
        if (stage, mb) not in done:
            yield (Task(stage, mb, "B"),)


def _check_runnable(rows: list[list[Slot]], homes: list[int], microbatches: int) -> None:
    last = [task for slot in rows[homes[-1]] for task in slot if task.stage == len(homes) - 1]
    if [task.microbatch for task in last if task.pass_ == "F"] != list(range(microbatches)):
        raise _refusal("its last stage takes microbatches out of turn, so losses would be mixed up")
    stages = tuple(
        Stage(rank, PassCost(1), PassCost(1), PassCost(1), PassCost(1)) for rank in homes
    )
    try:
        replay(Workload(stages, microbatches, (math.inf,) * len(rows)), rows)
    except PlanError:
        raise _refusal("its stages run side by side, and PyTorch's form a chain") from None
