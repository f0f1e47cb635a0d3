"""What another framework keeps in memory, where that is not what Piper's plan does."""

import functools
from collections.abc import Iterator

from piper.frameworks.catalogue import Framework, load_under
from piper.ir import instructions as ir
from piper.ir.analysis.effects import effects_of
from piper.ir.analysis.memory import peaks_by_entry
from piper.ir.buffer import Buffer
from piper.ir.plan import Plan
from sim.memory import Savings


def savings_of(plan: Plan, framework: Framework | None, expert_load: float) -> Savings:
    if framework is None:
        return Savings()
    inner = [each for outer in {e for e, _ in plan.entries} for each in ir.unblocked(outer)]
    shares = dict(_unsaved(inner)) if framework.transformer_engine else {}
    return Savings(
        {buffer: round(share * buffer.held_bytes(expert_load)) for buffer, share in shares.items()},
        0.5 if framework.options.bf16_moments else 0.0,
        # A plan holds 16-bit logits and their gradient. An eager loss has fp32, and a copy.
        6 * _eager_logits(inner) if framework.eager_loss else 0,
    )


def peaks_with(savings: Savings, plan: Plan, expert_load: float, states: int) -> list[int]:
    """The most that a device holds during each entry of its plan."""
    peaks = peaks_by_entry(plan, expert_load, states)
    if savings == Savings():
        return [*peaks]

    change = functools.cache(functools.partial(spared_by, savings))
    state = sum(b.state_bytes(states) for b in plan.buckets if not b.offloaded)
    saved = round(state * savings.state_share) - savings.extra_bytes
    found = []
    for peak, (instruction, _) in zip(peaks, plan.entries, strict=True):
        # A forward pass peaks at its end, and a backward pass at its start.
        found.append(peak - saved - max(0, change(instruction)))
        saved += change(instruction)
    return found


def spared_by(savings: Savings, instruction: ir.Instruction) -> int:
    """The bytes of what an instruction makes that the framework does not hold, less those of what
    it frees."""
    if not (spared := savings.buffers):
        return 0
    effects = effects_of(instruction)
    made, freed = (sum(spared.get(b, 0) for b in some) for some in (effects.makes, effects.frees))
    return made - freed


def peak_of(plan: Plan, expert_load: float, states: int, framework: Framework | None) -> int:
    expert_load = load_under(framework, expert_load)
    return max(peaks_with(savings_of(plan, framework, expert_load), plan, expert_load, states))


def _unsaved(instructions: list[ir.Instruction]) -> Iterator[tuple[Buffer, float]]:
    """Megatron weighs an expert's rows before its last matmul, and so needs none that returned. Of
    a gathered input in FP8 it keeps the rank's own tokens."""
    forward = [
        i
        for i in instructions
        if isinstance(i, ir.Compute | ir.Collective) and i.origin.pass_ == "F"
    ]
    gathered = {}
    for each in forward:
        if isinstance(each, ir.Collective) and each.routing and each.returning:
            yield each.target.buffer, 1.0
        elif isinstance(each, ir.Collective) and (each.purpose, each.kind) == ("tp", "all_gather"):
            gathered[each.target.buffer] = 1 - 1 / each.channel.size
    for each in forward if gathered else ():
        if isinstance(each, ir.Compute):
            graph, bases = each.kernel.graph, each.kernel.bases
            given = {
                v: gathered.get(x.buffer) for v, x in zip(graph.inputs, each.inputs, strict=True)
            }
            made = dict(zip(graph.outputs, each.outputs, strict=True))
            for op in (op for op in graph.ops if op.name == "piper.quantize"):
                if share := given.get(bases.get(op.reads[0], op.reads[0])):
                    yield from ((made[value], share) for value in op.results if value in made)


def _eager_logits(instructions: list[ir.Instruction]) -> int:
    """How many logits of a microbatch the plan keeps in 16 bits, outside compiled kernels."""
    kernels = {i.kernel for i in instructions if isinstance(i, ir.Compute)}
    logits = [
        kernel.graph.specs[op.argument("logits").value]
        for kernel in kernels
        for op in kernel.graph.ops
        if op.name == "piper.token_scores" and not kernel.compiled
    ]
    return max((spec.numel() for spec in logits if spec.dtype.itemsize == 2), default=0)
