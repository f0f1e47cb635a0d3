"""The pipeline builders, judged by a timing model that shares no code with the simulator."""

import csv
import itertools
import re
from collections import Counter
from pathlib import Path

import pytest

from piper.errors import InputError
from piper.schedules import backward, backward_input, backward_weight, forward, overlap
from piper.schedules.families import FAMILIES, build, stage_count

TORCH_ORDER = Path(__file__).parents[3] / "shared/data/schedules/torch-dualpipev-pp2-m4.csv"
LOOPED = ("gpipe", "interleaved_1f1b")
VARIANTS = [(name, v) for name in FAMILIES for v in ((1, 2, 3, 4) if name in LOOPED else (None,))]
F, B, W = 10, 11, 6  # forward, input gradient and weight gradient, in any unit of time
FULL = [(2, 4), (3, 12), (4, 8), (8, 24)]  # ranks and microbatches that fill the pipeline


class Deadlock(Exception):
    pass


def needs(task, stages):
    """The result that a task waits for; B and BI give the same one."""
    stage, mb, pass_ = task
    if pass_ == "F":
        return (stage - 1, mb, "F") if stage else None
    if pass_ == "BW":
        return (stage, mb, "B")
    return (stage + 1, mb, "B") if stage + 1 < stages else (stage, mb, "F")


def spans(pipeline, f=F, b=B, w=W, hop=0, saved_by_overlap=0):
    """Each rank's first start and last end. A slot needs all inputs first and sends last."""
    cost = {"F": f, "B": b + w, "BI": b, "BW": w}
    todo = [list(reversed(slots)) for slots in pipeline.slots]
    first, clock, done = {}, [0] * len(todo), {}
    while any(todo):
        before = len(done)
        for rank, slots in enumerate(todo):
            while slots:
                inputs = [need for task in slots[-1] if (need := needs(task, pipeline.stages))]
                if any(need not in done for need in inputs):
                    break
                slot = slots.pop()
                arrivals = [end + hop * (sender != rank) for end, sender in map(done.get, inputs)]
                start = max([clock[rank], *arrivals])
                first.setdefault(rank, start)
                busy = sum(cost[task.pass_] for task in slot) - saved_by_overlap * (len(slot) > 1)
                clock[rank] = start + busy
                for stage, mb, pass_ in slot:
                    done[stage, mb, "B" if pass_ == "BI" else pass_] = clock[rank], rank
        if len(done) == before:
            raise Deadlock
    return [(first[rank], end) for rank, end in enumerate(clock)]


def step_time(pipeline, **costs):
    return max(end for _, end in spans(pipeline, **costs))


def peaks(pipeline, until_b=1, until_w=1):
    """Each rank's most activation memory, given what one stage holds for one microbatch."""
    change = {"F": until_b, "B": -until_b, "BI": until_w - until_b, "BW": -until_w}
    return [
        max(itertools.accumulate(change[task.pass_] for slot in slots for task in slot))
        for slots in pipeline.slots
    ]


def test_the_timing_model_sees_a_deadlock():
    def crossed(rank, ranks, microbatches):
        eager = [forward(0, 0), backward(0, 0), forward(0, 1), backward(0, 1)]
        return [forward(1, 0), forward(1, 1), backward(1, 0), backward(1, 1)] if rank else eager

    with pytest.raises(Deadlock):
        spans(build(crossed, 2, 2))


@pytest.mark.parametrize(("name", "virtual"), VARIANTS)
def test_every_size_is_complete_free_of_deadlock_and_no_slower_than_1f1b(name, virtual):
    all_ranks = range(2, 9, 2) if name == "dualpipe" else range(1, 9)
    for ranks, microbatches in itertools.product(all_ranks, range(1, 21)):
        pipeline = build(name, ranks, microbatches, virtual)
        stages = ranks * (virtual or (2 if name in ("zb_v", "dualpipev") else 1))
        assert pipeline.stages == stage_count(name, ranks, virtual) == stages
        ran = Counter(
            (stage, mb, part)
            for slot in itertools.chain(*pipeline.slots)
            for stage, mb, pass_ in slot
            for part in (("BI", "BW") if pass_ == "B" else (pass_,))
        )
        assert ran == Counter(
            itertools.product(range(stages), range(microbatches), ("F", "BI", "BW"))
        )
        assert step_time(pipeline) <= (microbatches + ranks - 1) * (F + B + W) * stages // ranks


