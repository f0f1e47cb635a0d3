"""`schedule = "auto"`: price the stages, have an order built for them, and compile it."""
