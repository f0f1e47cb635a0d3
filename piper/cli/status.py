"""Exit statuses, and the one message that goes with each."""

import contextlib
import sys
from collections.abc import Iterator

from piper.errors import InputError, PiperError

FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130


@contextlib.contextmanager
def exit_status() -> Iterator[None]:
    """Leave with a message in place of a traceback, for all that Piper raises on purpose."""
    try:
        yield
    except PiperError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT if isinstance(error, InputError) else FAILED)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(INTERRUPTED)
