"""`schedule = "auto"`, from strategy to plans and training."""

import json

import pytest

from piper import Strategy
from piper.compiler.auto.prices import nominal_prices
from piper.compiler.auto.probes import Probes
from piper.compiler.compile import compile_subject
from piper.errors import InputError
from piper.ir.analysis.memory import peak_bytes
from piper.ir.instructions import Communication
from piper.schedules.families import FAMILIES
from profiles import Cluster, load_profile
from sim import FixedCosts, simulate
from sim.planning import balanced_stages, compile_for_cluster
from tests.oracle import MOE, assert_trains_like_one_process, subject_of, tokens

H100 = Cluster(load_profile("h100"))


class Small(Cluster):
    """A device whose tensors may fill exactly so many bytes."""

    def __init__(self, nbytes):
        super().__init__(H100.profile)
        self.nbytes = nbytes

    def room(self, communicator_bytes=0):
        return super().room(communicator_bytes)._replace(usable_bytes=self.nbytes)


def slots(program):
    return [slot for d in program.directives if d["op"] == "order" for slot in d["filters"]]


def peak(program):
    return max(map(peak_bytes, program.plans))


def families(subject, **fields):
    for name in FAMILIES:
        try:
            yield compile_subject(subject, Strategy(schedule=name, **fields))
        except InputError:
            continue


def layer_costs(weights, head=0.0, hop=0.05):
    """Each pass of layer i takes weights[i]. The first kernel of a chunk pays for all of it."""

    def seconds(origin):
        tags = dict(origin.tags)
        weight = weights[tags["LAYER"]] if "ATTN" in tags else head * ("HEAD" in tags)
        return weight * (2 if origin.pass_ == "B" else 1)

    return FixedCosts(H100, seconds, hop)


@pytest.mark.parametrize(
    ("shape", "fields"),
    [
        ({}, {"pp": 4, "microbatches": 8, "virtual_stages": 1, "in_flight": 8}),
        ({}, {"pp": 2, "dp": 2, "microbatches": 4, "zero": 3, "recompute": ["full", "none"]}),
        ({"tied_embeddings": True}, {"pp": 2, "tp": 2, "microbatches": 4, "virtual_stages": 3}),
        (MOE, {"pp": 2, "dp": 2, "ep": 2, "microbatches": 4, "in_flight": 4}),
    ],
)
def test_it_trains_like_one_process(workers, shape, fields):
    strategy = Strategy(schedule="auto", **fields)
    batches = [tokens(0), tokens(1)]
    assert_trains_like_one_process(workers, subject_of(**shape), strategy, batches)


def test_its_directives_are_plain_and_repeatable():
    subject, strategy = subject_of(), Strategy(pp=2, microbatches=8, schedule="auto")
    first, second = (compile_for_cluster(subject, strategy, H100) for _ in range(2))
    assert first.directives == second.directives
    again = compile_subject(subject, json.loads(json.dumps(first.directives)))
    assert simulate(again, H100).step_seconds == simulate(first, H100).step_seconds


@pytest.mark.parametrize(
    ("shape", "fields"),
    [({}, {}), ({}, {"recompute": "full", "zero": 3}), (MOE, {"ep": 2, "zero": 2})],
)
def test_it_fits_and_no_family_that_fits_is_faster(shape, fields):
    subject = subject_of(samples=64, **shape)
    fields = {"pp": 2, "dp": 2, "microbatches": 4, **fields}
    named = [(peak(p), simulate(p, H100).step_seconds) for p in families(subject, **fields)]
    sizes = sorted(nbytes for nbytes, _ in named)
    for limit in (sizes[0], sizes[3], sizes[-1]):
        program = compile_for_cluster(subject, Strategy(schedule="auto", **fields), Small(limit))
        assert peak(program) <= limit
        fastest = min(seconds for nbytes, seconds in named if nbytes <= limit)
        assert simulate(program, H100).step_seconds <= fastest


def test_it_fits_where_no_family_does_and_is_lean_where_nothing_does():
    subject, fields = subject_of(samples=64, layers=8), {"pp": 4, "microbatches": 8}
    limit = int(0.8 * min(map(peak, families(subject, **fields))))
    strategy = Strategy(schedule="auto", **fields)
    assert peak(compile_for_cluster(subject, strategy, Small(limit))) <= limit
    assert peak(compile_for_cluster(subject, strategy, Small(1))) <= limit


