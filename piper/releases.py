"""The releases of other packages that Piper works with, where an installer may not see to that."""

import importlib
import re
from typing import Any

from piper.errors import InputError

OLDEST_TRANSFORMERS = (5, 1)


def check_transformers() -> None:
    """It is optional, so it may have been installed without Piper's bound."""
    import transformers

    found = transformers.__version__
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < OLDEST_TRANSFORMERS:
        oldest = ".".join(map(str, OLDEST_TRANSFORMERS))
        raise InputError(
            f"Hugging Face models need transformers {oldest} or later, but {found} is installed. "
            f'Run: pip install "transformers>={oldest}"'
        )


def optional(package: str, use: str) -> Any:
    """A package that only some jobs need."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise InputError(f"For {use}, run: pip install {package} ({error}).") from None
