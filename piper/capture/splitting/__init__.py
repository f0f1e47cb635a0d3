"""What it takes for the microbatches' losses to add up to the whole batch's, or why they cannot."""
