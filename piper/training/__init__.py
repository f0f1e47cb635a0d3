"""Training on a pool of workers: `Trainer`, data, checkpoints and export."""
