"""What directives mean, and what is said when they are wrong."""

import json

import pytest

from piper import PiperError, Strategy
from piper.compiler.compile import compile_subject
from piper.directives.files import write_directives
from piper.errors import InputError
from piper.ir import instructions as ir
from piper.ir.analysis.listing import listing
from tests.oracle import MOE, subject_of

PLACES = [{"op": "place", "filter": {"PP": s}, "devices": [s]} for s in range(2)]
SPLIT = {"op": "split", "filter": {}, "dim_name": "MB", "num_microbatches": 2}
COST = {"op": "cost", "filter": {}, "seconds": {"F": 1, "B": 2}}
EVERYWHERE = {"filter": {}, "devices": [0, 1]}
REPLICATED = [{"op": "place", **EVERYWHERE}, {"op": "replicate", **EVERYWHERE}]


def order(stage, tasks):
    """`tasks` is like "F0 F1+B0 B1"."""
    slots = [
        [{"PP": stage, "PASS": task[:-1], "MB": int(task[-1])} for task in slot.split("+")]
        for slot in tasks.split()
    ]
    return {"op": "order", "filters": slots}


def passes(plan):
    """The plan's passes in order, written as `order` takes them."""
    names = [
        f"{i.origin.pass_}{mb}"
        for i, mb in plan.flat()
        if isinstance(i, ir.Compute) and mb is not None
    ]
    return " ".join(
        name for name, before in zip(names, ["", *names], strict=False) if name != before
    )


def of_kind(plan, kind):
    return [i for i, _ in plan.flat() if isinstance(i, kind)]


def test_an_order_is_followed_and_microbatches_may_differ_in_their_backward():
    wanted = ["F1 F0 BI0 B1 BW0", "F0 B0 F1 B1"]
    directives = [*(order(stage, tasks) for stage, tasks in enumerate(wanted)), SPLIT, *PLACES]
    assert [passes(plan) for plan in compile_subject(subject_of(), directives).plans] == wanted


def test_work_that_no_order_names_runs_when_the_stated_costs_have_it_ready():
    def first_device(seconds):
        costs = [COST | {"filter": {"PP": 0}}, COST | {"filter": {"PP": 1}, "seconds": seconds}]
        directives = [*PLACES, SPLIT | {"num_microbatches": 4}, *costs]
        return passes(compile_subject(subject_of(), directives).plans[0])

    assert first_device({"F": 0.1, "B": 0.2}) == "F0 F1 B0 B1 F2 F3 B2 B3"
    assert first_device({"F": 3, "B": 6}) == "F0 F1 F2 F3 B0 B1 B2 B3"


def test_the_last_place_wins_and_filters_take_lists():
    directives = [
        {"op": "place", "filter": {}, "devices": [0]},
        {"op": "place", "filter": {"LAYER": [1, 3], "MLP": "*"}, "devices": [1]},
    ]
    second = compile_subject(subject_of(), directives).plans[1]
    held = {m.name.rsplit(".", 2)[0] for bucket in second.buckets for m in bucket.members}
    assert held == {"layers.1.mlp", "layers.3.mlp"}


def test_splits_nest():
    outer = SPLIT | {"dim_name": "ROUND"}
    first = {"op": "order", "filters": [[{"ROUND": 1}], [{"ROUND": 0}]]}
    place = {"op": "place", "filter": {}, "devices": [0]}
    plan = compile_subject(subject_of(), [outer, SPLIT, place, first]).plans[0]
    assert passes(plan) == "F2 B2 F3 B3 F0 B0 F1 B1"


def test_the_members_of_a_slot_hide_each_others_all_to_all():
    shard = {"op": "shard", "filter": {"EP": "*"}, "devices": [0, 1], "stream": "ep"}
    directives = [shard, *REPLICATED, SPLIT, order(0, "F0 F1+B0 B1")]
    plan = compile_subject(subject_of(**MOE), directives).plans[0]
    hidden, flying = 0, {}
    for instruction, mb in plan.entries:
        if isinstance(instruction, ir.Collective) and instruction.routing:
            flying[instruction, mb] = False
        elif isinstance(instruction, ir.Block):
            flying = {key: seen or key[1] != mb for key, seen in flying.items()}
        elif isinstance(instruction, ir.Wait):
            hidden += flying.pop((instruction.operation, mb), False)
    assert hidden == 16  # two for each of four layers, in either pass


