"""Data that a user's function gives: a data set, or anything that can be iterated."""

import contextlib
import itertools
import random
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from piper.capture.batch import BatchForm, Inputs, input_name
from piper.errors import InputError
from piper.inputs.user_code import UserFunction
from piper.training.data.order import Data, Epochs, mixed
from piper.training.data.tokens import IDS, LABELS, POSITIONS

_MASK = input_name("attention_mask")


def custom_data(function: UserFunction, form: BatchForm, seed: int, shuffle: bool) -> Data:
    made = _made(function, seed)
    if indexed := _is_data_set(made):
        with function.blamed():
            size = len(made)
        if not size:
            raise InputError(f"{function} gave no samples.")
        _warn_of_unused(first := _item(function, made, 0), form)
        if len(next(iter(_rows(first, form, f"{function}").values()))) == 1:
            return Epochs(DataSet(function, form, seed, size, made), seed if shuffle else None)
    if not (indexed or isinstance(made, Iterable)) or isinstance(made, Mapping | str):
        raise InputError(
            f"{function} must return a data set or an iterable, not a {type(made).__name__}."
        )
    return Stream(function, form, seed)


def first_item(function: UserFunction, seed: int) -> Any:
    with torch.random.fork_rng(devices=[]):
        made = _made(function, seed)
        with function.blamed():
            return made[0] if _is_data_set(made) else next(iter(made), None)


def _is_data_set(made: Any) -> bool:
    indexed = hasattr(made, "__len__") and hasattr(made, "__getitem__")
    return indexed and not isinstance(made, torch.utils.data.IterableDataset | Mapping | str)


class DataSet:
    """Each process that reads it calls the function for itself.

    Random generators are seeded for each sample, so that all stages see the same augmentation.
    """

    def __init__(
        self, function: UserFunction, form: BatchForm, seed: int, size: int, made: Any = None
    ) -> None:
        self._function, self._form, self._seed, self._size = function, form, seed, size
        self._made = made

    def __reduce__(self) -> tuple[Any, ...]:
        return DataSet, (self._function, self._form, self._seed, self._size)

    @property
    def identity(self) -> str:
        return f"{self._function.identity} {self._size}"

    def __len__(self) -> int:
        return self._size

    def take(self, indices: Sequence[int], position: int) -> Inputs:
        if self._made is None:
            self._made = _made(self._function, self._seed)
        if len(self._made) != self._size:
            sizes = f"{self._size} samples once, and {len(self._made)} another time"
            raise InputError(f"{self._function} gave {sizes}. Make it give the same each time.")
        samples = []
        for at, index in enumerate(indices, start=position):
            _seed(self._seed, at)
            where = f"sample {index} of {self._function}"
            samples.append(_rows(_item(self._function, self._made, index), self._form, where))
            if len(next(iter(samples[-1].values()))) != 1:
                raise InputError(f"{where} is a batch, but the first was one sample.")
        return _joined(samples)


class Stream:
    """Samples, or batches of any size, that can only be read in order, and so by one process.

    At their end the function is called again. To go back, they are read again from the start.
    """

    def __init__(self, function: UserFunction, form: BatchForm, seed: int) -> None:
        self._function, self._form, self._seed = function, form, seed
        self._position, self._samples = 0, self._endless()

    @property
    def identity(self) -> str:
        return f"{self._function.identity} {self._seed}"

    def rows(self, position: int, count: int) -> Inputs:
        if position < self._position:
            self._position, self._samples = 0, self._endless()
        skipped, self._position = position - self._position, position + count
        return _joined([*itertools.islice(self._samples, skipped, skipped + count)])

    def once(self, count: int) -> Iterator[Inputs]:
        samples = self._pass(0)
        while some := [*itertools.islice(samples, count)]:
            yield _joined(some)

    def _endless(self) -> Iterator[Inputs]:
        for epoch in itertools.count():
            yield from self._pass(epoch)

    def _pass(self, epoch: int) -> Iterator[Inputs]:
        made, end, samples = _made(self._function, self._seed + epoch), object(), 0
        with self._function.blamed():
            items = iter(made)
        for number in itertools.count():
            _seed(self._seed, epoch, number)
            with self._function.blamed():
                if (item := next(items, end)) is end:
                    break
            if not number:
                _warn_of_unused(item, self._form)
            rows = _rows(item, self._form, f"item {number} of {self._function}")
            for sample in zip(*(tensor.unsqueeze(1) for tensor in rows.values()), strict=True):
                samples += 1
                yield dict(zip(rows, sample, strict=True))
        if not samples:
            again = " when it was called again. Make a new iterator in each call" if epoch else ""
            raise InputError(f"{self._function} gave no samples{again}.")


