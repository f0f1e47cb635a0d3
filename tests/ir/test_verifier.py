"""The verifier objects to broken plans, and random directives never give one."""

import collections
import copy
import os
import random
from dataclasses import replace
from typing import get_args

import pytest

from piper import Strategy
from piper.compiler.compile import compile_subject
from piper.errors import InputError, PlanError
from piper.ir import instructions as ir
from piper.ir.analysis.verify import verify
from piper.ir.choices import ContextExchange, RemadeOps
from piper.schedules.expand import expand
from piper.schedules.families import FAMILIES
from profiles import Cluster, load_profile
from sim import simulate
from tests.oracle import MOE, assert_trains_like_one_process, subject_of, tokens

PROGRAMS = int(os.environ.get("PIPER_PROGRAMS", "1000"))
EXCHANGES = get_args(ContextExchange)
SHAPE = MOE | {"tied_embeddings": True, "dense_layers": 2, "bias_update_rate": 0.05}


@pytest.fixture(scope="module")
def plans():
    strategy = Strategy(pp=2, dp=2, ep=2, zero=3, microbatches=2, schedule="dualpipev")
    return compile_subject(subject_of(**SHAPE), strategy).plans


def without(plans, which, at):
    entries = plans[which].entries
    changed = replace(plans[which], entries=entries[:at] + entries[at + 1 :])
    return [changed if plan is plans[which] else plan for plan in plans]


def is_needed(entries, at):
    """A wait is idle if, by the next instruction, there is one for a later operation on its
    stream."""
    wait, scope = entries[at]
    start = max(i for i in range(at) if entries[i] == (wait.operation, scope))
    later = {
        entry
        for entry in entries[start + 1 : at]
        if getattr(entry[0], "stream", None) == wait.operation.stream
    }
    return not later


def test_removing_a_needed_wait(plans):
    removed = collections.Counter()
    for which, plan in enumerate(plans):
        for at, (instruction, _) in enumerate(plan.entries):
            if isinstance(instruction, ir.Wait | ir.HostWait) and is_needed(plan.entries, at):
                with pytest.raises(PlanError, match="wait"):
                    verify(without(plans, which, at))
                removed[instruction.operation.purpose] += 1
    assert removed.keys() == {"pp", "ep", "gather", "reduce"}


@pytest.mark.parametrize("kind", [ir.Allocate, ir.Free, ir.Send, ir.Receive, ir.Block])
def test_removing_anything_else(plans, kind):
    places = [at for at, entry in enumerate(plans[0].entries) if isinstance(entry[0], kind)]
    assert places
    for at in places[:5]:
        with pytest.raises(PlanError):
            verify(without(plans, 0, at))


def test_gradients_that_are_not_cleared(plans):
    at = [at for at, entry in enumerate(plans[0].entries) if isinstance(entry[0], ir.Zero)][1]
    with pytest.raises(PlanError, match="read before anything is written"):
        verify(without(plans, 0, at))


def test_two_devices_that_both_send_first():
    first, second = compile_subject(subject_of(), Strategy(pp=2, microbatches=2)).plans
    entries = list(second.entries)
    late = next(e for e in entries if isinstance(e[0], ir.Receive) and e[1] == 1)
    entries.remove(late)
    entries.insert(next(i for i, e in enumerate(entries) if isinstance(e[0], ir.Send)) + 1, late)
    with pytest.raises(PlanError, match="deadlock"):
        verify([first, replace(second, entries=tuple(entries))])


def random_filter(rng):
    choices = {
        "PP": [0, 1, 2, "*", [0, 1], "-"],
        "LAYER": [0, 1, 3, "*", "-", [1, 2]],
        "MB": [0, 1, 3, [0, 1]],
        "EP": ["*", "-", 0],
        "ATTN": ["*", 2],
        "PASS": ["F", "B", "BI", "BW"],
    }
    return {tag: rng.choice(choices[tag]) for tag in rng.sample(list(choices), rng.randint(0, 2))}


