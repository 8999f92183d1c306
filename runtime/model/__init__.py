"""Weights, layers, the KV pool, the sampler, and the runner that executes steps."""
