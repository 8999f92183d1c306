"""Reads GGUF files, without torch."""
