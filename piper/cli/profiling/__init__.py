"""The parts of `piper-profile`."""
