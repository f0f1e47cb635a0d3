"""The search: ask the study for a strategy, compile and simulate it, and tell the study."""

import contextlib
import functools
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import optuna
from optuna.trial import TrialState

from piper.collector import collector_seldom
from piper.errors import PlanError
from piper.schedules.families import schedule_file
from piper.schedules.strategy import Strategy
from tune.candidates import Candidate
from tune.defaults import TRIALS
from tune.estimates.estimator import Estimator
from tune.estimates.probes import Prober
from tune.search.evaluate import Evaluator
from tune.search.finalists import polished, polishing_seconds
from tune.search.pool import TrialPool
from tune.search.sampler import GuidedSampler
from tune.search.study import Codec, interrupted, stored_strategy, tell
from tune.search.trials import Bar, Trial
from tune.space.diagnosis import nothing_compiles, valid_space
from tune.space.problem import Problem

# Trials that need no simulation are free, but not endlessly so.
_SPARE_TRIALS, _SPARE_SHARE = 20, 0.25
_LEAST_AT_ONCE, _AT_ONCE_SHARE = 4, 1 / 8
# The table shows so many different strategies, so none that may be among them is ruled out.
_LEAST_PLACES = 5
# A trial's work is the entries of its plans, so many for each chunk of the model, and so many for
# choosing it. The usual search ends after about 20 core-seconds of that, but has its opening.
_WORK_PER_CHUNK, _WORK_PER_CHOICE, _USUAL_WORK, _LEAST_TRIALS = 100, 15_000, 1_200_000, 8
# A search goes on, for up to twice its work, while its last so many trials gained this share.
_PATIENCE, _GAIN = 16, 0.003
# At most this share of a time budget is kept for the finalists.
_POLISHING_SHARE = 0.2


@dataclass(frozen=True)
class Budget:
    """A search ends after `simulations`. Once a strategy fits, it also ends after so much `work`,
    or at the `deadline` on the monotonic clock. It looks for a shortlist of `places`. Its `cores`
    are those of the Ray cluster at `address`, if there is one."""

    simulations: float = TRIALS
    work: float = math.inf
    deadline: float = math.inf
    cores: int = 1
    places: int = 0
    address: str | None = None

    @classmethod
    def usual(cls) -> "Budget":
        return cls(TRIALS, _USUAL_WORK)


@dataclass(frozen=True)
class SearchOutcome:
    """If `exhausted`, every point was tried or ruled out. `refusals` are the compiler's reasons.

    It is `cut_short` if its deadline came before its first rounds ended. No strategy is expected
    to take less than `floor_seconds`.
    """

    trials: tuple[Trial, ...]
    candidates: tuple[Candidate, ...]
    exhausted: bool
    refusals: tuple[str, ...]
    cut_short: bool = False
    floor_seconds: float = 0.0


def _at_once(number: float) -> int:
    """How many trials are under way with trial `number`.

    The study is told of the oldest only when no more may be asked, however early that one ended.
    That is why the cores and their timing change nothing.
    """
    return max(_LEAST_AT_ONCE, int(number * _AT_ONCE_SHARE))


def _is_gaining(trials: Sequence[Trial]) -> bool:
    seconds = [trial.seconds for trial in trials]
    return len(trials) > _PATIENCE and min(seconds) < (1 - _GAIN) * min(seconds[:-_PATIENCE])


