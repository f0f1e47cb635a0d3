"""From a kernel to a Python function that runs it."""
