"""The loss of a batch under the weights being trained: forward passes only, in eval mode."""

from collections.abc import Callable
from typing import NamedTuple

from piper.capture.batch import Batch
from piper.capture.subject import Subject
from piper.compiler.programs import evaluation_of
from piper.errors import InputError
from piper.ir.plan import Plan, Program
from piper.training.training import Training


class Evaluated(NamedTuple):
    """`loss` is the mean over `targets`."""

    loss: float
    targets: float


class Evaluation(NamedTuple):
    """`subject` is the model captured in eval mode."""

    subject: Subject
    program: Program

    @classmethod
    def of(cls, subject: Subject, program: Program, capture: Callable[[], Subject]) -> "Evaluation":
        """`capture` captures the model as it is, the way that `subject` was made."""
        modes = {module: module.training for module in subject.module.modules()}
        try:
            subject.module.eval()
            evaluated = capture()
        finally:
            for module, mode in modes.items():
                module.training = mode
        forward = evaluation_of(program, subject.model, evaluated.model)
        for plan, trained in zip(forward.plans, program.plans, strict=True):
            if not _layout(plan) <= _layout(trained):
                raise InputError(
                    "In eval mode the model uses other parameters than in training, so it cannot "
                    "be evaluated in place. Evaluate its state_dict() instead."
                )
        return cls(evaluated, forward)

    def run(self, training: Training, batch: Batch) -> Evaluated:
        homes = {device: plan for plan in self.program.plans for device in plan.devices}
        plans = [homes.get(rank) for rank in range(training.pool.size)]
        shares, targets = training.shares(self.subject, batch, plans)
        if not training.can_evaluate:
            training.load_evaluation(plans, self.program.channels, self.subject.model.literals)
        calls = [(training.steps, share) for share in shares]
        return Evaluated(training.run("evaluate", calls, plans)[0], targets)


def _layout(plan: Plan) -> set[object]:
    return {
        (bucket.weights.name, bucket.weights.spec, member.name, member.offset, member.shape)
        for bucket in plan.buckets
        for member in bucket.members
    }
