"""The data that a job names."""
