"""The SimPy model: devices, streams, and the links that they share."""
