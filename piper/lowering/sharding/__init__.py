"""Divide a chunk among tensor-parallel and expert-parallel ranks."""
