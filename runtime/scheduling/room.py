"""How many more tokens the pool has room for in one step: of decodes, of prompts and of drafts."""

from radix.cache import RadixCache, count_unused_slots
from runtime.scheduling.chunks import Chunks, fit_to_images, least_chunk
from runtime.scheduling.state import RunningRequest
from runtime.scheduling.step import Limits

# Of the pool: what a step may evict for slots that are spare again one step later.
_CHUNK_EVICTION_SHARE = 1 / 32  # or else one window
_DRAFT_EVICTION_SHARE = 1 / 16


class Room:
    def __init__(self, cache: RadixCache, limits: Limits) -> None:
        self._cache = cache
        self._limits = limits
        self._token_slots = 1 + limits.window_slots

    @property
    def tokens(self) -> int:
        return self._cache.available // self._token_slots

    def least_needed(self, num_decodes: int, prefills: list[RunningRequest]) -> int:
        """A token for each decode, and the shortest chunk that the oldest prompt can take."""
        if not prefills:
            return num_decodes
        return num_decodes + (least_chunk(prefills[0]) if self._limits.image_block_tokens else 1)

    def fit(self, chunks: Chunks, num_decodes: int) -> Chunks:
        """Move the ends of chunks out of the images that must be computed whole."""
        return fit_to_images(chunks, self._beside(num_decodes)) if self._limits.image_block_tokens else chunks

    def for_prompts(self, num_decodes: int) -> int:
        """How many tokens of prompts the step may take."""
        limits = self._limits
        budget = self._beside(num_decodes)
        if not limits.window:
            return budget
        # Most window slots of a long chunk are spare one step later, so they are not worth evicting much for.
        evictable_slots = max(limits.checkpoint_slots, int(limits.capacity * _CHUNK_EVICTION_SHARE))
        unused_tokens = count_unused_slots(self._cache) // self._token_slots - num_decodes
        return min(budget, max(unused_tokens, evictable_slots // limits.window_slots))

    def for_drafts(self, num_decodes: int) -> int:
        """How many tokens may be drafted: at most half of what is left, so that nobody is retracted for their sake.

        In a recurrent model, each drafted token also needs a copy of the state to go back to.
        """
        limits = self._limits
        left = self._cache.available - num_decodes * self._token_slots
        worth_taking = max(count_unused_slots(self._cache), int(limits.capacity * _DRAFT_EVICTION_SHARE))
        return min(left // 2, worth_taking) // (self._token_slots + limits.state_slots)

    def _beside(self, num_decodes: int) -> int:
        return min(self._limits.step_tokens, self.tokens) - num_decodes