def test_it_beats_every_family_on_uneven_stages():
    subject, costs = subject_of(layers=8), layer_costs([1, 3, 1, 1, 2, 1, 1, 2])
    fields = {"pp": 4, "microbatches": 8}
    auto = compile_for_cluster(subject, Strategy(schedule="auto", **fields), H100, costs=costs)
    named = [simulate(p, H100, costs=costs).step_seconds for p in families(subject, **fields)]
    assert len(named) == len(FAMILIES)
    assert simulate(auto, H100, costs=costs).step_seconds < 0.97 * min(named)


def test_it_overlaps_slots_only_to_hide_an_all_to_all():
    slow = Cluster(H100.profile, devices_per_node=1, inter_node_gbps=0.1)
    subject, fields = subject_of(samples=16, **MOE), {"dp": 2, "microbatches": 8}
    auto = compile_for_cluster(subject, Strategy(schedule="auto", ep=2, **fields), slow)
    plain = compile_subject(subject, Strategy(ep=2, **fields))
    assert simulate(auto, slow).step_seconds < simulate(plain, slow).step_seconds
    assert max(map(len, slots(auto))) == 2
    without = compile_for_cluster(subject, Strategy(schedule="auto", **fields), slow)
    assert max(map(len, slots(without))) == 1


@pytest.mark.parametrize(("in_flight", "most"), [(None, 4), (2, 2), (6, 6)])
def test_in_flight_caps_the_first_rank(in_flight, most):
    fields = {"pp": 4, "microbatches": 8, "virtual_stages": 1, "in_flight": in_flight}
    program = compile_subject(subject_of(layers=8), Strategy(schedule="auto", **fields))
    held = [0]
    for task in (task for slot in slots(program) for task in slot if task["PP"] == 0):
        held.append(held[-1] + {"F": 1, "B": -1, "BI": -1, "BW": 0}[task["PASS"]])
    assert max(held) == most


def test_it_orders_the_stages_that_a_file_places(workers, tmp_path):
    places = [
        {"op": "place", "filter": {"PP": stages}, "devices": [device]}
        for device, stages in enumerate(([0, 2, 3], [1]))
    ]
    (path := tmp_path / "places.json").write_text(json.dumps(places))
    strategy = Strategy(directives=path, schedule="auto", microbatches=4)
    program = assert_trains_like_one_process(workers, subject_of(), strategy, [tokens(0)])
    assert sum(task["PASS"] == "F" for slot in slots(program) for task in slot) == 16


@pytest.mark.parametrize(
    ("fields", "costs", "layers"),
    [
        ({"pp": 2}, layer_costs([5, 1, 1, 1, 1, 1, 0, 0]), (1, 7)),
        ({"pp": 3}, layer_costs([1] * 8, head=8), (4, 4, 0)),
        ({"pp": 1, "schedule": "auto"}, layer_costs([1] * 8), (8,)),
    ],
)
def test_stages_are_balanced_by_cost(fields, costs, layers):
    assert balanced_stages(subject_of(layers=8), Strategy(**fields), H100, costs=costs) == layers


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"pp": 2, "stage_layers": [1, 1, 2]}, "multiple of pp = 2"),
        ({"pp": 2, "virtual_stages": 2, "stage_layers": [2, 2]}, "there are 4 stages"),
        ({"pp": 2, "recompute": ["full"] * 3}, "recompute has 3 entries"),
        ({"pp": 8}, "too few for 8 stages"),
        ({"pp": 2, "microbatches": 3}, "8 samples does not divide into 1 replicas × 3"),
        ({"in_flight": 0.5}, "in_flight"),
        ({"in_flight": 2, "schedule": "1f1b"}, "'auto' alone"),
    ],
)
def test_refusals(fields, words):
    with pytest.raises(InputError, match=words):
        compile_subject(subject_of(), Strategy(**{"schedule": "auto", **fields}))


def test_what_a_weight_gradient_gathers_again_counts_with_it():
    def weight_seconds(sequence_parallel):
        strategy = Strategy(pp=2, tp=2, microbatches=2, sequence_parallel=sequence_parallel)
        model = subject_of()
        stages, _ = Probes(model.model, model.form.samples, strategy, nominal_prices).stages([0, 1])
        return stages[1].backward_weight.seconds

    assert weight_seconds(True) >= 0.95 * weight_seconds(False)


def test_a_later_stage_gathers_its_first_weights_before_its_input_comes():
    program = compile_subject(subject_of(), Strategy(pp=2, dp=2, microbatches=2, zero=3))
    moves = [one for one, _ in program.plans[1].entries if isinstance(one, Communication)]
    assert moves[0].purpose == "gather"
