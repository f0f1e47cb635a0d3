"""The space of strategies, built from the declarations of `Strategy`'s fields.

A field that declares its choices is searched with no code here. The rules below and in `rules.py`
are for the fields whose valid values depend on the model, the batch or the cluster.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from piper.directives.files import read_directives
from piper.ir.instructions import COMPUTE_STREAM, Communication
from piper.ir.mesh import AXES, Mesh, divisors
from piper.schedules.strategy import Strategy
from piper.schedules.streams import STREAM_USES
from sim.planning import compile_for_cluster
from tune.space.lawful import lawful
from tune.space.layouts import layouts, microbatch_sizes
from tune.space.points import Decision, Space
from tune.space.problem import Problem
from tune.space.rules import RULES, bucket_sizes, declared_decision, first_of_each
from tune.space.staging import (
    AUTO,
    BALANCED,
    EVEN,
    STREAM_PREFIX,
    even_layers,
    homes_of,
    lone_stages,
)

_MOST_VIRTUAL = 12
_RECOMPUTED_SHARES = tuple(eighths / 8 for eighths in range(8, 0, -1))


def strategy_space(problem: Problem) -> Space:
    """Every strategy that the user's choices leave open, each in one canonical form."""
    from_file = "directives" in problem.given
    ruled = _left_by_file(problem) if from_file else [*_degrees(problem), *_pipeline(problem)]
    decisions = {decision.name: decision for decision in ruled}
    for name, declared in Strategy.declarations().items():
        if name in decisions or (name == "microbatches" and "samples" in decisions):
            continue
        if from_file or not declared.choices:
            given = problem.given.get(name) or problem.limited.get(name)
            decisions |= {name: _always(name, given)} if given else {}
        else:
            decisions[name] = RULES.get(name, declared_decision)(problem, name)
    streams = () if from_file or problem.framework else _streams(problem)
    return Space(lawful(problem, [*decisions.values(), *streams]))


def _always(name: str, choices: tuple[Hashable, ...]) -> Decision:
    """A decision that the earlier ones do not narrow."""
    return Decision(name, choices, lambda at: choices)


def _degrees(problem: Problem) -> Iterator[Decision]:
    """`dp` comes after the other axes, and takes the devices that they leave."""
    meshes, names = layouts(problem), sorted(AXES, key="dp".__eq__)
    for count, name in enumerate(names):
        begun = {tuple(mesh[axis] for axis in names[: count + 1]) for mesh in meshes}

        def continues(at: Any, n: int, begun: Any = begun, before: Any = names[:count]) -> bool:
            return (*map(at.get, before), n) in begun

        yield declared_decision(problem, name, sorted({mesh[name] for mesh in meshes}), continues)
    experts = divisors(problem.experts)
    inner: Any = problem.given.get("etp", [1])
    least = min(degree or 1 for degree in inner)
    yield declared_decision(
        problem, "ep", experts, lambda at, n: Mesh.of({**at, "ep": n, "etp": least}).holds_experts
    )


