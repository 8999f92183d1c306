"""The host and disk tiers: the threads that move KV, and the format of a cache folder."""
