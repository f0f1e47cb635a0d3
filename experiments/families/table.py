"""The outcomes as Markdown, between two marks of a page."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
import transformers

from experiments.families.trials import STRATEGIES, Outcome

Outcomes = Mapping[str, Mapping[str, Outcome]]

_START, _END = "<!-- python -m experiments.families writes from here -->", "<!-- to here -->"
_LEFT_OUT = ("not built", "not decoder-only")
_COUNTED = ("exact", "refused", "crash", "no experts")
# A refusal without the directive that met it, the tags of its chunk, and the folders of its file.
_NOISE = re.compile(r"^the strategy, directive \d+ \(\w+\): | \((\w+=\d+(, )?)+\)|/\S+/(?=\w+\.py)")


def write_table(page: Path, outcomes: Outcomes) -> None:
    before, _, rest = page.read_text().partition(_START)
    lines = (_START, "", *_sections(outcomes), "", _END)
    page.write_text(before + "\n".join(lines) + rest.partition(_END)[2])


def counts(outcomes: Outcomes) -> Iterator[str]:
    yield _row("", *_COUNTED, "share that is exact")
    yield "|---" * (len(_COUNTED) + 2) + "|"
    for name in STRATEGIES:
        found = Counter[str](each[name]["verdict"] for each in outcomes.values())
        tried = found["exact"] + found["refused"] + found["crash"]
        share = f"{found['exact'] / tried:.0%}" if tried else ""
        yield _row(name, *(str(found[verdict]) for verdict in _COUNTED), share)


def _sections(outcomes: Outcomes) -> Iterator[str]:
    tried = {
        kind: each for kind, each in outcomes.items() if each["PP"]["verdict"] not in _LEFT_OUT
    }
    yield (
        f"transformers {transformers.__version__} lists {len(outcomes)} causal language models. "
        f"These are the {len(tried)} that are decoder-only and can be built small, with torch "
        f"{torch.__version__}."
    )
    yield from ("", *counts(tried), "", _row("`model_type`", *STRATEGIES, "why"))
    yield "|---" * (len(STRATEGIES) + 2) + "|"
    for kind, each in tried.items():
        yield _row(f"`{kind}`", *map(_cell, each.values()), _reasons(each))
    left_out = defaultdict(list)
    for kind in (kind for kind in outcomes if kind not in tried):
        outcome = outcomes[kind]["PP"]
        left_out[f"{outcome['verdict']}: {_short(outcome['reason'])}"].append(f"`{kind}`")
    yield from ("", "### Left out", "", _row("why", "`model_type`"), "|---|---|")
    yield from (_row(why, ", ".join(kinds)) for why, kinds in sorted(left_out.items()))


def _cell(outcome: Outcome) -> str:
    if outcome["verdict"] == "exact" and outcome["reason"]:
        return f"exact, {outcome['reason']}"
    return outcome["verdict"]


def _reasons(outcomes: Mapping[str, Outcome]) -> str:
    names = defaultdict(list)
    for name, outcome in outcomes.items():
        if outcome["verdict"] in ("refused", "crash"):
            names[_short(outcome["reason"])].append(name)
    return " ".join(f"{', '.join(some)}: {reason}." for reason, some in names.items())


def _short(reason: str) -> str:
    """The cause, which is a message's first sentence."""
    first = re.split(r"\.\s|\n(?! )", _NOISE.sub("", reason))[0]
    return " ".join(first.split()).rstrip(".").replace("|", r"\|")


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
