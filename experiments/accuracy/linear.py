"""A simulated step as a simple function of the constants, so that a fit needs few simulations."""

from collections import Counter, defaultdict
from typing import NamedTuple

from experiments.accuracy.costs import FrameworkCosts, Terms
from piper.ir import instructions as ir
from piper.ir.plan import Program
from piper.ir.timeline import Span
from sim.events.topology import Topology
from sim.prediction import Prediction


class Stretch(NamedTuple):
    """Work that takes the longer of the device's time and the host's, each by part."""

    device: Terms
    host: Terms


def stretches(prediction: Prediction, path: list[Span], costs: FrameworkCosts) -> list[Stretch]:
    """The work on the critical `path`: a stretch for each pass, in the layers and outside them."""
    program = prediction.program
    topology = Topology(program, costs.cluster)
    found: dict[object, Stretch] = defaultdict(
        lambda: Stretch(defaultdict(float), defaultdict(float))
    )
    met = Counter((span.plan, program.plans[span.plan].entries[span.entry][0]) for span in path)
    for (plan, outer), times in met.items():
        for inner in outer.instructions if isinstance(outer, ir.Block) else (outer,):
            if isinstance(inner, ir.Collective | ir.Transfer):
                route = topology.route(inner.channel, _sender(program, plan, inner))
                part, cost = costs.moved(inner, route.spread)
                device = {part: cost.total_seconds}
                host = {"launch": costs.communication_launch_seconds}
            elif isinstance(inner, ir.Compute | ir.Zero | ir.Norm | ir.Optimize):
                _, device, host = costs.priced(inner)
            else:
                continue
            stretch = found[_place(inner) if isinstance(outer, ir.Block) else None]
            for terms, more in ((stretch.device, device), (stretch.host, host)):
                for part, seconds in more.items():
                    terms[part] += times * seconds
    slowed = max(plan.interference_seconds for plan in prediction.plans)
    return [*found.values(), Stretch({"interference": slowed}, {})]


def _sender(program: Program, plan: int, instruction: ir.Communication) -> int | None:
    if isinstance(instruction, ir.Receive):
        return next((peer for peer in instruction.channel.plans if peer != plan), plan)
    return plan if isinstance(instruction, ir.Send) else None


def _place(instruction: ir.Instruction) -> object:
    if not isinstance(instruction, ir.Compute | ir.Collective):
        return None
    origin = instruction.origin
    return origin.pass_.replace("R", "B"), any(tag == "LAYER" for tag, _ in origin.tags)
