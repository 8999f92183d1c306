"""Counts how often the load used each feature. A soak that never reached one has shown nothing about it."""

import asyncio
import re
import time
from collections import Counter
from typing import Any

from bench.rig import Reply, Server
from bench.soak.weights import Kind

_POLL_S = 0.25
_HIT = re.compile(rb'"engine":\{[^{}]*"cached_tokens":[1-9]')


class Features:
    def __init__(self, kind: Kind) -> None:
        self._has_checkpoints = kind != "dense"
        names = [
            "drafted tokens accepted",
            "drafted tokens rejected",
            "Responses",
            "chained Responses",
            "chats that hit",
        ]
        if self._has_checkpoints:
            names += ["checkpoints gained", "checkpoints evicted"]
        self.counts = Counter(dict.fromkeys(names, 0))

    @property
    def unused(self) -> list[str]:
        return [name for name, count in self.counts.items() if not count]

    def count_served(self, route: str, body: dict[str, Any], reply: Reply) -> None:
        self.counts["Responses"] += route == "/v1/responses"
        self.counts["chained Responses"] += "previous_response_id" in body
        self.counts["chats that hit"] += bool(_HIT.search(reply.body))

    async def watch(self, server: Server, end: float) -> None:
        """The server tells only how many checkpoints it holds, so their counts are what polling sees: too few."""
        before = await server.stats()
        while time.monotonic() < end:
            await asyncio.sleep(_POLL_S)
            after = await server.stats()
            accepted = after["accepted_draft_tokens"] - before["accepted_draft_tokens"]
            self.counts["drafted tokens accepted"] += accepted
            self.counts["drafted tokens rejected"] += after["drafted_tokens"] - before["drafted_tokens"] - accepted
            if self._has_checkpoints:
                change = after["checkpoints"]["count"] - before["checkpoints"]["count"]
                self.counts["checkpoints gained" if change > 0 else "checkpoints evicted"] += abs(change)
            before = after
