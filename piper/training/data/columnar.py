"""Parquet and Arrow files, and data sets by name or folder, read by Hugging Face's `datasets`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from piper.errors import InputError, cause_of, suggest
from piper.inputs.text import shown
from piper.releases import optional
from piper.training.data.records import COMPANIONS, Layout, Record, layouts_in

_ROWS_AT_ONCE = 4096
_SAVED = ("state.json", "dataset_dict.json")


def columnar_records(path: Path, kind: str, layouts: Sequence[Layout]) -> Iterator[Record]:
    """A few thousand rows are in memory at a time."""
    datasets = optional("datasets", "Parquet and Arrow files")
    import pyarrow as pa
    from pyarrow import parquet

    with _explained(f"{shown(path)} is cut short, or is no {kind.title()} file"):
        if kind == "parquet":
            file = parquet.ParquetFile(path)
            names = _wanted(file.schema_arrow.names, layouts, shown(path))
            batches = file.iter_batches(_ROWS_AT_ONCE, columns=names)
        else:
            mapped = pa.memory_map(str(path))
            is_stream = mapped.read_at(6, 0) != b"ARROW1"
            table = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(mapped).read_all()
            batches = table.select(_wanted(table.column_names, layouts, shown(path))).to_batches()
        parts = (datasets.Dataset(pa.table(batch), fingerprint=kind) for batch in batches)
        for number, row in enumerate((row for part in parts for row in part), 1):
            yield Record(f"{shown(path)}, row {number}", _as_written(row))


class NamedSet:
    """One split of a data set on the Hub or in a folder. `options` are those of `load_dataset`."""

    def __init__(self, name: str, options: Mapping[str, Any], splits: Sequence[str]) -> None:
        """Without a `split` among the options, it is the first of `splits` that there is."""
        datasets, folder = optional("datasets", "data sets by name or folder"), Path(name)
        self.name = str(shown(folder))
        if options.get("streaming"):
            raise InputError("a data set is read whole. To stream one, use a file.py:function.")
        with (
            _explained(f"{self.name} is no file, and cannot be loaded as a data set"),
            # It would report each reading of a folder to the Hub.
            mock.patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", not folder.is_dir()),
            _without_bars(datasets),
        ):
            if any((folder / file).exists() for file in _SAVED):
                found = datasets.load_from_disk(name)
                for key in options.keys() - ({"split"} if isinstance(found, Mapping) else {*()}):
                    raise InputError(f"{self.name} was saved whole, and takes no {key}.")
                splits = [options["split"]] if options else splits
            else:
                found = datasets.load_dataset(name, **options)
        if isinstance(found, Mapping):
            if not (split := next((split for split in splits if split in found), None)):
                raise InputError(
                    f"{self.name} has no split '{splits[0]}'. Name one in its arguments, as in "
                    f'data_args = {{ split = "train" }}. {suggest(splits[0], found)}'
                )
            found = found[split]
        self._rows = found

    @property
    def nbytes(self) -> int:
        return self._rows.data.nbytes

    @property
    def stamp(self) -> object:
        files = (Path(each["filename"]) for each in self._rows.cache_files)
        return self._rows._fingerprint, [(file, file.stat().st_mtime_ns) for file in files]

    def records(self, layouts: Sequence[Layout]) -> Iterator[Record]:
        rows = self._rows.select_columns(_wanted(self._rows.column_names, layouts, self.name))
        for number, row in enumerate(rows.with_format(None), 1):
            yield Record(f"{self.name}, row {number}", _as_written(row))


def _as_written(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each object in a column every key that any has, as a null."""

    def bare(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: bare(inner) for key, inner in value.items() if inner is not None}
        is_nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
        return [*map(bare, value)] if is_nested else value

    return {key: bare(value) for key, value in row.items()}


def _wanted(names: Sequence[str], layouts: Sequence[Layout], where: object) -> list[str]:
    """Other columns may hold images, which would be decoded."""
    try:
        keys = {*COMPANIONS}.union(*layouts_in(names, layouts))
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    return [name for name in names if name in keys]


@contextlib.contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Arrow, the Hub and each of the library's loaders have their own
        raise InputError(f"{failure}: {_short(cause_of(error))}.") from None


def _short(cause: str) -> str:
    """The library may list all of a configuration before it says what is wrong."""
    return cause if len(cause) <= 300 else f"{cause[:100]} ... {cause[-180:]}"


@contextlib.contextmanager
def _without_bars(datasets: Any) -> Iterator[None]:
    """They would draw over a command's own."""
    with contextlib.ExitStack() as stack:
        if not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        yield