def mutate(rng, directives):
    """One random change, which may well leave the program valid."""
    directive = rng.choice(directives)
    lists = [d["devices"] for d in directives if isinstance(d.get("devices"), list)] or [[0]]
    slots = directive.get("filters")
    match rng.randrange(12):
        case 0:
            directives.remove(directive)
        case 1 | 2 if isinstance(slots, list) and len(slots) > 1:
            at = rng.randrange(len(slots) - 1)
            pair = slots[at : at + 2]
            slots[at : at + 2] = rng.choice([pair[::-1], [pair[0] + pair[1]], pair[:1]])
        case 3:
            directives.append(
                {"op": "place", "filter": random_filter(rng), "devices": rng.choice(lists)}
            )
            directives += [{"op": "replicate", "filter": {}, "devices": each} for each in lists]
        case 4:
            slots = [
                [random_filter(rng) for _ in range(rng.randint(1, 2))]
                for _ in range(rng.randint(1, 3))
            ]
            directives.append({"op": "order", "filters": slots})
        case 5:
            directives.append(
                {
                    "op": "recompute",
                    "filter": random_filter(rng),
                    "mode": rng.choice(["full", "selective"]),
                }
            )
        case 6:
            level = rng.choice(["shard_optimizer", "shard_grads", "shard_params"])
            directives.append(
                {
                    "op": "replicate",
                    "filter": random_filter(rng),
                    "devices": rng.choice(lists),
                    level: True,
                }
            )
        case 7:
            nonsense = [None, -1, 0, 2, "x", [], [1, 0], [0, 2], {}, 1.5, True, random_filter(rng)]
            directive[rng.choice(list(directive))] = rng.choice(nonsense)
        case 8 | 9 | 10:
            further = [
                {"op": "offload", "what": rng.choice(["optimizer", "activations"])},
                {"op": "offload", "what": "activations", "stream": rng.choice(["compute", "s"])},
                {"op": "recompute", "ops": rng.sample(get_args(RemadeOps), 2)},
                {"op": "reserve_sms", "count": 8},
                {"op": "shard_context", "size": 2, "exchange": rng.choice(EXCHANGES)},
            ]
            directives.append(rng.choice(further) | {"filter": random_filter(rng)})
        case _:
            rng.shuffle(directives)


def random_program(seed):
    rng = random.Random(seed)
    dp, tp, cp = rng.choice([(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (2, 2, 1), (2, 1, 2)])
    ep = rng.choice([1, 2, 4][: (dp * tp * cp).bit_length()])
    etp = rng.choice([None, dp * tp * cp // ep])
    strategy = Strategy(
        pp=2,
        dp=dp,
        tp=tp,
        cp=cp,
        cp_exchange=rng.choice(EXCHANGES),
        ep=ep,
        etp=etp,
        ep_per_node=rng.choice([None, etp or 1]),
        dp_shard=rng.choice([None, 1]),
        offload=rng.sample(["optimizer", "activations"], rng.choice([0, 0, 1, 2])),
        schedule=rng.choice(list(FAMILIES)),
        microbatches=rng.choice([1, 2, 4]),
        zero=rng.randrange(4),
        sequence_parallel=rng.random() < 0.5,
        streams={
            kind: rng.choice(["compute", "s"])
            for kind in ("pp", "ep", "reduce", "tp", "cp", "offload")
            if rng.random() < 0.3
        },
    )
    directives = copy.deepcopy(expand(strategy, subject_of(**SHAPE).model))
    for _ in range(rng.randint(1, 3)):
        mutate(rng, directives)
    return directives


def test_random_programs_are_simulated_to_the_end_or_refused():
    """`PIPER_PROGRAMS=5000` runs more of them."""
    cluster, outcomes = Cluster(load_profile("h100")), collections.Counter()
    for seed in range(PROGRAMS):
        try:
            program = compile_subject(subject_of(**SHAPE), random_program(seed))
        except InputError as refusal:
            assert str(refusal).endswith((".", "?")), seed
            outcomes["refused"] += 1
        except Exception as fault:
            raise AssertionError(f"seed {seed}") from fault
        else:
            assert simulate(program, cluster).step_seconds > 0, seed
            outcomes["simulated"] += 1
    print(outcomes)
    assert min(outcomes["refused"], outcomes["simulated"]) > PROGRAMS // 5


def test_random_programs_that_are_accepted_train_correctly(workers):
    subject, trained = subject_of(**SHAPE), 0
    for seed in range(PROGRAMS // 10):
        directives = random_program(seed)
        try:
            devices = compile_subject(subject, directives).devices
        except InputError:
            continue
        if devices <= 4:
            print(seed)
            assert_trains_like_one_process(workers, subject, directives, [tokens(seed)])
            trained += 1
    assert trained > PROGRAMS // 50
