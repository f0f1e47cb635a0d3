"""One builder for each family of pipeline schedules."""
