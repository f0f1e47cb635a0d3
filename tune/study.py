"""A search's trials as an Optuna study. A journal holds one study for each job and seed."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState, create_trial

from piper.errors import RunError
from piper.ir.kernels.graph import bind_samples
from piper.ir.kernels.kernel import Kernel
from piper.schedules.strategy import Strategy
from profiles import Profile
from tune.candidates import Predicted
from tune.problem import Problem
from tune.space import Space
from tune.trials import Trial
from tune.wording import describe

VERSION = 1
# What profiles have gained since studies of this version were first stored.
_LATER_FIGURES = (
    ("device", "workspace_bytes"),
    ("device", "strided_elements_per_second"),
    ("network", "communicator"),
    ("interference", "waiting"),
)


def identity(problem: Problem, space: Space, name: str, seed: int) -> dict[str, Any]:
    """What makes two searches the same one. No path or machine is part of it, but for `local`."""
    model, cluster, form = problem.model, problem.cluster, problem.subject.form
    profile = cluster.profile
    flops = {g: Kernel(bind_samples(g, 1), {}).flops() for g in {c.graph for c in model.chunks}}
    weights = [
        (key, model.sources[key].spec.shape, str(model.sources[key].spec.dtype))
        for key in sorted(problem.parameters)
    ]
    trained = sorted(problem.parameters & model.differentiable)
    choices = {
        axis.name: [
            json.dumps(Path(str(choice)).read_bytes().decode(errors="replace").split())
            if axis.name == "directives"
            else _label(choice)
            for choice in axis.choices
        ]
        for axis in space.axes
    }
    given = {
        key: list(map(_label, some)) for key, some in problem.given.items() if key not in choices
    }
    total_flops = sum(flops[chunk.graph] for chunk in model.chunks)
    hardware = profile.device.name if problem.measured else _figures(profile)
    return {
        "version": VERSION,
        "model": f"{Path(name).name} {_digest([weights, trained, total_flops])}",
        "batch": _digest(dict(form.shapes)),
        "profile": f"{profile.name} {_digest(hardware)}",
        "devices": problem.devices,
        "cluster": [cluster.devices_per_node, cluster.memory_gib, cluster.inter_node_gbps],
        "optimizer": problem.optimizer_states,
        "choices": _digest([choices, given, sorted(problem.given)]),
        "seed": seed,
    }


def _figures(profile: Profile) -> dict[str, Any]:
    """A profile that gives none of the later figures keeps the identity that it had before them."""
    figures = profile.model_dump(mode="json")
    given = profile.model_dump(mode="json", exclude_defaults=True)
    for section, key in _LATER_FIGURES:
        if key not in given.get(section, ()):
            del figures[section][key]
    return figures


class Record:
    """The study of `job`, an identity, in `storage` or else in memory.

    A stored study is taken up if `still_holds` says so of its trials. Otherwise it stays as it is,
    like those of other jobs, and a new one begins. `others` has the identities of all those.
    """

    def __init__(
        self,
        problem: Problem,
        space: Space,
        job: Mapping[str, Any],
        storage: BaseStorage | None = None,
        still_holds: Callable[[list[Trial]], bool] = lambda trials: True,
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._problem, self._space, self.job = problem, space, dict(job)
        self._storage = storage or optuna.storages.InMemoryStorage()
        self._axes = [axis for axis in space.axes if len(axis.choices) > 1]
        self._distributions: dict[str, BaseDistribution] = {
            axis.name: CategoricalDistribution([*map(_label, axis.choices)]) for axis in self._axes
        }
        title = f"{job['model'].split()[0]} on {job['devices']} x {job['profile'].split()[0]}"
        title += f", seed {job['seed']} ({_digest(job)})"
        stored = self._storage.get_all_studies()
        own = [study.study_name for study in stored if study.study_name.startswith(title)]
        self.others = [s.user_attrs.get("job", {}) for s in stored if s.study_name not in own]
        self.trials: list[Trial] = []
        self.outdated = False
        self._name = own[-1] if own else title
        if own:
            trials = self._stored_trials()
            if trials is not None and still_holds(trials):
                self.trials = trials
            else:
                self.outdated, self._name = True, f"{title} no. {len(own) + 1}"
        self._study: optuna.Study | None = None

    @property
    def study(self) -> optuna.Study:
        if self._study is None:
            place: dict[str, Any] = {"storage": self._storage, "study_name": self._name}
            if self._name in optuna.get_all_study_names(self._storage):
                self._study = optuna.load_study(**place)
            else:
                self._study = optuna.create_study(**place, direction="minimize")
            if "job" not in self._study.user_attrs:
                self._study.set_user_attr("job", self.job)
        return self._study

    def add(self, trial: Trial) -> None:
        """A trial is one line of the journal, so a kill leaves all of it or none."""
        fields = {f.name: getattr(trial, f.name) for f in dataclasses.fields(trial)}
        del fields["point"]
        fields["strategy"] = trial.strategy.as_dict()
        fields["predicted"] = trial.predicted and dataclasses.asdict(trial.predicted)
        frozen = create_trial(
            state=TrialState.COMPLETE if trial.predicted else TrialState.PRUNED,
            value=trial.predicted.step_seconds if trial.predicted else None,
            params={axis.name: _label(trial.point[axis.name]) for axis in self._axes},
            distributions=self._distributions,
            user_attrs={"summary": describe(trial.strategy), **fields},
            constraints={"memory_gib": trial.excess_bytes / 2**30},
        )
        try:
            self.study.add_trial(frozen)
        except OSError as error:
            raise RunError(f"Cannot add to the study: {error.strerror}.") from None

    def _stored_trials(self) -> list[Trial] | None:
        """None if another release, or another hand, wrote what this one cannot read."""
        frozen = self._storage.get_all_trials(self._storage.get_study_id_from_name(self._name))
        try:
            return [self._trial(one) for one in frozen if "outcome" in one.user_attrs]
        except Exception:
            return None

    def _trial(self, frozen: FrozenTrial) -> Trial:
        point = {axis.name: axis.choices[0] for axis in self._space.axes}
        for axis in self._axes:
            labels = [_label(choice) for choice in axis.choices]
            point[axis.name] = axis.choices[labels.index(frozen.params[axis.name])]
        # Earlier releases gave every plan the same memory, and so did not store it.
        usable = self._problem.cluster.usable_memory_bytes
        stored: dict[str, Any] = {"usable_memory_bytes": usable, **frozen.user_attrs}
        fields = {f.name: stored[f.name] for f in dataclasses.fields(Trial)[1:]}
        # The file may lie elsewhere on this machine.
        fields["strategy"] = Strategy(
            **fields["strategy"] | {"directives": point.get("directives")}
        )
        fields["predicted"] = fields["predicted"] and Predicted(**fields["predicted"])
        return Trial(point, **fields)


def _label(choice: Hashable) -> int | float | str:
    if choice is None or choice == ():
        return "default"
    if isinstance(choice, tuple):
        return " ".join(str(_label(part)) for part in choice)
    return choice if isinstance(choice, int | float) else getattr(choice, "__name__", str(choice))


def _digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, default=str).encode()).hexdigest()[:10]