def _pipeline(problem: Problem) -> Iterator[Decision]:
    given = problem.given
    # The user's own cuts may give the embedding and the head a stage each.
    most_stages = problem.model.layers + 2 * ("stage_layers" in given)

    only_even = bool(problem.rules and problem.rules.even)

    def stages(at: Any) -> int:
        return len(homes_of(at["schedule"], at["pp"], at["virtual_stages"]))

    def virtual_is_valid(at: Any, count: int | None) -> bool:
        schedule = at["schedule"]
        if schedule == "interleaved_1f1b" and count in (None, 1):
            return False
        if "virtual_stages" not in given:
            if schedule == AUTO:  # given no number, it would try them all in one trial
                if count not in (1, 2, 4):
                    return False
            elif count == 1 or (count and schedule not in ("interleaved_1f1b", "gpipe")):
                return False
            if count and count not in usual and not even_layers(problem, at["pp"] * count):
                return False
        return 0 < len(homes_of(schedule, at["pp"], count)) <= most_stages

    def family_is_valid(at: Any, schedule: str) -> bool:
        capped = "in_flight" in given and "schedule" not in given
        at = {**at, "schedule": schedule}
        return (schedule == AUTO or not capped) and any(
            virtual_is_valid(at, count) for count in virtual.choices
        )

    def cuts_match(at: Any, layers: Any) -> bool:
        if layers == EVEN:
            is_pipeline = at["pp"] > 1 and at["schedule"] != AUTO
            return is_pipeline and bool(even_layers(problem, stages(at)))
        if layers == BALANCED:
            return at["pp"] > 1 and not only_even
        if layers is None:
            return (at["schedule"] != AUTO and not only_even) or at["pp"] == 1
        return len(layers) == stages(at)

    def modes_match(at: Any, modes: str | tuple[str, ...]) -> bool:
        return isinstance(modes, str) or len(modes) in (stages(at), at["pp"])

    def recomputes(at: Any, modes: str | tuple[str, ...]) -> bool:
        counts_layers = "recompute_layers" in given or given.get("recompute_every", (1,)) != (1,)
        return modes_match(at, modes) and not (counts_layers and modes == "none")

    def shares(at: Any) -> list[Hashable]:
        """The shares of the stages that may recompute so much, while the rest do one mode less."""
        if "recompute" in given or at["recompute"] == "none":
            return [1.0]
        count = max(stages(at), lone_stages(problem, at))
        if problem.rules:  # whose stages recompute alike, but maybe only their first layers
            is_counted = problem.rules.counts_layers and "recompute_layers" not in given
            count = -(-problem.model.layers // stages(at)) if is_counted else 1
        return first_of_each(_RECOMPUTED_SHARES, lambda share: math.ceil(share * count))

    # Other counts than the usual ones are tried where they divide the layers evenly.
    usual: Any = Strategy.declarations()["virtual_stages"].choices
    depths = {mesh["pp"] for mesh in layouts(problem)} - {1}
    even = {n for n in range(2, _MOST_VIRTUAL + 1) for pp in depths if even_layers(problem, pp * n)}
    counts = sorted({*usual, *even}, key=lambda count: count or 0)
    virtual: Any = declared_decision(problem, "virtual_stages", counts, virtual_is_valid)
    yield _samples(problem, "dp", {mesh["dp"] for mesh in layouts(problem)})
    yield declared_decision(problem, "schedule", valid=family_is_valid)
    yield virtual
    cuts = (EVEN, BALANCED, None) if problem.rules else (BALANCED, None)
    yield declared_decision(problem, "stage_layers", cuts, cuts_match)
    yield declared_decision(problem, "recompute", valid=recomputes)
    yield Decision(
        "recomputed", (1.0,) if "recompute" in given else _RECOMPUTED_SHARES, shares, True
    )
    if caps := given.get("in_flight"):
        yield Decision(
            "in_flight", (None, *caps), lambda at: caps if at["schedule"] == AUTO else [None]
        )


def _samples(problem: Problem, replicas_name: str, replicas: set[int]) -> Decision:
    sizes: Any = {count: microbatch_sizes(problem, count) for count in replicas}
    choices = tuple(sorted({size for some in sizes.values() for size in some}))
    return Decision("samples", choices, lambda at: sizes[at[replicas_name]], True, True)


def _streams(problem: Problem) -> Iterator[Decision]:
    """The user's choices are whole tables. Without any, each kind of communication is decided."""
    for purpose, use in () if "streams" in problem.given else STREAM_USES.items():

        def options(at: Any, use: Any = use) -> Sequence[Hashable]:
            return (None, *use.others) if use.matters(problem.fields(at)) else (None,)

        yield Decision(STREAM_PREFIX + purpose, (None, *use.others), options)


def _left_by_file(problem: Problem) -> Iterator[Decision]:
    """Compile the user's file as it stands, which shows its faults and what it leaves open."""
    firsts: dict[str, Any] = {name: values[0] for name, values in problem.given.items()}
    firsts["streams"] = dict(firsts.get("streams", ()))
    splits = any(entry.raw["op"] == "split" for entry in read_directives(firsts["directives"]))
    if not splits and len(problem.given.get("microbatches", ())) > 1:
        del firsts["microbatches"]
    program = compile_for_cluster(problem.subject, Strategy(**firsts), problem.cluster, quick=True)
    instructions = (instruction for plan in program.plans for instruction, _ in plan.flat())
    purposes = {one.purpose for one in instructions if isinstance(one, Communication)}
    if not splits:
        yield _always("replicas", (program.replicas,))
        yield _samples(problem, "replicas", {program.replicas})
    buckets = bucket_sizes(problem, "bucket_mib")
    sizes = buckets.choices if "reduce" in purposes else buckets.choices[:1]
    yield replace(buckets, options=lambda at: sizes)
    for purpose, use in () if "streams" in problem.given else STREAM_USES.items():
        if purpose in purposes:  # None keeps the file's stream, whichever that is
            choices = dict.fromkeys((None, *use.others, use.default, COMPUTE_STREAM))
            yield _always(STREAM_PREFIX + purpose, tuple(choices))