def test_a_slot_whose_members_cannot_start_together_runs_them_in_turn():
    devices = [[0, 1], [2, 3]]
    directives = [SPLIT, order(0, "F0 B0 F1 B1"), order(1, "F0 F1+B0 B1")]
    for stage in range(2):
        where = {"filter": {"PP": stage}, "devices": devices[stage]}
        experts = where | {"filter": {"PP": stage, "EP": "*"}, "stream": "ep"}
        directives += [
            {"op": "place", **where},
            {"op": "replicate", **where},
            {"op": "shard", **experts},
        ]
    assert passes(compile_subject(subject_of(**MOE), directives).plans[1]) == "F0 B0 F1 B1"


def test_experts_may_be_sharded_over_evenly_spaced_parts():
    everywhere = {"filter": {}, "devices": [0, 1, 2, 3]}
    shards = [{"op": "shard", "filter": {"EP": "*"}, "devices": part} for part in ([0, 2], [1, 3])]
    directives = [{"op": "place", **everywhere}, *shards, {"op": "replicate", **everywhere}]
    plan = compile_subject(subject_of(**MOE), directives).plans[0]
    experts = next(bucket for bucket in plan.buckets if bucket.members[0].cut)
    assert experts.members[0].among.groups == ((0, 2), (1, 3))
    assert experts.replicas.groups == ((0, 1), (2, 3))


def test_a_bucket_is_reduced_once_as_soon_as_its_gradients_are_ready():
    strategy = Strategy(dp=2, microbatches=2, bucket_mib=0.02)
    plan = compile_subject(subject_of(), strategy).plans[0]
    reduced = [c.source for c in of_kind(plan, ir.Collective) if c.purpose == "reduce"]
    assert len(plan.buckets) > 3
    assert reduced == [bucket.gradients for bucket in reversed(plan.buckets)]
    lines = listing(plan).splitlines()
    first = next(at for at, line in enumerate(lines) if line.startswith("dp_stream"))
    assert "B[PP=0, MB=1]" in lines[first + 1]


@pytest.mark.parametrize(
    ("reshard", "gathers", "scatters"), [("pass", 4, 2), ("microbatch", 2, 2), ("step", 1, 1)]
)
def test_zero_3_reshards_as_told(reshard, gathers, scatters):
    strategy = Strategy(dp=2, microbatches=2, zero=3, reshard=reshard, prefetch=0)
    plan = compile_subject(subject_of(), strategy).plans[0]
    layer = next(b for b in plan.buckets if b.members[0].name.startswith("layers.1"))
    moves = of_kind(plan, ir.Collective)
    assert sum(move.target is layer.weights for move in moves) == gathers
    assert sum(move.source is layer.gradients for move in moves) == scatters


@pytest.mark.parametrize("prefetch", [0, 1, 2])
def test_gathers_run_ahead_by_so_many_layers(prefetch):
    plan = compile_subject(subject_of(layers=8), Strategy(dp=2, zero=3, prefetch=prefetch)).plans[0]
    weights, held, most = {bucket.weights for bucket in plan.buckets}, set(), 0
    for instruction, _ in plan.flat():
        if isinstance(instruction, ir.Allocate):
            held |= weights & {instruction.buffer}
        elif isinstance(instruction, ir.Free):
            held -= set(instruction.buffers)
        most = max(most, len(held))
    assert most == prefetch + 1


def test_written_directives_give_the_same_plans(tmp_path):
    strategy = Strategy(pp=2, dp=2, tp=2, ep=2, zero=3, schedule="dualpipe", microbatches=4)
    program = compile_subject(subject_of(**MOE), strategy)
    path = tmp_path / "schedule.json"
    write_directives(program.directives, path)
    assert json.loads(path.read_text())[0] == {"op": "format", "version": 1}
    text = path.read_text().replace("\n", "\r\n\r\n")
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_bytes(text.encode(encoding))
        for given in (path, Strategy(directives=path)):
            again = compile_subject(subject_of(**MOE), given)
            assert [*map(listing, again.plans)] == [*map(listing, program.plans)]


def test_a_file_that_only_places_takes_its_order_from_the_strategy(tmp_path):
    path = tmp_path / "places.json"
    path.write_text(json.dumps(PLACES))
    program = compile_subject(
        subject_of(), Strategy(directives=path, schedule="gpipe", microbatches=2)
    )
    assert passes(program.plans[1]).startswith("F0 F1 B")
    with pytest.raises(InputError, match="does not place its stages as schedule 'zb_v' needs"):
        compile_subject(subject_of(), Strategy(directives=path, schedule="zb_v"))
    with pytest.raises(InputError, match="zero = 3, but"):
        compile_subject(subject_of(), Strategy(directives=path, zero=3))


