"""Questions about a cache, answered from logs and traces with no model running."""
