"""python -m experiments.families [KIND ...]

Try every decoder-only language model of the installed transformers, and write the table of
docs/models.md. Outcomes are kept in a file, so a second run tries only the families that it lacks
and those that are named.
"""

import argparse
import json
import os
import sys
import time
import warnings
from pathlib import Path

# Some models ask the Hub for kernels while they are built. It reads this when it is imported.
os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers

from experiments.families.table import counts, write_table
from experiments.families.tiny import KINDS
from experiments.families.trials import Workers, try_family

_ROOT = Path(__file__).parents[2]


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help="try these again")
    parser.add_argument("--outcomes", type=Path, default=_ROOT / "build" / "families.json")
    parser.add_argument("--page", type=Path, default=_ROOT / "docs" / "models.md")
    options = parser.parse_args()
    if unknown := sorted({*options.kinds} - {*KINDS}):
        parser.error(f"transformers has no causal language model {unknown[0]}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    options.outcomes.parent.mkdir(parents=True, exist_ok=True)
    kept = json.loads(options.outcomes.read_text()) if options.outcomes.exists() else {}
    with Workers() as workers:
        for kind in options.kinds or [kind for kind in KINDS if kind not in kept]:
            start = time.perf_counter()
            kept[kind] = try_family(kind, workers)
            options.outcomes.write_text(json.dumps(kept, indent=1))
            verdicts = ", ".join(outcome["verdict"] for outcome in kept[kind].values())
            print(f"{kind}: {verdicts} ({time.perf_counter() - start:.0f} s)", flush=True)
    outcomes = {kind: kept[kind] for kind in KINDS if kind in kept}
    print(*counts(outcomes), sep="\n")
    if len(outcomes) == len(KINDS):
        write_table(options.page, outcomes)
    return int(any(o["verdict"] == "crash" for each in outcomes.values() for o in each.values()))


if __name__ == "__main__":
    sys.exit(main())
