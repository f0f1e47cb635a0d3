"""Lay out what a device keeps for the whole step: weights, gradients and buffers."""
