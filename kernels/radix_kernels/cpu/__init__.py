"""The CPU back end: explicitly vectorized Numba kernels, on threads of their own."""
