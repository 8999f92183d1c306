"""Decides which KV is copied to host memory and disk, and which is loaded back."""
