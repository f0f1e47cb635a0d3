"""What a strategy needs at least, in memory and in time, known without compiling it."""

from typing import Any

from piper.capture.backward.sinks import sum_dtype
from tune.probes import Cut, Probes
from tune.problem import Problem
from tune.staging import modes_in

# A probe has a few small ops that the whole model lacks, where its layers were joined.
_SAFETY = 0.97


class StateBound:
    """Bytes of weights, gradients and optimizer state that some device must hold at least.

    It is the mean over devices, which the worst device cannot be below, were every tensor sharded
    as far as the degrees allow. Activations count as nothing.
    """

    def __init__(self, problem: Problem) -> None:
        self._devices, self._from_file = problem.devices, "directives" in problem.given
        # For dense and for expert parameters: what ZeRO-1, ZeRO-2 and ZeRO-3 each begin to shard.
        self._bytes = {False: [0, 0, 0], True: [0, 0, 0]}
        for name in problem.parameters:
            spec, kinds = (
                problem.model.sources[name].spec,
                self._bytes[name in problem.expert_parameters],
            )
            kinds[2] += spec.nbytes()
            if name in problem.model.differentiable:
                wide = spec.numel() * sum_dtype(spec.dtype).itemsize
                master = wide if wide != spec.nbytes() else 0
                kinds[0] += master + problem.optimizer_states * wide
                kinds[1] += wide

    def __call__(self, point: Any) -> int:
        """The bound, or 0 for a point whose degrees and ZeRO level are not decided."""
        if "zero" not in point or self._from_file:
            return 0
        pp, tp, ep = point["pp"], point["tp"], point["ep"]
        ways = {False: pp * tp, True: pp * (ep if ep > 1 else tp)}
        return sum(
            size // (self._devices if point["zero"] > level else ways[expert])
            for expert, kinds in self._bytes.items()
            for level, size in enumerate(kinds)
        )


class Bounds:
    """Figures that no plan for a point goes below. Both are means over the pipeline's ranks."""

    def __init__(self, problem: Problem, probes: Probes | None) -> None:
        self.state_bytes = StateBound(problem)
        self._problem, self._probes = problem, probes
        self._known: dict[Cut, tuple[float, float]] = {}

    def peak_memory_bytes(self, point: Any) -> float:
        """The state, and what the layers keep of one microbatch for its backward pass."""
        return self.state_bytes(point) + self._least(point)[1] / point.get("pp", 1)

    def step_seconds(self, point: Any) -> float:
        """The time of the kernels alone. Nothing is known of kernels that are yet to be timed."""
        seconds = self._least(point)[0]
        if self._problem.measured or not seconds:
            return 0.0
        return seconds * self._problem.global_batch / (point["dp"] * point["samples"] * point["pp"])

    def _least(self, point: Any) -> tuple[float, float]:
        if self._probes is None:
            return 0.0, 0.0
        # To recompute more takes longer and keeps less.
        modes = modes_in(point)
        fastest, leanest = (self._totals(Cut.at(point, mode)) for mode in (modes[0], modes[-1]))
        return fastest[0], leanest[1]

    def _totals(self, cut: Cut) -> tuple[float, float]:
        if cut not in self._known:
            passes = [piece.passes for piece in (self._probes and self._probes.pieces(cut)) or ()]
            seconds = sum(
                p["F"].seconds + min(p["B"].seconds, p["BI"].seconds + p["BW"].seconds)
                for p in passes
            )
            kept = sum(p["F"].kept_bytes for p in passes[1:-2])
            self._known[cut] = _SAFETY * seconds, _SAFETY * max(kept, 0)
        return self._known[cut]
