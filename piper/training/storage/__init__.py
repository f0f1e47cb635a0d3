"""Weights on disk: pretrained files, checkpoints and exports."""
