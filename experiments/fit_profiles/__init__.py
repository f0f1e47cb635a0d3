"""The fit of the shipped profiles."""
