"""Run Piper's CUDA path without a GPU, under a library that stands in for NVIDIA's driver."""
