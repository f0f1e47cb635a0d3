"""Where a job's model comes from: a preset, Hugging Face, or a function."""
