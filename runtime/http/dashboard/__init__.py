"""The live page at `GET /`, and the data that it polls.

- The page has no data in it, so it needs no key. The data route does.
- A tenant's data is made from its own requests and its own view of the tree, never from the pool's totals.
- Memory is bounded for each tenant. No prompt text is kept: what the page shows of it comes from the tree.
"""

from runtime.http.dashboard.routes import Dashboard

__all__ = ["Dashboard"]
