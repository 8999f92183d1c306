"""What quantization costs in quality, beside llama.cpp: `python -m bench.quality --help`."""
