"""Executes the scheduler's steps on a model: the runner, the KV pool, the sampler and CUDA graphs."""
