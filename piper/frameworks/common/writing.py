"""What a writer is given, what it gives back, and the launch script that every one writes."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from piper.frameworks.formats.marked import HOLE, Marked, Unknown, hole, plain
from piper.frameworks.formats.settings import ENVIRONMENT, Settings, Values
from piper.frameworks.options import Options
from piper.ir.mesh import divisors
from piper.models.config import ModelConfig
from piper.schedules.strategy import Strategy

VERSION = 1
_HERE = Unknown("this script's folder", "HERE", unset=True)


@dataclass(frozen=True)
class Setup:
    """A job with its strategy, whose `stage_layers` are stated, to be written to `folder`.

    `model` is a name with the `changes` to it. `shape` is None unless it is like a preset.
    `train` has the job's hyperparameters, and `csv` its schedule, if PyTorch can run that.
    """

    model: str
    changes: Mapping[str, Any]
    shape: ModelConfig | None
    seq_len: int
    dtype: str
    grad_dtype: str
    global_batch: int
    devices_per_node: int
    strategy: Strategy
    options: Options
    train: Mapping[str, Any]
    csv: str | None
    folder: Path
    lora: Mapping[str, Any] | None = None

    @property
    def microbatch(self) -> int:
        return self.global_batch // (self.strategy.dp * self.strategy.microbatches)

    @property
    def per_node(self) -> int:
        """Launchers start as many workers on every node."""
        return max(n for n in divisors(self.strategy.devices) if n <= self.devices_per_node)

    @property
    def nodes(self) -> int:
        return self.strategy.devices // self.per_node

    @property
    def bucket_elements(self) -> int | None:
        mib = self.strategy.bucket_mib
        return None if mib is None else max(1, round(mib * 2**20 / element_bytes(self.dtype)))


def element_bytes(dtype: str) -> int:
    """A bucket is measured by its weights."""
    return 4 if dtype == "fp32" else 2


class Wanted(NamedTuple):
    """A setup as a framework's settings.

    `layout` has groups of settings that together say one thing. `job` has all else, by the key of a
    job that it follows from: a user's file keeps its own unless they gave that key. The settings
    refer to `files`.
    """

    layout: Sequence[Values]
    job: Mapping[str, Values]
    files: Mapping[str, str] = {}

    @property
    def values(self) -> Values:
        groups = (*self.job.values(), *self.layout)
        return {key: value for group in groups for key, value in group.items()}


def beside_script(name: str) -> Marked:
    return hole(_HERE) + plain(f"/{name}")


def torchrun(setup: Setup) -> str:
    if setup.nodes == 1:
        return f"torchrun --standalone --nproc-per-node {setup.per_node}"
    return (
        f"torchrun --nnodes {setup.nodes} --nproc-per-node {setup.per_node} --node-rank "
        f'"${{NODE_RANK:?}}" \\\n'
        '    --master-addr "${MASTER_ADDR:?}" --master-port "${MASTER_PORT:-29500}"'
    )


def flags_of(settings: Settings, **paths: Marked) -> list[list[Marked]]:
    """A line for each flag. `paths` take the place of those flags' values."""
    flags = {key: each.words for key, each in settings.all.items() if key.startswith("--")}
    flags |= {key: (path,) for key, path in paths.items()}
    return [[plain(key), *words] for key, words in flags.items()]


def script(
    purpose: str,
    settings: Settings,
    launcher: str,
    entry: Sequence[Marked],
    lines: Iterable[Sequence[Marked]],
    last: str = "",
) -> str:
    """Users' text is quoted. What their own script left open becomes a variable."""
    names: dict[Unknown, str] = {}

    def variable(unknown: Unknown, alone: bool) -> str:
        is_named = re.fullmatch(r"[A-Za-z_]\w*", unknown.variable, re.ASCII) and not unknown.part
        name = names.setdefault(
            unknown._replace(splits=False),
            unknown.variable if is_named else f"VALUE_{len(names) + 1}",
        )
        if alone and ((unknown.unset and unknown.splits) or "" in unknown.choices):
            return f"${{{name}}}"
        if alone and unknown.splits:
            return f"${{{name}:?}}"
        return f'"${{{name}}}"' if unknown.unset else f'"${{{name}:?}}"'

    def quoted(word: Marked) -> str:
        texts = [shlex.quote(text) if text else "" for text in word.text.split(HOLE)]
        holes = [variable(unknown, word.text == HOLE) for unknown in word.holes]
        return "".join(text + name for text, name in zip(texts, [*holes, ""], strict=False)) or "''"

    arguments = [f"    {' '.join(map(quoted, line))}" for line in lines]
    command = " ".join([launcher, *map(quoted, entry), '"${ARGS[@]}" "$@"', last]).strip()
    exports = [
        f"export {key.removeprefix(ENVIRONMENT)}={quoted(each.words[0])}"
        for key, each in settings.all.items()
        if re.fullmatch(r"\$[A-Za-z_]\w*", key, re.ASCII) and each.words and not each.words[0].holes
    ]
    needed = [name for name in dict.fromkeys(names.values()) if name not in ("HERE", "HOME")]
    needed += re.findall(r"\$\{(\w+):\?\}", launcher)
    head = [
        "#!/usr/bin/env bash",
        f"# Written by Piper (format version {VERSION}) for {purpose}",
        "# Run it on every node. Further arguments are passed on.",
        *[f"# Set these first: {', '.join(needed)}."] * bool(needed),
        *['HERE=$(dirname "$0")'] * (_HERE in names or "$HERE" in launcher),
    ]
    return "\n".join([*head, *exports, "ARGS=(", *arguments, ")", command, ""])
