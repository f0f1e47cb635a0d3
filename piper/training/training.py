"""One program, loaded on a pool of workers."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from piper.capture.batch import Batch, Inputs, counted, shares_of_loss
from piper.capture.subject import Subject
from piper.cluster import Pool
from piper.errors import InputError, OutOfMemoryError, PiperError
from piper.ir.analysis.listing import describe
from piper.ir.analysis.memory import peak_bytes
from piper.ir.buffer import Channel
from piper.ir.kernels.precision import AnyDtype
from piper.ir.plan import Plan, Program
from piper.ir.timeline import Span
from piper.ops.narrow import has_fp8
from piper.runtime.feeds import BatchPart, Share
from piper.runtime.interpreter import Settings
from piper.runtime.state import State
from piper.runtime.update.updater import MakeOptimizer
from piper.runtime.worker import StepReport, StepRequest
from piper.training.capacity import check_runnable
from piper.training.indices import index_checks
from piper.training.optimizers import check_optimizer
from piper.training.storage import checkpoint, folders
from piper.training.storage.export import export
from piper.training.storage.pretrained import Found
from piper.training.storage.weights import Weights

AnyPath = str | os.PathLike[str]


@dataclass(frozen=True)
class StepResult:
    """`grad_norm` is from before clipping.

    `seconds` and `peak_memory_bytes` are the worst device's.
    """

    loss: float
    grad_norm: float
    seconds: float
    peak_memory_bytes: int | None = None
    spans: tuple[Span, ...] = ()

    @property
    def skipped(self) -> bool:
        """Whether the gradient was not finite, so that the step changed nothing."""
        return not math.isfinite(self.grad_norm)


def check_settings(program: Program, optimizer: MakeOptimizer, clip_norm: float | None) -> None:
    if clip_norm is not None and not (
        isinstance(clip_norm, int | float) and 0 < clip_norm <= math.inf
    ):
        raise InputError(
            f"clip_norm must be a positive number, or None for no clipping; not {clip_norm!r}."
        )
    check_runnable(program.recipe)
    check_optimizer(optimizer, program)


def _has_fp8(worker: Any) -> bool:
    return has_fp8(worker.device)


def absolute(path: AnyPath) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"{path!r} is no path. Name a folder.")
    return Path(path).expanduser().absolute()


class Training:
    """Leaving it as a context manager unloads the program, and keeps the pool.

    `plans` has each worker's plan, and `steps` counts those taken. `pretrained` says where in
    files the weights start from.
    """

    def __init__(
        self,
        subject: Subject,
        program: Program,
        pool: Pool,
        *,
        optimizer: MakeOptimizer,
        clip_norm: float | None = None,
        seed: int = 0,
        pretrained: Found | None = None,
        max_delay_seconds: float = 0.0,
    ) -> None:
        if program.devices > pool.size:
            raise InputError(
                f"The plan needs {program.devices} devices, but there are {pool.size} workers."
            )
        check_settings(program, optimizer, clip_norm)
        if program.recipe and not all(pool.call("apply", [(_has_fp8,)] * pool.size)):
            raise InputError(
                f"{program.recipe} needs GPUs of compute capability 8.9 or later. Train in bf16."
            )
        self.subject, self.program, self.pool, self._seed = subject, program, pool, seed
        self.checks = index_checks(subject.model)
        self.steps, self.can_evaluate = 0, False
        self._open = True
        homes = {device: plan for plan in program.plans for device in plan.devices}
        self.plans = [homes.get(rank) for rank in range(pool.size)]
        self._replicas = [
            plan.devices.index(rank) // program.sharers if plan else 0
            for rank, plan in enumerate(self.plans)
        ]
        self._weights = Weights(subject, self.plans, pool, seed, pretrained or {})
        self._buffer = functools.cache(self._weights.current)
        settings = Settings(seed, clip_norm, max_delay_seconds)
        with self._working():
            common = (program.channels, program.tp, program.cp, settings)
            pool.call("load", [(plan, *common) for plan in self.plans])
            self._weights.fill()
            self._weights.on_workers(State.start_optimizer, [(optimizer,)] * pool.size)

    def step(
        self,
        batch: Batch,
        *,
        lr_factor: float = 1.0,
        measure_memory: bool = False,
        timeline: bool = False,
    ) -> StepResult:
        """On a CPU, memory is measured only on request, and that slows the step."""
        if not (isinstance(lr_factor, int | float) and 0 <= lr_factor < math.inf):
            raise InputError(f"lr_factor must be a number of at least 0, not {lr_factor!r}.")
        order = StepRequest(self.steps, lr_factor, measure_memory, timeline)
        shares, _ = self.shares(self.subject, batch, self.plans)
        return self.taken(self.run("step", [(order, share) for share in shares]))

    def run(
        self, method: str, calls: Sequence[tuple[Any, ...]], plans: Sequence[Plan | None] = ()
    ) -> list[Any]:
        """Call a method of the workers that runs their plans, or else `plans`."""

        def instruction(rank: int, at: int) -> str:
            plan = (plans or self.plans)[rank]
            return describe(*plan.entries[at]) if plan and at < len(plan.entries) else "none"

        with self._working():
            return self.pool.call(method, calls, step=instruction)

    def load_evaluation(
        self,
        plans: Sequence[Plan | None],
        channels: tuple[Channel, ...],
        literals: Mapping[str, Tensor],
    ) -> None:
        """Load forward-only plans beside the training plans, whose state they read."""
        value = functools.cache(
            lambda n: literals[n] if n in literals else self._weights.current(n)
        )
        calls = []
        with self._working():
            for plan, trained in zip(plans, self.plans, strict=True):
                held = {(c.name, c.spec) for c in trained.constants} if trained else set()
                own = {
                    c.name: value(c.name)
                    for c in (plan.constants if plan else ())
                    if c.name in literals or (c.name, c.spec) not in held
                }
                calls.append((plan, channels, own))
            self.pool.call("load_evaluation", calls)
        self.can_evaluate = True

    def taken(self, reports: Sequence[StepReport]) -> StepResult:
        """Count a step, and sum up the workers' reports of it."""
        self.steps += 1
        reports = reports[: self.program.devices]
        peaks = [r.peak_memory_bytes for r in reports if r.peak_memory_bytes is not None]
        spans = (
            Span(at, *mark)
            for at, plan in enumerate(self.program.plans)
            for mark in reports[plan.devices[0]].marks
        )
        seconds = max(report.seconds for report in reports)
        first = reports[0]
        return StepResult(first.loss, first.grad_norm, seconds, max(peaks, default=None), (*spans,))

    def microbatches_of(self, rank: int) -> range:
        """Those of the global batch that are this worker's replica's."""
        first = self._replicas[rank] * self.program.microbatches
        return range(first, first + self.program.microbatches)

    def batch_parts(self, position: int, counts: list[float]) -> list[BatchPart]:
        """Each worker's part of a batch whose microbatches have these numbers of targets."""
        sources, weights = shares_of_loss(counts, self.subject.loss_weight)
        # The ranks of a replica all compute the loss, and each answers for its share of it.
        weights = [weight / self.program.sharers for weight in weights]
        return [
            BatchPart(position, sources[own.start : own.stop], weights[own.start : own.stop])
            for own in map(self.microbatches_of, range(self.pool.size))
        ]

    def shares(
        self, subject: Subject, batch: Batch, plans: Sequence[Plan | None]
    ) -> tuple[list[Share], float]:
        """Each worker's part of `batch`, and the number of its targets."""
        program, form = self.program, subject.form
        whole = form.checked(batch)
        for check in self.checks:
            check.apply(whole, form.samples)
        parts = form.split(whole, program.replicas * program.microbatches)
        counts = counted(form, parts, subject.loss_weight)
        totals = subject.totals_of(whole, self._buffer)
        shares = []
        for rank, (plan, part) in enumerate(zip(plans, self.batch_parts(0, counts), strict=True)):
            own, size = self.microbatches_of(rank), program.samples
            rows: Inputs = {}
            broadcast = {
                f.name: totals[f.name] for f in (plan.feeds if plan else ()) if f.name in totals
            }
            for name in (feed.name for feed in (plan.feeds if plan else ()) if feed.name in whole):
                if name in form.broadcast:
                    broadcast[name] = whole[name].detach()
                elif part.sources == [*own]:
                    rows[name] = whole[name].detach()[own.start * size : own.stop * size]
                else:
                    rows[name] = torch.cat([parts[at][name] for at in part.sources]).detach()
            shares.append(Share(rows, broadcast, part.weights))
        return shares, sum(counts)

    def state_dict(self) -> dict[str, Tensor]:
        """Whole tensors under the model's own names, in its own types.

        Tied names share a tensor.
        """
        aliases = self._weights.aliases
        with self._working():
            whole = self._weights.whole({*aliases.values()})
        entries = self.subject.module.state_dict()
        return {n: whole[aliases[n]] if n in aliases else entry for n, entry in entries.items()}

    def gradients(self) -> dict[str, Tensor]:
        """The last step's gradients, after any clipping, under each parameter's first name."""
        with self._working():
            return self._weights.whole(self._weights.trained, gradients=True)

    def save(
        self, folder: AnyPath, *, keep: int | None = None, notes: Mapping[str, Any] | None = None
    ) -> Path:
        """With `keep`, `folder` holds a series of checkpoints, of which that many stay."""
        if keep is not None and not (isinstance(keep, int) and keep > 0):
            raise InputError(f"keep must be a whole number of at least 1, not {keep!r}.")
        series = absolute(folder)
        target = folders.step_folder(series, self.steps) if keep else series
        self.begin_save(target, notes or {}, in_background=False).is_done(wait=True)
        if keep:
            folders.prune(series, self.steps, keep)
        return target

    def begin_save(
        self, folder: Path, notes: Mapping[str, Any], in_background: bool
    ) -> checkpoint.Save:
        with self._working():
            facts = (self.steps, self._seed, notes)
            return checkpoint.Save(self._weights, folder, *facts, in_background)

    def load(self, folder: AnyPath, *, groups: bool = True) -> dict[str, Any]:
        """Return the notes that were saved. Without `groups`, the optimizer keeps its settings."""
        with self._working():
            found = checkpoint.latest_in(absolute(folder))
            manifest = checkpoint.load_checkpoint(self._weights, found, groups)
            if manifest.seed != self._seed:
                self.pool.call("reseed", [(manifest.seed,)] * self.pool.size)
        self.steps, self._seed = manifest.step, manifest.seed
        self.can_evaluate = False  # its own copies of buffers are out of date
        self._buffer.cache_clear()
        return manifest.notes

    def export(self, folder: AnyPath, dtype: AnyDtype | None = None, merge: bool = False) -> None:
        with self._working():
            export(self._weights, absolute(folder), dtype, merge)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        if not (self._open and self.pool.alive):
            raise PiperError(
                "This trainer is closed. Use it inside its `with` block, or start another."
            )
        try:
            yield
        except OutOfMemoryError as error:
            error.args = (f"{error}\n{self._prediction(error.device)}",)
            raise

    def _prediction(self, device: int | None) -> str:
        plan = None if device is None else self.plans[device]
        peak = max(map(peak_bytes, [plan] if plan else self.program.plans))
        size = f"{peak / 2**30:,.2f} GiB" if peak >= 2**30 else f"{peak / 2**20:,.1f} MiB"
        where = f"device {device}" if plan else "the worst device"
        return (
            f"The predicted peak on {where} is {size}, "
            "with Adam's state and evenly loaded experts. For less, raise microbatches, zero or "
            "recompute, or let piper-tune search with a lower memory_gib."
        )

    def close(self) -> None:
        if self._open and self.pool.alive:
            self.pool.call("unload", [()] * self.pool.size)
        self._open = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
