"""A model's weights on their way to the workers and back. No process needs room for them all."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from piper.capture.subject import Subject
from piper.cluster import Pool
from piper.errors import InputError, PiperError
from piper.ir.plan import Plan
from piper.runtime.state import State
from piper.training.storage.adapters import adapter_of
from piper.training.storage.blocks import Stored
from piper.training.storage.constructors import warn_of_defaults
from piper.training.storage.initial import initial_tensors
from piper.training.storage.pretrained import Found, first_names
from piper.training.storage.shares import fill_share

# The driver sends tensors in loads of about this size. If the meta device's take more, the workers
# initialise them, which is worth their importing the model's code.
_LOAD_BYTES = 2**28


class Weights:
    """`plans` has each worker's plan, and `found` the weights that start from files.

    `entries` are the model's tensors that are saved, under their first names, and `aliases` leads
    there from each name in its state dict. The `spare` ones never change, and no worker has them
    exactly: they are unused, or held in a narrower type. For each worker, `holders` names what it
    holds, and `owners` what it is asked for. Of a model with an `adapter`, a checkpoint leaves out
    the `frozen` rest.
    """

    def __init__(
        self,
        subject: Subject,
        plans: Sequence[Plan | None],
        pool: Pool,
        seed: int,
        found: Found,
    ) -> None:
        self.module, self._pool, self._seed = subject.module, pool, seed
        self._literals = subject.model.literals
        self._found = found
        self.most_on_a_host = max(Counter(rank.host for rank in pool.placements).values())
        self._tensors = dict((*self.module.named_parameters(), *self.module.named_buffers()))
        self.aliases = first_names(self.module)
        biases = [update.buffer for update in subject.model.bias_updates]
        self.entries = {name: self._tensors[name] for name in (*self.aliases.values(), *biases)}
        types = {plan: _held_types(plan) for plan in {*plans} if plan}
        self.holders = [set(types[plan]) if plan else set() for plan in plans]
        buckets = [bucket for plan in types for bucket in plan.buckets if bucket.gradients]
        self.trained = {m.name for bucket in buckets for m in bucket.members if m.numel}
        originals = {n: self._found.get(n, tensor).dtype for n, tensor in self.entries.items()}
        exact = {
            name
            for held in types.values()
            for name, dtype in held.items()
            if name in self.entries and self.entries[name].numel()
            if name in self.trained
            or name in biases
            or dtype in (self.entries[name].dtype, originals[name])
        }
        self.adapter, self.stored_dtypes = adapter_of(self.module), originals
        changing = {*self.adapter.keys.values(), *biases} if self.adapter else self.entries.keys()
        self.frozen = self.entries.keys() - changing
        self.spare = self.entries.keys() - exact
        # Their files may be replaced while we run, as by an export to the same folder.
        self._replaced = {n: self._found[n].whole() for n in self.spare & self._found.keys()}
        self.owners: list[set[str]] = []
        spoken: set[str] = set()
        for plan, names in zip(plans, self.holders, strict=True):
            self.owners.append(names & exact - spoken)
            spoken.update(constant.name for constant in (plan.constants if plan else ()))

    def on_workers(
        self, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]
    ) -> list[Any]:
        """Call `function(state, ...)` on each worker. All finish before an error is raised."""
        results = self._pool.call("on_state", [(function, *call) for call in calls])
        for result in results:
            if isinstance(result, PiperError):
                raise result
        return results

    def fill(self) -> None:
        """Give each worker its share of the initial weights."""
        left = set().union(*self.holders) & self._tensors.keys()
        stored = {name: found for name, found in self._found.items() if isinstance(found, Stored)}
        if stored:
            self._deal(fill_share, stored)
        left -= stored.keys()
        blank = {name for name in left - self._found.keys() if self._tensors[name].is_meta}
        warn_of_defaults(self.module, blank)
        real_bytes = sum(tensor.nbytes for tensor in self._tensors.values() if not tensor.is_meta)
        if sum(self._tensors[name].nbytes for name in blank) > _LOAD_BYTES >= real_bytes:
            calls = [(self.module, self._seed, blank & names) for names in self.holders]
            # If the model cannot be pickled, the driver does it. Any other fault comes up again.
            with contextlib.suppress(InputError):
                self.on_workers(_initialise, calls)
                left -= blank
        for load in _in_loads(itertools.chain(self._initial(left), self._literals.items())):
            self._deal(State.fill, load)

    def _deal(self, function: Callable[[State, Any], None], table: Mapping[str, Any]) -> None:
        self.on_workers(
            function, [({n: table[n] for n in h & table.keys()},) for h in self.holders]
        )

    def whole(self, names: Collection[str], gradients: bool = False) -> dict[str, Tensor]:
        """Whole tensors in the model's own types, or gradients in the type of their sums."""
        tensors = {n: t.cpu().clone() for n, t in self._initial(self.spare.intersection(names))}
        calls = [(spoken.intersection(names), gradients) for spoken in self.owners]
        for box in itertools.chain(*filter(None, self.on_workers(State.owned, calls))):
            if box.name not in tensors:
                like = self.entries[box.name]
                dtype = box.values.dtype if gradients else like.dtype
                tensors[box.name] = torch.empty(like.shape, dtype=dtype, device="cpu")
            box.within(tensors[box.name]).copy_(box.values)
        return tensors

    def current(self, name: str) -> Tensor:
        """Any parameter or buffer, also one that is not saved."""
        return self.whole({name})[name] if name in self.entries else next(self._initial({name}))[1]

    def spare_tensors(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Another thread may read them, since all random numbers are drawn at the call."""
        spare = self.spare.intersection(names)
        read = spare & (self._replaced.keys() | self._found.keys())
        return itertools.chain(self._initial(read), [*self._initial(spare - read)])

    def replace_spare(self, stored: Mapping[str, Stored]) -> None:
        """Keep in memory only those that differ from what the model started with."""
        for name, present in self.spare_tensors(stored):
            if not (loaded := stored[name].whole().to(present.dtype)).equal(present.cpu()):
                self._replaced[name] = loaded

    def _initial(self, names: set[str]) -> Iterator[tuple[str, Tensor]]:
        found = names & (self._replaced.keys() | self._found.keys())
        for name in sorted(found):
            tensor = self._replaced[name] if name in self._replaced else self._found[name].whole()
            yield name, tensor.to(self._tensors[name].dtype)
        if names - found:
            yield from initial_tensors(self.module, self._seed, names - found)


def _held_types(plan: Plan) -> dict[str, torch.dtype]:
    members = {m.name: bucket.master.spec.dtype for bucket in plan.buckets for m in bucket.members}
    return members | {constant.name: constant.spec.dtype for constant in plan.constants}


def _in_loads(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    load: dict[str, Tensor] = {}
    held = 0
    for name, tensor in tensors:
        load[name], held = tensor.cpu(), held + tensor.nbytes
        if held >= _LOAD_BYTES:
            yield load
            load, held = {}, 0
    yield load


def _initialise(state: State, module: nn.Module, seed: int, names: set[str]) -> None:
    for name, tensor in initial_tensors(module, seed, names):
        state.fill({name: tensor})
