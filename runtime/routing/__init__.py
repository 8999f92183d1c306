"""Chooses a replica for each request: no tensors, no clock and no I/O."""
