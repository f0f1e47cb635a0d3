"""Why a simulated step takes the time and memory that it does."""
