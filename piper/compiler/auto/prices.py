"""What the instructions of a plan cost: by FLOPs here, by a profile in `sim.planning`."""

from collections.abc import Callable
from typing import assert_never

from piper.ir import instructions as ir
from piper.ir.plan import Program

Pricer = Callable[[int, ir.Instruction], float]
"""The seconds of an instruction of the plan with a given number, with nothing else running.

A send lasts for as long as it fills its link, and a receive for the whole way.
"""
Prices = Callable[[Program], Pricer]

# A device of no particular make. Only the ratios matter.
_FLOPS_PER_SECOND = 200e12
_MEMORY_BYTES_PER_SECOND = 2e12
_NODE_BYTES_PER_SECOND = 200e9
_NETWORK_BYTES_PER_SECOND = 50e9


def nominal_prices(program: Program) -> Pricer:
    """Prices from the FLOPs and bytes of each op."""
    return lambda _, instruction: _seconds(instruction)


def _seconds(instruction: ir.Instruction) -> float:
    match instruction:
        case ir.Block(instructions):
            return sum(map(_seconds, instructions))
        case ir.Compute(kernel=kernel):
            return sum(
                work.flops / _FLOPS_PER_SECOND + work.bytes / _MEMORY_BYTES_PER_SECOND
                for work in kernel.work(instruction.rows())
            )
        case ir.Collective() | ir.Transfer() | ir.Copy():
            near = instruction.purpose == "tp"
            return instruction.nbytes() / (
                _NODE_BYTES_PER_SECOND if near else _NETWORK_BYTES_PER_SECOND
            )
    if isinstance(instruction, ir.Upkeep | ir.Bookkeeping):
        return 0.0
    assert_never(instruction)
