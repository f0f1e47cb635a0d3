"""Fit the shipped profiles to published measurements, and print the errors on held-out rows.

    python -m experiments.fit_profiles DATA_DIR [--out DIR]

DATA_DIR holds the folders of tables and the trace that docs/background/cost-model.md names. Each
curve is fitted through the code that later prices with it.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from experiments.fit_profiles.datasheets import DATASHEETS
from experiments.fit_profiles.kernels import fit_kernels, with_strided_rate
from experiments.fit_profiles.network import fit_across_nodes, fit_dispatch, fit_within_nodes
from experiments.fit_profiles.training import in_training
from piper.errors import InputError
from profiles import Profile, save_profile
from profiles.files import SHIPPED_FOLDER

TABLES = {
    "gemm": ["hardware/gemm"],
    "attention": ["hardware/attention"],
    "moe": ["hardware/moe"],
    "collectives": [
        "hardware/collectives",
        "hardware-modern/collectives-nvl72",
        "hardware-modern/collectives-other-gpus",
    ],
    "training": ["hardware-modern/attention-training"],
    "narrow": ["hardware-modern/gemm-low-precision", "hardware-modern/gemm-other-gpus"],
    "dispatch": ["hardware-modern/expert-dispatch"],
}
TRACE = "traces/h100-qwen-forward-shapes.json.gz"


def fit_profiles(folder: Path) -> list[Profile]:
    data = {
        name: pd.concat(_read(folder, file) for file in files) for name, files in TABLES.items()
    }
    collectives = data["collectives"].replace({"op": {"alltoall": "all_to_all"}})
    print("| curve | rows held out | mean error | 90th percentile | mean, from 0.2 ms |")
    print("|---|---|---|---|---|")
    fitted: dict[str, Profile] = {}
    for name, sheet in DATASHEETS.items():
        h100, lender = fitted.get("h100"), fitted.get(sheet.like)
        profile = fit_kernels(name, data, lender)
        profile = fit_within_nodes(profile, collectives, lender or h100 or profile)
        profile = fit_across_nodes(profile, collectives, h100)
        fitted[name] = fit_dispatch(profile, data["dispatch"], h100 or profile)
    return [with_strided_rate(in_training(profile), folder / TRACE) for profile in fitted.values()]


def _read(folder: Path, table: str) -> pd.DataFrame:
    if not (path := folder / f"{table}.csv").is_file():
        raise InputError(f"{path}: there is no such file. Name the folder that holds {table}.csv.")
    return pd.read_csv(path)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Fit the shipped profiles to measurements.")
    parser.add_argument("data_dir", type=Path, help="the folder that holds hardware/gemm.csv")
    parser.add_argument("--out", type=Path, default=SHIPPED_FOLDER, help="where to write profiles")
    options = parser.parse_args(arguments)
    try:
        for profile in fit_profiles(options.data_dir):
            save_profile(profile, options.out / f"{profile.name}.json")
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
