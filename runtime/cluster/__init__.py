"""Replicas on a Ray cluster, for `--ray-address`. Nothing else in the server imports Ray."""
