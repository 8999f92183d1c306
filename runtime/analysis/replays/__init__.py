"""Sends a trace through the server's own code, in one of three ways. `replayer` chooses among them.

- `cache_only`: one prompt at a time, through the cache alone. It suits any trace and any policy, and is the quickest.
- `log_order`: a request log through the scheduler, in the order in which things happened on its server.
- `timed`: any trace through the scheduler on a simulated clock, with queues, tiers and replicas, for `--timed`.

The last two drive the same `core`, and differ only in what decides when a step is taken.
"""
