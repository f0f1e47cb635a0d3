"""Saying why a search has no answer, or leaves some of the user's choices out."""

import math
from collections.abc import Iterator
from typing import Any

from piper.errors import InputError, several
from piper.ir.mesh import AXES, DEGREES, divisors
from piper.schedules.expand import require_experts
from piper.schedules.strategy import Strategy
from sim.planning import compile_for_cluster
from tune.space.decisions import strategy_space
from tune.space.lawful import settled_facts
from tune.space.points import Space
from tune.space.problem import Problem
from tune.space.staging import Staging


def valid_space(problem: Problem) -> Space:
    """The problem's space, unless the user's choices leave nothing in it."""
    if problem.rules and (
        faults := problem.faults(settled_facts(problem, [*Strategy.model_fields]))
    ):
        raise InputError(f"{problem.rules.title} cannot run this. {' '.join(faults)}")
    space = strategy_space(problem)
    if space.nearest({}) is None:
        raise _explain_empty(problem, space)
    return space


def _explain_empty(problem: Problem, space: Space) -> InputError:
    """Take the user's choice at the first decision with no option, and let the compiler object."""
    degrees: Any = problem.given.get("ep", [1])
    require_experts(problem.model, "ep", min(degrees))
    names = [*space.decisions]
    depth = next(d for d in range(len(names)) if not any(space.points(depth=d + 1)))
    wanted = {name: problem.given[name][0] for name in names[depth:] if name in problem.given}
    point, name = {**next(space.points(depth=depth)), **wanted}, names[depth]
    if problem.rules and (
        faults := problem.faults({**problem.fields(point), "stage_layers": None})
    ):
        return InputError(
            f"{problem.rules.title} can run no strategy with these fields. {faults[0]}"
        )
    try:
        strategy = Staging(problem).strategy(point, None)
        compile_for_cluster(problem.subject, strategy, problem.untimed_cluster, quick=True)
    except InputError as error:
        return nothing_compiles(problem, str(error))
    if name == "schedule":
        return InputError(
            "interleaved_1f1b needs virtual_stages of 2 or more. Raise it, or take 1f1b."
        )
    return InputError(f"No value of {name} agrees with the other fields. Leave some of them out.")


def nothing_compiles(problem: Problem, reason: str) -> InputError:
    """The compiler's `reason`, unless it is the batch that left only degrees that nobody chose."""
    devices, batch = problem.devices, problem.global_batch
    if reason.startswith("Offloading takes"):
        return InputError(f"No strategy in the search space fits in main memory. {reason}")
    if batch % devices == 0 or problem.given.keys() & {*AXES, "directives"}:
        return InputError(f"No strategy in the search space compiles. {reason}".strip())
    replicas = math.gcd(batch, devices)
    fewer = max(count for count in divisors(batch) if count <= devices)
    return InputError(
        f"The global batch of {batch} does not suit {devices} devices. It divides among at most "
        f"{several(replicas, 'replica')} of them, and the model cannot be spread over "
        f"{devices // replicas} devices each. Make global_batch a multiple of devices, such as "
        f"{max(1, round(batch / devices)) * devices}, or devices a divisor of it, such as {fewer}."
    )


def unusable_choices(problem: Problem) -> Iterator[str]:
    """A note for each listed degree or count that no valid strategy has."""
    if "directives" in problem.given:
        return
    for schedule in problem.given.get("schedule", ()):
        if (faults := problem.faults({"schedule": schedule, "pp": 2})) and problem.rules:
            yield f"Left out a schedule that {problem.rules.title} cannot run. {faults[0]}"
    # The decisions that follow the degrees begin with the size of a microbatch.
    begun = [*map(problem.fields, strategy_space(problem).points(depth=len(DEGREES) + 1))]
    for name in (*DEGREES, "microbatches"):
        values = {fields[name] for fields in begun}
        if left := [str(value) for value in problem.given.get(name, ()) if value not in values]:
            yield (
                f"Left out {name} = {', '.join(left)}, which cannot divide {problem.devices} "
                f"devices, {problem.model.layers} layers and a batch of {problem.global_batch}."
            )