@collector_seldom()
def search(
    problem: Problem,
    budget: Budget = Budget(),
    *,
    seed: int = 0,
    evaluator: Evaluator | None = None,
    prober: Prober | None = None,
    study: optuna.Study | None = None,
    on_trial: Callable[[Sequence[Trial]], None] = lambda trials: None,
) -> SearchOutcome:
    """Go on from the trials of `study`, and add to it. The seed alone decides what is tried."""
    codec, estimator = Codec(problem, valid_space(problem)), Estimator(problem, prober)
    study = study or optuna.create_study()
    trials, unfinished = codec.finished(study), deque(interrupted(study))
    # Strategies that wait in the study's queue are all simulated, whatever the budget.
    queued = len(study.get_trials(deepcopy=False, states=[TrialState.WAITING]))
    queue_end = len(trials) + len(unfinished) + queued if queued else 0
    simulated = {t.fingerprint: t.predicted for t in trials if t.predicted}
    most = _SPARE_TRIALS + (1 + _SPARE_SHARE) * budget.simulations
    cores = min(budget.cores, _at_once(min(most, 1e6)))
    asked: deque[optuna.Trial] = deque()
    evaluator = evaluator or Evaluator(problem)
    pool = TrialPool(problem, evaluator, cores, simulated, budget.address)
    prepare = functools.partial(pool.prepare, estimator)
    study.sampler = sampler = GuidedSampler(problem, codec, estimator, seed, prepare)

    def strategy_of(trial: optuna.Trial) -> Strategy:
        point, known = codec.suggested(trial), trial.user_attrs
        return stored_strategy(known, point) if "strategy" in known else estimator.strategy(point)

    def has_more(number: int) -> bool:
        each = _WORK_PER_CHOICE + _WORK_PER_CHUNK * len(problem.model.chunks)
        work = sum(each + trial.entries for trial in trials) * number / (len(trials) or 1)
        limit = budget.work * (2 if _is_gaining(trials) else 1)
        spent = simulated and number >= max(_LEAST_TRIALS, budget.places) and work > limit
        return not spent and len(asked) < _at_once(number) and bool(sampler.next_point(study))

    deadline = budget.deadline
    most_kept = _POLISHING_SHARE * max(deadline - time.monotonic(), 0.0)
    with contextlib.closing(pool):
        while (seconds := deadline - time.monotonic() if simulated else math.inf) > 0:
            number = len(trials) + len(asked)
            left = min(budget.simulations - len(simulated) - len(asked), most - number)
            pool.expect(left, deadline - time.monotonic())
            if number < queue_end or (left > 0 and (unfinished or has_more(number))):
                asked.append(unfinished.popleft() if unfinished else study.ask())
                ended = trials[: max(number + 1 - _at_once(number), 0)]
                bar = Bar.after(
                    ended if number >= queue_end else [], max(budget.places, _LEAST_PLACES)
                )
                strategy = strategy_of(asked[-1])
                # A user's own schedule is ranked, however slow it is.
                pool.submit(strategy, Bar() if schedule_file(strategy.schedule) else bar)
                continue
            if not asked or not (found := pool.collect(None if seconds == math.inf else seconds)):
                break
            if found.predicted and found.fingerprint in simulated:
                found = replace(found, outcome="repeat", predicted=simulated[found.fingerprint])
            elif found.predicted:
                simulated[found.fingerprint] = found.predicted
            oldest = asked.popleft()
            tell(oldest, strategy_of(oldest), found)
            trials = codec.finished(study)
            on_trial(trials)
            if deadline < math.inf:
                deadline = budget.deadline - min(polishing_seconds(problem, trials), most_kept)
    reasons = [t.reason for t in trials if t.outcome == "refused"]
    refusals = tuple(dict.fromkeys([*estimator.prober.refusals.values(), *reasons]))
    if any(trial.peak_memory_bytes for trial in trials):
        is_late = time.monotonic() >= deadline and not sampler.exhausted
        cut_short = is_late and len(simulated) < min(budget.simulations, _LEAST_TRIALS)
        floor = estimator.floor_seconds(trial.point for trial in trials)
        candidates = polished(evaluator, trials, budget.deadline)
        return SearchOutcome(
            tuple(trials), candidates, sampler.exhausted, refusals, cut_short, floor
        )
    if trials and not refusals:
        first = trials[0].reason
        raise PlanError(f"No strategy passed the verifier. The first was {first}")
    raise nothing_compiles(problem, "".join(refusals[:1]))
