"""python -m experiments.paper [ABLATION...] [--only simulated|tuned|measured|plots] [--out DIR]"""

import argparse
import functools
import gc
import sys
import time
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from experiments.paper import measured, plots, simulated, tuned
from experiments.paper.ablations import ABLATIONS, Ablation
from experiments.paper.tables import markdown, with_table
from experiments.pictures import write_png
from piper.errors import InputError, PiperError, suggest

_PARTS = ("simulated", "tuned", "measured")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments.paper")
    add = parser.add_argument
    add("names", nargs="*", metavar="ABLATION", help=f"of {', '.join(ABLATIONS)}; by default all")
    add("--only", choices=(*_PARTS, "plots"), help="take the other tables from an earlier run")
    add("--out", type=Path, default=Path("build/paper"), help="for the tables and plots")
    add("--rounds", type=int, default=3, help="turns that each measured case gets")
    add(
        "--doc",
        type=Path,
        help="a page whose tables and pictures to refresh: docs/background/paper.md",
    )
    options = parser.parse_args()
    for name in {*options.names} - ABLATIONS.keys():
        parser.error(f"there is no ablation '{name}'. {suggest(name, ABLATIONS)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.doc and not options.doc.is_file():
        parser.error(f"{options.doc} is not a file")
    return options


def main(options: argparse.Namespace) -> None:
    names, out = options.names or list(ABLATIONS), options.out
    out.mkdir(parents=True, exist_ok=True)
    gc.set_threshold(200_000, 50, 100)  # plans are many small objects, and none is garbage
    makers: dict[str, Callable[[Ablation], pd.DataFrame]] = {
        "simulated": simulated.table,
        "tuned": functools.partial(tuned.table, out=out),
    }
    for part, make in makers.items():
        for name in names if options.only in (None, part) else ():
            start, cpu_start = time.perf_counter(), time.process_time()
            make(ABLATIONS[name]).to_csv(out / f"{name}-{part}.csv", index=False)
            wall, cpu = time.perf_counter() - start, time.process_time() - cpu_start
            print(f"{name}, {part}: {wall:.0f} s, {cpu:.0f} s of CPU here", file=sys.stderr)
    if options.only in (None, "measured"):
        for name, table in measured.tables(names, options.rounds):
            table.to_csv(out / f"{name}-measured.csv", index=False)
    for name in names:
        _show(name, out, options.doc)


def _show(name: str, out: Path, doc: Path | None) -> None:
    ablation, files = ABLATIONS[name], {part: out / f"{name}-{part}.csv" for part in _PARTS}
    parts = {part: pd.read_csv(file) for part, file in files.items() if file.exists()}
    winners = parts.pop("tuned", pd.DataFrame())
    if not winners.empty:
        parts = {"simulated": pd.DataFrame()} | parts
        both = pd.concat([parts["simulated"], winners], ignore_index=True)
        settings = list(dict.fromkeys(both["setting"]))
        parts["simulated"] = both.sort_values(
            "setting", key=lambda column: column.map(settings.index), kind="stable"
        )
    if not parts:
        print(f"{out} has no table for {name} yet.", file=sys.stderr)
        return
    for part, table in parts.items():
        text = markdown(table, whole_numbers=name == "batch")
        print(f"\n{ablation.title}, {part}: {ablation.unit}\n\n{text}")
        if doc:
            doc.write_text(with_table(doc.read_text("utf-8"), f"{name}-{part}", text), "utf-8")
    figure, page = plots.plot(ablation, parts), out / f"{name}.html"
    figure.write_html(page, include_plotlyjs="directory", config={"displayModeBar": False})
    if doc:
        image = doc.parent / "images" / f"paper-{name}.png"
        image.parent.mkdir(exist_ok=True)
        write_png(figure, image)


if __name__ == "__main__":
    try:
        main(_options())
    except (PiperError, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError | OSError) else 1)
