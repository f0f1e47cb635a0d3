"""From a model and a strategy to verified plans."""
