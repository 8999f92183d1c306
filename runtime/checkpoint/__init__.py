"""Finds a model's files and reads its config, without torch."""
