"""The orders of eviction: LRU, one that learns when prompts come back, and the weighting of checkpoints."""
