"""The search: an Optuna study whose trials compile and simulate strategies."""
