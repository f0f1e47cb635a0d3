"""Training data. Which samples a step gets depends on the seed alone, never on the strategy."""