def test_an_order_that_deadlocks_across_devices(tmp_path):
    path = tmp_path / "schedule.json"
    path.write_text(json.dumps([*PLACES, SPLIT, order(0, "F0 B0 F1 B1"), order(1, "F0 F1 B0 B1")]))
    with pytest.raises(InputError) as refusal:
        compile_subject(subject_of(), path)
    head, *pairs, fix = str(refusal.value).splitlines()
    assert head.startswith(f"{path}, directive ")
    assert head.endswith("(order): this order deadlocks.")
    assert sorted(pairs) == [
        "  device 0 runs B[PP=0, MB=0] before F[PP=0, MB=1]",
        "  device 1 runs F[PP=1, MB=1] before B[PP=1, MB=0]",
    ]
    assert fix == "Swap either pair."


@pytest.mark.parametrize(
    ("directives", "message"),
    [
        ([{"op": "plaec"}], "directive 1: there is no op 'plaec'. Did you mean 'place'"),
        ([PLACES[0] | {"steam": "s"}], "no key 'steam'. Did you mean 'stream'"),
        ([{"op": "place", "filter": {}}], "'devices' is missing"),
        ([PLACES[0] | {"devices": [0, 0]}], "device 0 is listed twice"),
        ([PLACES[0] | {"filter": {"PP": "0"}}], "PP takes an index"),
        ([PLACES[0] | {"filter": {"PASS": "X"}}], "PASS is one of"),
        ([PLACES[0] | {"filter": {"LAYRE": 0}}], "matches nothing.* Did you mean 'LAYER'"),
        ([PLACES[0] | {"filter": {"PP": 9}}], "matches nothing. PP runs from 0 to 3"),
        ([*PLACES, order(0, "F0")], r"directive 3 \(order\).* Add a split"),
        ([*PLACES, SPLIT, order(0, "F2")], "MB runs from 0 to 1"),
        ([*PLACES, SPLIT, order(0, "B0 F0")], r"runs B\[PP=0, MB=0\] before F\[PP=0, MB=0\]"),
        ([*PLACES, {"op": "order", "filters": [{"PP": 0}]}], "a list of slots"),
        (PLACES[1:], "Nothing places embed"),
        ([], "Nothing places embed"),
        ([PLACES[0], PLACES[1] | {"devices": [2]}], "nothing on device 1"),
        ([PLACES[0], PLACES[1] | {"devices": [1, 2]}], "equally many"),
        (REPLICATED[:1], "Add a replicate directive"),
        ([REPLICATED[0], REPLICATED[1] | {"devices": [0]}], "same devices as its place"),
        ([*REPLICATED, {"op": "shard", **EVERYWHERE}], "not an expert region"),
        ([*PLACES, SPLIT | {"filter": {"PP": 0}}], "leaves out"),
        ([*PLACES, SPLIT | {"num_microbatches": 3}], "8 samples does not divide"),
        ([*PLACES, {"op": "stages", "layers": [2, 1]}], "hold 3 layers, but the model has 4"),
        ([*PLACES, COST | {"seconds": {"F": -1}}], r"directive 3 \(cost\).*seconds"),
        ([*PLACES, COST | {"seconds": {"W": 1}}], r"directive 3 \(cost\).*'BW'"),
        ([*PLACES, COST | {"filter": {"PASS": "F"}}], "all passes and microbatches alike"),
        ([{"op": "format", "version": 2}], "Upgrade"),
    ],
)
def test_bad_directives(directives, message):
    with pytest.raises(InputError, match=message):
        compile_subject(subject_of(), directives)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n{"op": "place",}]', "line 2, column"),
        ('{"op": "place"}', "JSON array"),
        ('[{"op": "place", "op": "split"}]', "'op' appears twice"),
        ("[" * 100_000, "nested"),
        ("", "is empty"),
    ],
    ids=range(5),
)
def test_bad_schedule_files(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(InputError, match=f"bad.json.*{message}"):
        compile_subject(subject_of(), tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"microbatchs": 2}, "Did you mean 'microbatches'"),
        ({"pp": 0}, "pp = 0"),
        ({"zero": 4}, "zero = 4"),
        ({"schedule": "gpipi"}, "Did you mean 'gpipe'"),
        ({"dp": 2, "ep": 4}, "must divide"),
        ({"dp": 2, "ep": 2}, "no experts"),
        ({"pp": 8}, "4 layers, too few for 8 stages"),
        ({"pp": 2, "stage_layers": [4]}, "2 stages"),
        ({"pp": 2, "recompute": ["full"] * 3}, "2 stages"),
        ({"mesh_order": ["tp", "dp"]}, "once each"),
    ],
)
def test_bad_strategies(fields, message):
    with pytest.raises(PiperError, match=message):
        compile_subject(subject_of(), Strategy(**fields))
