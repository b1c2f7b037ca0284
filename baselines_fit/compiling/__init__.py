"""The two compilers, Numba and PyTensor. Each is imported on first use."""
