"""The parts of `piper-run`."""
