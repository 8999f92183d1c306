"""Requests in, steps out: no tensors, no clock and no I/O."""
