"""Probes: simulations of the shortened model on one pipeline rank, read layer by layer.

A probe is compiled from the strategy itself, less its pipeline. So whatever a field does to a
layer's kernels, communication or memory shows in the probe, with no code for that field here.
"""

from collections.abc import Hashable

from piper.collector import collect_young
from piper.compiler.programs import probe_of
from piper.errors import InputError, PlanError
from piper.frameworks.strategies import as_run
from piper.schedules.strategy import Strategy
from sim import simulate
from sim.frameworks.costs import costs_for
from tune.estimates.reading import MICROBATCHES, Probe, probe_order, read_probe
from tune.estimates.shortening import Short, shortened, whole
from tune.space.problem import Problem


class Prober:
    """Runs each probe once. `refusals` has the compiler's reasons for those that it refused."""

    def __init__(self, problem: Problem) -> None:
        self.refusals: dict[str, str] = {}
        self._problem = problem
        self._forms = (shortened(problem.model), whole(problem.model))
        self.known: dict[Hashable, Probe | None] = {}

    def probe(self, strategy: Strategy, recompute: str, devices_per_node: int) -> Probe | None:
        """The probe of a pipeline rank of `strategy` that has so many devices on each node."""
        samples = self._problem.global_batch // strategy.microbatches * len(MICROBATCHES)
        alone = strategy.with_schedule(
            probe_order,
            pp=1,
            microbatches=len(MICROBATCHES),
            stage_layers=None,
            mesh_order=(*(axis for axis in strategy.mesh_order if axis != "pp"), "pp"),
            recompute=recompute,
            **({"recompute_layers": None, "recompute_every": 1} if recompute == "none" else {}),
            streams={kind: name for kind, name in strategy.streams.items() if kind != "pp"},
        )
        if (key := (alone, samples, devices_per_node)) not in self.known:
            self.known[key] = self._run_or_refuse(*key)
            collect_young()
        return self.known[key]

    def _run_or_refuse(self, strategy: Strategy, samples: int, per_node: int) -> Probe | None:
        cluster, conditions = self._problem.untimed_cluster, self._problem.conditions
        cluster, framework = cluster.part(per_node), self._problem.framework

        def run(form: Short) -> Probe:
            program = probe_of(form.model, samples, as_run(strategy, framework))
            costs = costs_for(cluster, framework, program)
            step = simulate(program, cluster, timeline=True, costs=costs, **conditions)
            return read_probe(step, costs, form)

        short, entire = self._forms
        # Joining layers may give what no model does, so only the whole one can show a refusal.
        try:
            return run(short)
        except Exception as error:
            objection = str(error)
        if objection not in self.refusals:
            try:
                return run(entire)
            except (InputError, PlanError) as error:
                self.refusals[objection] = str(error)
        return None
