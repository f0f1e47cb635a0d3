"""The strategies that a job leaves open, as points of a search space."""
