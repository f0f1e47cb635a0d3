"""The dry run's commands."""

import argparse
import os
from pathlib import Path

from experiments.dry_run.machine import Machine


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.dry_run", description=__doc__)
    commands = parser.add_subparsers(required=True)
    run = commands.add_parser("run", help="run any command under the stand-in driver")
    run.add_argument("--devices", type=int, default=4, choices=range(1, 65), metavar="N")
    run.add_argument("--capability", type=int, default=90, choices=(80, 90))
    run.add_argument("--memory-gib", type=float, default=80)
    run.add_argument("--logs", type=Path, help="a folder for each process's log")
    run.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if options.logs:
        options.logs.mkdir(parents=True, exist_ok=True)
    logs = options.logs and options.logs.resolve()
    machine = Machine(
        options.devices, options.capability, int(options.memory_gib * 2**30), logs=logs
    )
    os.execvpe(options.command[0], options.command, machine.environment())


if __name__ == "__main__":
    main()
