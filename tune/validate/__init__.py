"""Running a search's best strategies on real devices."""
