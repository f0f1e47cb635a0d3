"""The console scripts."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator

from piper.cli.status import INTERRUPTED, exit_status
from piper.inputs.neighbours import pin_our_packages


def tune() -> None:
    with _command():
        from piper.cli.tune import app

        app(prog_name="piper-tune")


def plan() -> None:
    with _command():
        from piper.cli.planner import app

        app(prog_name="piper-plan")


def sim() -> None:
    with _command():
        from piper.cli.sim import app

        app(prog_name="piper-sim")


def run() -> None:
    with _command():
        from piper.cli.run import app

        app(prog_name="piper-run")


def profile() -> None:
    with _command():
        from piper.cli.profile import app

        app(prog_name="piper-profile")


@contextlib.contextmanager
def _command() -> Iterator[None]:
    """A command is imported inside this, so that a user's `sim.py` cannot hide our `sim`."""
    pin_our_packages()
    try:
        with exit_status(), _one_driver():
            yield
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    finally:
        _close_standard_output()
        gc.freeze()  # to collect a large model's plans at exit would take seconds


def _one_driver() -> contextlib.AbstractContextManager[None]:
    """Under torchrun, rank 0 runs the command and the other ranks serve it."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return contextlib.nullcontext()
    from piper.cluster.torchrun import led_by_rank_zero

    return led_by_rank_zero()


def _close_standard_output() -> None:
    """Keep what a model's code prints at exit from following the result."""
    try:
        sys.stdout.flush()
        os.dup2(2, 1)
    except (OSError, AttributeError):  # closed by the reader, or never open
        pass
