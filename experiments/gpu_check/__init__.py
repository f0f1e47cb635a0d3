"""Every check that needs a GPU. Run it with `make gpu-check`; see docs/background/gpu.md."""