@pytest.mark.parametrize(("p", "m"), FULL)
class TestClosedForms:
    """From Table 2 and section 6 of "Zero Bubble Pipeline Parallelism" (Qi et al., 2024), Hugging
    Face's "Ultra-Scale Playbook", Korthikanti et al. (2022) and DeepSeek's DualPipe repository."""

    @pytest.mark.parametrize("v", [1, 2, 3])
    def test_gpipe(self, p, m, v):
        pipeline = build("gpipe", p, m, v)
        assert step_time(pipeline) == (v * m + p - 1) * (F + B + W)
        assert max(peaks(pipeline)) == v * m

    def test_1f1b(self, p, m):
        pipeline = build("1f1b", p, m)
        assert step_time(pipeline) == (m + p - 1) * (F + B + W)
        assert peaks(pipeline) == [p - rank for rank in range(p)]

    @pytest.mark.parametrize("v", [1, 2, 3, 4])
    def test_interleaved(self, p, m, v):
        pipeline = build("interleaved_1f1b", p, m, v)
        assert step_time(pipeline) == (v * m + p - 1) * (F + B + W)
        assert max(peaks(pipeline)) == p * v + p - 1

    def test_zerobubble(self, p, m):
        pipeline = build("zerobubble", p, m)
        assert step_time(pipeline) - m * (F + B + W) == (p - 1) * (F + B - W)
        assert peaks(pipeline, 5, 3) == [(p - rank) * 5 + rank * 3 for rank in range(p)]

    def test_zb_v(self, p, m):
        pipeline = build("zb_v", p, m)
        assert {end - start for start, end in spans(pipeline, 1, 1, 1)} == {2 * m * 3}
        assert peaks(pipeline) == [2 * p] * p

    @pytest.mark.parametrize("name", ["dualpipe", "dualpipev"])
    @pytest.mark.parametrize("saved", [0, 2])
    def test_dualpipe(self, p, m, name, saved):
        stages, m = 2 * p, 2 * m
        pipeline = build(name, stages, 2 * m) if name == "dualpipe" else build(name, p, m)
        f, b, w = 10, 10, 6
        overlapped = f + b + w - saved
        pairs = max(sum(len(slot) > 1 for slot in slots) for slots in pipeline.slots)
        busy = 2 * m * (f + b + w) - pairs * saved  # on the rank that idles longest
        idle = step_time(pipeline, f=f, b=b, w=w, saved_by_overlap=saved) - busy
        assert idle == (stages // 2 - 1) * (overlapped + (b + w) - 3 * w)
        assert max(peaks(pipeline)) == stages + 1


@pytest.mark.parametrize("m", range(1, 9))
def test_zerobubble_with_few_microbatches(m):
    assert step_time(build("zerobubble", 8, m)) == (m + 8 - 1) * (F + B) + W


@pytest.mark.parametrize("v", [2, 3, 4])
def test_interleaving_loses_nothing_to_a_remainder(v):
    for p in range(2, 7):
        for m in range(p, 21):
            assert step_time(build("interleaved_1f1b", p, m, v)) == (v * m + p - 1) * (F + B + W)


@pytest.mark.parametrize(
    ("p", "m", "f", "b", "w", "hop", "one_f_one_b", "zb_h1"),
    [  # Tables 5 and 9 of "Zero Bubble Pipeline Parallelism" (Qi et al., 2024)
        (8, 24, 18.522, 18.086, 9.337, 0.601, 0.2431, 0.1585),
        (8, 64, 29.935, 29.621, 19.388, 0.535, 0.1091, 0.0554),
        (16, 48, 11.347, 11.248, 8.132, 0.377, 0.2552, 0.1397),
        (32, 96, 10.419, 10.207, 7.715, 0.408, 0.2646, 0.1421),
    ],
)
def test_published_bubble_rates(p, m, f, b, w, hop, one_f_one_b, zb_h1):
    for name, published in [("1f1b", one_f_one_b), ("zerobubble", zb_h1)]:
        total = step_time(build(name, p, m), f=f, b=b, w=w, hop=hop)
        assert 1 - m * (f + b + w) / total == pytest.approx(published, abs=1e-4)


@pytest.mark.skipif(not TORCH_ORDER.exists(), reason="PyTorch's order is not at hand")
def test_dualpipev_is_pytorchs_order():
    passes = {"F": "F", "B": "B", "I": "BI", "W": "BW"}

    def slot(cell):
        found = re.findall(r"(\d+)([FBIW])(\d+)", cell)
        return tuple((int(stage), int(mb), passes[letter]) for stage, letter, mb in found)

    rows = csv.reader(TORCH_ORDER.read_text().splitlines())
    assert build("dualpipev", 2, 4).slots == tuple(tuple(map(slot, row)) for row in rows)


def test_placement_is_inferred():
    def holders(name):
        return [rank for home in build(name, 3, 2).homes for rank in home]

    assert holders("interleaved_1f1b") == [0, 1, 2, 0, 1, 2]
    assert holders("zb_v") == holders("dualpipev") == [0, 1, 2, 2, 1, 0]
    assert build("dualpipe", 4, 5).homes == tuple({s: (0, 1, 2), 3 - s: (3, 4)} for s in range(4))


def test_dualpipe_takes_either_count_of_virtual_stages():
    assert build("dualpipe", 4, 8, 1) == build("dualpipe", 4, 8, 2) == build("dualpipe", 4, 8)


def test_overlap_puts_forwards_first():
    slot = overlap(backward_input(1, 0), backward_weight(1, 0), forward(0, 1))
    assert [task.pass_ for task in slot] == ["F", "BI", "BW"]


def test_a_users_builder_is_given_virtual_stages():
    def mine(rank, ranks, microbatches, virtual_stages=3):
        yield from FAMILIES["gpipe"](rank, ranks, microbatches, virtual_stages)

    assert stage_count(mine, 2, None) == 6
    assert build(mine, 2, 3, 4) == build("gpipe", 2, 3, 4)


def test_a_users_builder_without_the_parameter_must_agree_with_virtual_stages():
    def mine(rank, ranks, microbatches):
        yield from FAMILIES["zb_v"](rank, ranks, microbatches)

    assert build(mine, 2, 3, 2).stages == 4
    with pytest.raises(InputError, match="'mine' has virtual_stages = 2, not 3"):
        build(mine, 2, 3, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("zero_bubble", 2, 4, None), "Did you mean 'zerobubble'"),
        ((7, 2, 4, None), "no schedule 7. Choose from"),
        (("1f1b", 2, 4, 2), "virtual_stages = 1, not 2"),
        (("zerobubble", 2, 4, 2), "virtual_stages = 1, not 2"),
        (("zb_v", 2, 4, 1), "virtual_stages = 2, not 1"),
        (("dualpipev", 2, 4, 3), "virtual_stages = 2, not 3"),
        (("dualpipe", 2, 4, 3), "virtual_stages = 1 or 2, not 3"),
        (("dualpipe", 3, 4, None), "even pp, not 3. Set pp = 4, or use 'dualpipev'"),
        (("gpipe", 0, 4, None), "pp must be"),
        (("gpipe", 2, 2.5, None), "microbatches must be"),
        (("gpipe", 2, 4, 0), "virtual_stages must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        build(*arguments)


@pytest.mark.parametrize(
    ("slots_of", "message"),
    [
        (lambda r: [forward(r, 1 // r)], "rank=0, ranks=2, microbatches=1 with ZeroDivisionError"),
        (lambda r: 3, "A builder is a generator"),
        (lambda r: ["F0"], "yields 'F0', which is not a slot"),
        (lambda r: forward(r, 0), "not a slot"),
        (lambda r: [overlap()], "not a slot"),
        (lambda r: [forward(r / 1, 0)], "not a slot"),
        (lambda r: itertools.repeat(forward(r, 0)), "F[PP=0, MB=0] runs twice"),
        (lambda r: (forward(r, mb) for mb in itertools.count()), "microbatches go from 0 to 0"),
        (lambda r: (forward(s, 0) for s in itertools.count()), "Check where its loops end"),
        (lambda r: [forward(r - 1, 0)], "runs F[PP=-1, MB=0]"),
        (lambda r: None, "rank 0 yields nothing"),
        (lambda r: [] if r else [forward(0, 0), backward(0, 0)], "rank 1 yields nothing"),
        (lambda r: [forward(0, 0)], "on rank 0 and again on rank 1"),
        (lambda r: [forward(r, 0)], "no rank runs B[PP=0, MB=0]"),
        (lambda r: [forward(2 * r, 0), backward(2 * r, 0)], "no rank runs F[PP=1, MB=0]"),
        (lambda r: [forward(r, 0), backward_input(r, 0)], "no rank runs BW[PP=0, MB=0]"),
        (lambda r: [forward(r, 0), backward_weight(r, 0)], "no rank runs BI[PP=0, MB=0]"),
        (lambda r: [forward(r, 0), backward(r, 0), backward_weight(r, 0)], "whole and in halves"),
        (lambda r: [forward(r, 0), backward(1 - r, 0)], "but rank 0 runs its forward"),
    ],
)
def test_a_faulty_builder_is_refused(slots_of, message):
    def mine(rank, ranks, microbatches):
        return slots_of(rank)

    with pytest.raises(InputError, match=f"Schedule 'mine'(?s:.*){re.escape(message)}"):
        build(mine, 2, 1)
