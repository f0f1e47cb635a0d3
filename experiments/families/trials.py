"""Train one step of a family under each kind of parallelism, and compare with the eager model."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal, TypedDict

import torch

from experiments.families.tiny import has_experts, tiny_batch, tiny_model, why_not_decoder_only
from piper import Strategy
from piper.capture.huggingface import without_cache
from piper.capture.subject import Subject, capture_subject
from piper.cluster import Pool, start_workers
from piper.compiler.compile import compile_subject
from piper.errors import InputError, cause_of
from piper.training.checking import check_program

TOLERANCE = 1e-5
STRATEGIES = {
    "PP": Strategy(pp=2, microbatches=2),
    "TP": Strategy(tp=2),
    "EP": Strategy(dp=2, ep=2),
    "CP": Strategy(cp=2),
}


class Outcome(TypedDict):
    """A `crash` is any failure but a refusal, a wrong gradient included."""

    verdict: Literal["exact", "refused", "crash", "no experts", "not built", "not decoder-only"]
    reason: str


class Workers(ExitStack):
    """Gives two CPU workers. They serve all plans, and are started again only if they fail."""

    _pool: Pool | None = None

    def __call__(self) -> Pool:
        if not (self._pool and self._pool.alive):
            self._pool = self.enter_context(start_workers(2, launcher="spawn", device="cpu"))
        return self._pool


def try_family(kind: str, workers: Callable[[], Pool]) -> dict[str, Outcome]:
    """The outcome under each of `STRATEGIES`. `workers` gives a live pool of two."""
    if why := why_not_decoder_only(kind):
        return dict.fromkeys(STRATEGIES, Outcome(verdict="not decoder-only", reason=why))
    batch = tiny_batch(kind)
    try:
        model = tiny_model(kind)
        with without_cache(model), torch.no_grad():
            model(**batch)
    except Exception as error:  # the library's own code, at this size
        return dict.fromkeys(STRATEGIES, Outcome(verdict="not built", reason=cause_of(error)))
    torch._dynamo.reset()
    try:
        subject = capture_subject(model, batch)
    except Exception as error:
        outcomes = dict.fromkeys(STRATEGIES, _failed(error))
    else:
        outcomes = {name: _tried(subject, batch, name, workers) for name in STRATEGIES}
    if outcomes["EP"]["verdict"] == "refused" and not has_experts(model):
        outcomes["EP"] = Outcome(verdict="no experts", reason="")
    return outcomes


def _tried(subject: Subject, batch: Any, name: str, workers: Callable[[], Pool]) -> Outcome:
    try:
        program = compile_subject(subject, STRATEGIES[name])
        check_program(subject, program, batch, workers(), TOLERANCE)
    except Exception as error:
        return _failed(error)
    layers = (chunk for chunk in subject.model.chunks if chunk.tag("LAYER") is not None)
    inside = {name for chunk in layers for name in chunk.inputs}
    cut = {m.name for plan in program.plans for b in plan.buckets for m in b.members if m.cut}
    is_idle = name == "TP" and cut.isdisjoint(inside)
    return Outcome(verdict="exact", reason="layers whole" if is_idle else "")


def _failed(error: Exception) -> Outcome:
    if isinstance(error, InputError):
        return Outcome(verdict="refused", reason=str(error))
    return Outcome(verdict="crash", reason=f"{type(error).__name__}: {error}")