@dataclass(frozen=True)
class Example:
    """The rows of a model's example batch."""

    inputs: Inputs
    identity = "the example batch"

    def __len__(self) -> int:
        return len(next(iter(self.inputs.values())))

    def take(self, indices: Sequence[int], position: int) -> Inputs:
        return {name: tensor[[*indices]] for name, tensor in self.inputs.items()}


def _made(function: UserFunction, seed: int) -> Any:
    _seed(seed)
    return function()


def _item(function: UserFunction, made: Any, index: int) -> Any:
    with function.blamed():
        return made[index]


def _seed(*numbers: int) -> None:
    seed = mixed(*numbers)
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def _rows(item: Any, form: BatchForm, where: str) -> Inputs:
    """A sample or a batch, as rows of the inputs that are split."""
    names = [name for name in form.shapes if name not in form.broadcast]
    if isinstance(item, Mapping):
        given = {input_name(key): value for key, value in item.items()}
    elif {*names} == {IDS, LABELS} and not _is_pair(item):
        given = {IDS: item}
    else:
        values = item if isinstance(item, tuple | list) else [item]
        keys = form.shapes if len(values) == len(form.shapes) else names
        if len(values) != len(keys):
            raise InputError(f"{where} has {len(values)} parts, but the model takes {len(names)}.")
        given = dict(zip(keys, values, strict=True))
    if makes_labels := IDS in given and LABELS not in given:
        given[LABELS] = given[IDS]
    for name in (name for name in names if name not in given):
        raise InputError(f"{where} has no {name}. It has {', '.join(given) or 'nothing'}.")
    rows = {name: _tensor(given[name], name, form, where) for name in names}
    if IDS in rows and len(rows.get(POSITIONS, ())) == 1:
        rows[POSITIONS] = rows[POSITIONS].expand(len(rows[IDS]), *rows[POSITIONS].shape[1:])
    if len({len(tensor) for tensor in rows.values()}) > 1:
        raise InputError(f"The tensors in {where} differ in their number of samples.")
    if makes_labels and LABELS in rows and _MASK in given:
        mask = torch.as_tensor(given[_MASK])
        if mask.numel() == rows[LABELS].numel():
            rows[LABELS].masked_fill_(mask.reshape(rows[LABELS].shape) == 0, -100)
    if IDS in rows:
        _refuse_dropped({n: v for n, v in given.items() if n not in form.shapes}, rows, where)
    return rows


def _warn_of_unused(item: Any, form: BatchForm) -> None:
    for key in item if isinstance(item, Mapping) else ():
        if input_name(key) not in (*form.shapes, _MASK, POSITIONS):
            message = f"The data's '{key}' is left out, as the model's batch has no such input."
            warnings.warn(message, stacklevel=1)


def _refuse_dropped(dropped: Mapping[str, Any], rows: Inputs, where: str) -> None:
    """Only plain positions, and padding at the end that has no labels, change nothing."""
    ids = rows[IDS]
    for name in dropped.keys() & {_MASK, POSITIONS}:
        given = torch.as_tensor(dropped[name]).long()
        if is_idle := given.numel() in (ids.numel(), ids.shape[1]):
            given = given.reshape(-1, ids.shape[1]).expand_as(ids)
            if name == POSITIONS:
                is_idle = given.equal(torch.arange(ids.shape[1]).expand_as(ids))
            else:
                counted = rows.get(LABELS, ids) != -100
                is_idle = not (counted & (given.cummin(1).values != 1)).any()
        if not is_idle:
            raise InputError(
                f"In {where}, {name.removeprefix('input ')} matters, but the model's batch has "
                "none. Use a model that takes it, and give it in every sample of data."
            )


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and hasattr(item[0], "__len__")


def _tensor(value: Any, name: str, form: BatchForm, where: str) -> Tensor:
    shape, dtype, tensor = form.shapes[name][1:], form.dtypes[name], None
    with contextlib.suppress(TypeError, ValueError):
        tensor = value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    if tensor is None:
        raise InputError(
            f"In {where}, {name} is a {type(value).__name__}, not an array of numbers."
        )
    rows = tensor[None] if tensor.shape == shape else tensor
    if not rows.dim() or rows.shape[1:] != shape or not torch.can_cast(rows.dtype, dtype):
        raise InputError(
            f"In {where}, {name} is {tensor.dtype} {list(tensor.shape)}, but the model takes "
            f"samples of {dtype} {list(shape)}. Pad or cut them to that (with labels of -100, for "
            "a language model)."
        )
    return rows.to("cpu", dtype, copy=True)  # a generator may fill one tensor again and again


def _joined(samples: Sequence[Inputs]) -> Inputs:
    return {name: torch.cat([sample[name] for sample in samples]) for name in samples[0]}
