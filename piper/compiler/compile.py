"""The compiler's stages, end to end."""

from collections.abc import Collection

import torch

from piper.capture.batch import Batch, LossWeight
from piper.capture.subject import Subject, capture_subject
from piper.compiler.auto.planner import plan_auto
from piper.compiler.auto.prices import nominal_prices
from piper.compiler.programs import AnyStrategy, program_of, verified
from piper.ir.kernels.precision import AnyDtype
from piper.ir.plan import Program
from piper.schedules.strategy import Strategy


def compile(
    model: torch.nn.Module,
    batch: Batch,
    strategy: AnyStrategy,
    *,
    broadcast: Collection[str | int] = (),
    loss_weight: LossWeight | None = None,
    compute_dtype: AnyDtype | None = None,
    grad_dtype: AnyDtype | None = None,
) -> Program:
    """Compile `model` and `strategy` into verified plans.

    It starts nothing and allocates no weights.
    """
    subject = capture_subject(
        model,
        batch,
        broadcast=broadcast,
        loss_weight=loss_weight,
        compute_dtype=compute_dtype,
        grad_dtype=grad_dtype,
    )
    return compile_subject(subject, strategy)


def compile_subject(subject: Subject, strategy: AnyStrategy) -> Program:
    model, samples = subject.model, subject.form.samples
    if isinstance(strategy, Strategy) and strategy.schedule == "auto":
        return verified(plan_auto(model, samples, strategy, nominal_prices))
    return program_of(model, samples, strategy)
