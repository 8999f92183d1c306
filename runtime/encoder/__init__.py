"""Turns images into features with the processors and towers of `transformers`, in a process beside the core."""
