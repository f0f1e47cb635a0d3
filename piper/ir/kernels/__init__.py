"""What a device computes: graphs of ops, and the work in each."""
