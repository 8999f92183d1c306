"""The live page at `GET /`, and the data that it polls.

- The page is one static file with no data in it, so it needs no key. The data route does.
- A tenant's data is made from its own requests and its own view of the tree, never from the pool's totals.
- Memory is bounded for each tenant. No prompt text is kept: what the page shows of it comes from the tree.
"""

import re
import time
from base64 import b64encode
from collections import Counter, defaultdict, deque
from hashlib import sha256
from importlib.resources import files

import msgspec
from msgspec import Struct
from starlette.responses import HTMLResponse, Response

from radix.views.draw import printable
from radix.views.view import TreeView
from runtime.front.generation import Record
from runtime.front.service import Service
from runtime.protocols.call import Call, Json
from runtime.wire import CheckpointStats

BUCKET_S = 5
NUM_BUCKETS = 60
NUM_LATENCIES = 200
NUM_MISSES = 10
NUM_PREFIXES = 12
PREFIX_CHARACTERS = 200


class _TokenCounts(Struct):
    prompt: int = 0
    cached: int = 0
    loaded: dict[str, int] = {}  # of the cached ones, by tier


class _Traffic:
    """The requests of one tenant, or of all."""

    def __init__(self) -> None:
        self._requests = 0
        self._total = _TokenCounts()
        self._cost = 0.0
        self._buckets: dict[int, _TokenCounts] = {}  # oldest first
        self._latencies: deque[Json] = deque(maxlen=NUM_LATENCIES)
        self._reasons: Counter[str] = Counter()
        self._misses: deque[Json] = deque(maxlen=NUM_MISSES)

    def add(self, record: Record, bucket: int) -> None:
        if not (admission := record.admission):
            return
        prompt_tokens = admission.usage.prompt_tokens
        self._requests += 1
        self._cost += admission.usage.cost()
        for tokens in self._total, self._buckets.setdefault(bucket, _TokenCounts()):
            tokens.prompt += prompt_tokens
            tokens.cached += admission.cached_tokens
            for tier, count in admission.loaded_tokens.items():
                tokens.loaded[tier] = tokens.loaded.get(tier, 0) + count
        if len(self._buckets) > NUM_BUCKETS:
            del self._buckets[next(iter(self._buckets))]
        if record.ttft_s is not None:
            is_warm = admission.cached_tokens >= prompt_tokens / 2
            self._latencies.append({"ttft_s": record.ttft_s, "warm": is_warm})
        if miss := admission.miss:
            self._reasons[miss.reason] += 1
            if miss.reason != "no_marker":  # most clients never send one, and would crowd out the real misses
                self._misses.appendleft({"time": record.time, "tenant": record.job.tenant} | msgspec.to_builtins(miss))

    def report(self, bucket: int) -> Json:
        return {
            "requests": self._requests,
            "total": self._total,
            "cost": self._cost,
            "bucket_s": BUCKET_S,
            "buckets": [self._buckets.get(bucket - age, _TokenCounts()) for age in reversed(range(NUM_BUCKETS))],
            "latencies": list(self._latencies),
            "reasons": self._reasons.most_common(),
            "misses": list(self._misses),
        }


class Dashboard:
    def __init__(self, service: Service) -> None:
        self._traffic: defaultdict[str | None, _Traffic] = defaultdict(_Traffic)  # None is everybody's
        self._html = files(__package__).joinpath("dashboard.html").read_text("utf-8")
        self._policy = _content_security_policy(self._html)
        service.observers.append(self._observe)

    async def page(self, call: Call) -> Response:
        headers = {"content-security-policy": self._policy, "x-content-type-options": "nosniff"}
        return HTMLResponse(self._html, headers=headers)

    async def data(self, call: Call) -> Response:
        tenant = call.caller.visible_tenant
        view = await call.service.tree(tenant)
        report = self._traffic[tenant].report(_bucket()) | {
            "model": call.model_name,
            "tenant": tenant,
            "pool": await call.service.stats() if tenant is None else _own_pool(view),
            "prefixes": _largest_prefixes(view),
            "complete": view.complete,
        }
        headers = {"cache-control": "no-store"}
        return Response(msgspec.json.encode(report), headers=headers, media_type="application/json")

    def _observe(self, record: Record) -> None:
        for tenant in record.job.tenant, None:
            self._traffic[tenant].add(record, _bucket())


def _bucket() -> int:
    """The number of the current interval of the page's time chart."""
    return int(time.monotonic() // BUCKET_S)


def _own_pool(view: TreeView) -> Json:
    return {
        "capacity": view.capacity,
        "in_use": view.in_use_tokens,
        "leased": view.leased_tokens,
        "evictable": view.evictable_tokens,
        "checkpoints": CheckpointStats(view.num_checkpoints, view.num_checkpoint_slots),
    }


def _largest_prefixes(view: TreeView) -> list[Json]:
    """The nodes with the most tokens under them, in the tree's order. A chosen node's parent is always chosen too."""
    by_size = sorted(enumerate(view.nodes), key=lambda pair: -pair[1].subtree_tokens)
    prefixes = []
    for _, node in sorted(by_size[:NUM_PREFIXES]):
        text = printable(node.text or "", PREFIX_CHARACTERS)
        if node.length > len(node.tokens):  # the view has only the node's first tokens
            text += "…"
        prefixes.append(msgspec.to_builtins(node) | {"text": text})
    return prefixes


def _content_security_policy(html: str) -> str:
    """Allows the page's own script and style, by their hashes, and no way to turn a string into markup."""
    inline = ""
    for tag, source in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        digest = b64encode(sha256(source.encode()).digest()).decode()
        inline += f"{tag}-src 'sha256-{digest}'; "
    return (
        f"default-src 'none'; {inline}connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
