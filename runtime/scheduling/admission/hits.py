"""Finds how much of a prompt a request can reuse, on the device and from the tiers. No hit ends in an image's hash."""

from collections.abc import Iterable
from typing import NamedTuple

from radix.cache import RadixCache
from radix.contract.billing import public_length
from radix.contract.claims import Claim
from radix.contract.prompt_cache import PromptCache, owed_checkpoints
from radix.tiers.bookkeeping import Tiers
from radix.tiers.copies import ChunkPart
from radix.tokens import WIDTH, Scope
from runtime.scheduling.image_spans import PromptImages, before_hash
from runtime.scheduling.request import Admitted, Request
from runtime.scheduling.state import tokens_by_tier


class Reach(NamedTuple):
    hit: int
    parts: list[ChunkPart]  # what must be loaded for it


def device_hit(cache: RadixCache, key: bytes, scope: Scope, images: PromptImages, max_hit: int) -> int:
    """The longest hit on the device."""
    while True:  # the checkpoint before an image may lie in the hash of an earlier image
        hit = cache.peek(key, scope, max_hit=max_hit).length
        max_hit = before_hash(images, hit)
        if max_hit == hit:
            return hit


class Hits:
    def __init__(self, cache: RadixCache, tiers: Tiers) -> None:
        self._cache = cache
        self._tiers = tiers

    def after(self, parts: list[ChunkPart], key: bytes, scope: Scope, images: PromptImages, max_hit: int) -> int:
        """What a request would hit, after loading `parts`."""
        if parts:
            return before_hash(images, min(self._tiers.hit_after(parts), max_hit))
        return device_hit(self._cache, key, scope, images, max_hit)

    def parts_to_load(self, key: bytes, scope: Scope, images: PromptImages, max_hit: int) -> list[ChunkPart]:
        while True:
            parts = self._tiers.find(key, scope, max_hit)
            if not images:
                return parts
            hit = self._tiers.hit_after(parts) if parts else self._cache.peek(key, scope, max_hit=max_hit).length
            hit = min(hit, max_hit)  # a public prefix is loaded whole
            max_hit = before_hash(images, hit)
            if max_hit == hit:
                return parts

    def reach(self, key: bytes, scope: Scope, images: PromptImages, max_hit: int, owed: Iterable[int]) -> Reach:
        """The hit after all loads. It ends before the first `owed` position that has no checkpoint anywhere."""
        for limit in *sorted(position for position in owed if position < max_hit), max_hit:
            parts = self.parts_to_load(key, scope, images, limit)
            hit = self.after(parts, key, scope, images, limit)
            if hit < limit:
                break
        return Reach(hit, parts)


def probe(contract: PromptCache, tiers: Tiers, request: Request, now: float, *, store: bool) -> Admitted:
    """How a request would be admitted now, with no effect. It needs no image's file."""
    scope = Scope(request.tenant, request.namespace, public_length(request.breakpoints))
    owed = owed_checkpoints(contract, Claim(request.prompt, request.breakpoints, scope), now, store=store)
    max_hit = len(request.prompt) // WIDTH - 1
    hit, parts = Hits(contract.cache, tiers).reach(request.prompt, scope, request.images, max_hit, owed.all)
    usage = contract.probe(
        request.prompt, request.breakpoints, now=now, tenant=request.tenant, namespace=request.namespace, store=store
    )
    return Admitted(request.id, hit, usage, tokens_by_tier(parts, hit))
