"""What follows from plans alone: their effects, memory, listing and validity."""
