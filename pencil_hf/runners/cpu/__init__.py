"""Numba kernels for a CPU, and a compiler from a model's own forward pass to a program for them."""
