"""Turns flags into a `Config`, whether they come from a command line or as keywords, and by our names or a peer's."""
