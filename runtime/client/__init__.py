"""The caller's half of prompt caching: where to put markers, and why reads dropped.

It uses the standard library only, and speaks in plain dicts for the official `anthropic` SDK.
"""

from runtime.client.planner import Planner
from runtime.client.watcher import Drop, Watcher

__all__ = ["Drop", "Planner", "Watcher"]
