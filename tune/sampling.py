"""Points from Optuna's TPE sampler, which looks where no chain of small steps would lead."""

import math
from collections.abc import Hashable, Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, create_trial

from tune.space import Point, Space
from tune.trials import Trial


def sampled(space: Space, trials: Sequence[Trial], seed: int, count: int) -> list[Point]:
    """Up to `count` valid points, which depend on `trials` and `seed` alone."""
    axes = [axis for axis in space.axes if len(axis.choices) > 1]
    # Choices go by position, so that the sampler knows which of the ordered ones are close.
    distributions: dict[str, BaseDistribution] = {
        axis.name: IntDistribution(0, len(axis.choices) - 1)
        if axis.ordered
        else CategoricalDistribution(range(len(axis.choices)))
        for axis in axes
    }

    def frozen(trial: Trial) -> FrozenTrial:
        return create_trial(
            params={axis.name: axis.choices.index(trial.point[axis.name]) for axis in axes},
            distributions=distributions,
            value=trial.predicted.step_seconds if trial.predicted else math.inf,
            constraints={"memory": float(trial.excess_bytes)},
        )

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=1, multivariate=True)
    study = optuna.create_study(sampler=sampler, direction="minimize")
    study.add_trials(frozen(t) for t in trials if t.peak_memory_bytes)
    wishes: list[dict[str, Hashable]] = []
    for _ in range(count):
        positions = study.ask(distributions).params
        wishes.append({axis.name: axis.choices[positions[axis.name]] for axis in axes})
    return [*filter(None, map(space.nearest, wishes))]
