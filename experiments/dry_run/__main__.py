"""Run commands and checks under the stand-in driver. None of this runs on a GPU."""

import argparse
import contextlib
import os
import sys
from pathlib import Path

from experiments.dry_run.machine import Machine

_TABLES = ("strategies", "memory")


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if options.action == "run":
        if not options.command:
            parser.error("name a command to run")
        _run(options)
    if "STAND_IN_DEVICES" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, Machine().environment())
    from experiments.dry_run import figures
    from experiments.dry_run.bench import PRESETS, Bench
    from experiments.dry_run.strategies import CASES

    with contextlib.closing(Bench()) as bench:
        if options.action == "launches":
            if unknown := {*options.cases} - {f"{m}/{name}" for m in PRESETS for name in CASES}:
                parser.error(
                    f"there is no case {min(unknown)}. Models: {', '.join(PRESETS)}. "
                    f"Strategies: {', '.join(CASES)}."
                )
            figures.print_launches(bench, options.cases)
            return
        if options.only != "memory":
            figures.print_strategies(bench)
        if options.only != "strategies":
            figures.print_memory(bench)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m experiments.dry_run", description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    run = actions.add_parser("run", help="run any command under the stand-in driver")
    run.add_argument("--devices", type=int, default=4, choices=range(1, 65), metavar="N")
    run.add_argument("--capability", type=int, default=90, choices=(80, 90), help="A100 or H100")
    run.add_argument("--memory-gib", type=float, default=80)
    run.add_argument("--logs", type=Path, help="a folder for each process's log")
    run.add_argument("command", nargs=argparse.REMAINDER)
    launches = actions.add_parser("launches", help="print each op's launches beside those priced")
    launches.add_argument("cases", nargs="+", metavar="MODEL/STRATEGY", help="such as moe/ep")
    figures = actions.add_parser("figures", help="print the figures of the checks")
    figures.add_argument("--only", choices=_TABLES)
    return parser


def _run(options: argparse.Namespace) -> None:
    if logs := options.logs and options.logs.resolve():
        logs.mkdir(parents=True, exist_ok=True)
    memory_bytes = int(options.memory_gib * 2**30)
    machine = Machine(options.devices, options.capability, memory_bytes, logs=logs)
    try:
        os.execvpe(options.command[0], options.command, machine.environment())
    except OSError as error:
        sys.exit(f"Cannot run {options.command[0]}: {error.strerror}.")


if __name__ == "__main__":
    main()
