"""From a chunk's forward graph to its forward and backward kernels."""
