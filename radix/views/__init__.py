"""Snapshots and drawings of the tree, for people."""
