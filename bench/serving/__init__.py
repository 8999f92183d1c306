"""Serving speed on the CPU, beside llama.cpp and the machine's limits: `python -m bench.serving --help`."""
