"""Finds how much of a prompt a request can reuse, on the device and from the tiers. No hit ends in an image's hash."""

from collections.abc import Iterable
from typing import NamedTuple

from radix.cache import RadixCache
from radix.tiers.bookkeeping import Tiers
from radix.tiers.copies import ChunkPart
from radix.tokens import Scope
from runtime.scheduling.image_spans import PromptImages, before_hash


class Reach(NamedTuple):
    hit: int
    parts: list[ChunkPart]  # what must be loaded for it


def device_hit(cache: RadixCache, key: bytes, scope: Scope, images: PromptImages, max_hit: int) -> int:
    """With checkpoints, the last one before an image may lie in the hash of an earlier image."""
    while True:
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
        """After all its loads. It gets no further than the first `owed` position that has no checkpoint anywhere."""
        for limit in *sorted(position for position in owed if position < max_hit), max_hit:
            parts = self.parts_to_load(key, scope, images, limit)
            hit = self.after(parts, key, scope, images, limit)
            if hit < limit:
                break
        return Reach(hit, parts)
