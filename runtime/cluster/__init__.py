"""Replicas behind one port, on Ray Serve."""
