"""Serving speed on the CPU, beside llama.cpp, OpenVINO and the machine's limits: `python -m bench.serving --help`."""
