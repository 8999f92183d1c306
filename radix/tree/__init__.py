"""The radix tree, its slots, and the order in which it is evicted."""
