"""How good and how quick the tuner is. Each module is a command; see docs/reference/tuning.md."""
