"""One device's DAG in Graphviz's DOT: its operations, joined by the data that they pass."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from piper.errors import InputError
from piper.ir import instructions as ir
from piper.ir.analysis.effects import effects_of
from piper.ir.analysis.listing import describe, parts_of, printable
from piper.ir.buffer import Buffer
from piper.ir.plan import Plan, Program
from piper.report.catalogue import Catalogue
from piper.report.kinds import COMPUTE_KINDS, KINDS
from piper.report.provenance import citations_text

VERSION = 1
# Beyond this, Graphviz is slow and its picture of no use.
_ENOUGH_NODES = 150


class _Touch(NamedTuple):
    reads: set[Buffer]
    writes: set[Buffer]
    makes: set[Buffer]


def plan_of(program: Program, device: int) -> int:
    for index, plan in enumerate(program.plans):
        if device in plan.devices:
            return index
    raise InputError(f"There is no device {device}: they run from 0 to {program.devices - 1}.")


def dot(catalogue: Catalogue, device: int) -> str:
    """Microbatches are alike, so a large plan shows only its first few."""
    index = plan_of(catalogue.program, device)
    plan = catalogue.program.plans[index]
    parents = dict(_dependencies(plan))
    counts = Counter(plan.entries[entry][1] for entry in parents)
    each = (len(parents) - counts[None]) / max(len(plan.microbatches), 1)
    microbatches = plan.microbatches[: max(1, int(_ENOUGH_NODES // max(each, 1)))]
    kept, title = set(parents), f"device {device}"
    if microbatches != plan.microbatches:
        kept = _serving(plan, parents, set(microbatches))
        title += f", {len(microbatches)} of its {len(plan.microbatches)} microbatches"
    lines = [
        f"// version {VERSION}",
        "digraph plan {",
        f'  graph [label={_quoted(title)}, labelloc=t, fontname="Helvetica", nodesep=0.2];',
        '  node [shape=box, fontname="Helvetica", fontsize=10, fontcolor=white, penwidth=0];',
        '  edge [color="#8a93a3", arrowsize=0.6];',
        *(_node(catalogue, index, entry) for entry in sorted(kept)),
        *(f"  n{a} -> n{b};" for b in sorted(kept) for a in sorted(parents[b] & kept)),
        "}",
    ]
    return "\n".join(lines)


def _dependencies(plan: Plan) -> Iterator[tuple[int, set[int]]]:
    """Each working entry, with those whose results it reads. Sums do not depend on each other."""
    makers: dict[tuple[Buffer, int | None], set[int]] = defaultdict(set)
    touched = functools.cache(_touched)
    for entry, (instruction, microbatch) in enumerate(plan.entries):
        if isinstance(instruction, ir.Wait | ir.HostWait) or not parts_of(instruction):
            continue
        reads, writes, makes = (
            [(buffer, None if buffer.shared else microbatch) for buffer in buffers]
            for buffers in touched(instruction)
        )
        if isinstance(instruction, ir.Allocate | ir.Zero):
            makers.update((key, set()) for key in (*writes, *makes))
            continue
        sums = isinstance(instruction, ir.Block | ir.Compute)
        needed = set(reads) - set(writes) if sums else reads
        yield entry, {maker for key in needed for maker in makers[key]}
        for key in (*writes, *makes):
            makers[key] = {*makers[key], entry} if sums else {entry}


def _touched(instruction: ir.Instruction) -> _Touch:
    touch = _Touch(set(), set(), set())
    for effects in map(effects_of, parts_of(instruction)):
        touch.reads.update(effects.uses - touch.makes)
        touch.writes.update(effects.writes)
        touch.makes.update(effects.makes)
    return touch


def _serving(plan: Plan, parents: dict[int, set[int]], microbatches: set[int]) -> set[int]:
    """The entries of `microbatches`, the gathers and reductions for them, and the step's end."""
    times = Counter(instruction for instruction, _ in plan.entries)
    shared = [entry for entry in parents if plan.entries[entry][1] is None]
    kept = {entry for entry in parents if plan.entries[entry][1] in microbatches}
    feeding = {parent for entry in kept for parent in parents[entry]}
    for entry in shared:
        if times[plan.entries[entry][0]] == 1 or entry in feeding or parents[entry] & kept:
            kept.add(entry)
    return kept


def _node(catalogue: Catalogue, plan: int, entry: int) -> str:
    instruction, microbatch = catalogue.program.plans[plan].entries[entry]
    operation = catalogue.of(plan, instruction)
    if operation is None:
        return f"  n{entry} [label={_quoted(describe(instruction, microbatch))}];"
    computes = operation.kind in COMPUTE_KINDS
    stream = "" if computes else f"on {operation.stream}"
    label = _quoted(describe(instruction, microbatch), catalogue.work_text(operation), stream)
    cited = citations_text(catalogue.program, operation.cited(microbatch))
    # Graphviz reads a tooltip's escapes twice, so it gets no text of the user's.
    tooltip = _quoted(f"directives: {cited or 'none'}")
    style = f'style="filled{"" if computes else ",rounded"}"'
    colour = KINDS[operation.kind].colour
    return f'  n{entry} [label={label}, tooltip={tooltip}, {style}, fillcolor="{colour}"];'


def _quoted(*lines: str) -> str:
    """In a label, Graphviz also reads HTML's entities and escapes of its own."""
    escaped = (
        printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        for line in lines
        if line
    )
    return '"' + "\\n".join(escaped) + '"'
