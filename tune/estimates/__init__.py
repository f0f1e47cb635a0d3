"""A strategy's time and memory, extrapolated from a simulation of a few of its layers.

An estimate takes milliseconds, where compiling and simulating a large model takes seconds. It only
decides what is simulated next, and is never reported.
"""
