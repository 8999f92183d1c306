"""Explains why a request missed the cache, by comparing its prompt with the same tenant's recent ones."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from radix.contract.billing import Breakpoint, Usage, floor_to_block
from radix.tokens import BLOCK_TOKENS
from radix.ttl import TTL_S
from runtime.diagnosis.answers import Comparison, Miss
from runtime.diagnosis.misses.profile import ALIKE_TOKENS, PromptProfile, are_alike, digest_of, first_changed_block
from runtime.prompt.conversation import Section

# The limits of one tenant's history.
MAX_REQUESTS = 1024
MAX_BYTES = 16 << 20  # about 200 prompts of 128k tokens

_CHANGED: dict[Section, Literal["tools_changed", "system_changed", "messages_changed"]] = {
    "tools": "tools_changed",
    "system": "system_changed",
    "messages": "messages_changed",
}


class _PastRequest(NamedTuple):
    prompt: PromptProfile
    kept_tokens: int  # those that it read or wrote
    time: float
    entries: tuple[tuple[bytes, int, Breakpoint], ...]  # each breakpoint that was kept, after its `PromptProfile.link`


@dataclass(slots=True)
class _History:
    """Oldest first. Of a request that cached nothing only the id is kept, so a flood of them pushes out no other."""

    requests: OrderedDict[bytes, _PastRequest] = field(default_factory=OrderedDict)
    unmarked: OrderedDict[bytes, None] = field(default_factory=OrderedDict)
    num_bytes: int = 0

    def add(self, request: _PastRequest) -> None:
        prompt = request.prompt
        self._drop(prompt.id)
        if prompt.markers:
            self.requests[prompt.id] = request
            self.num_bytes += prompt.num_bytes
        else:
            self.unmarked[prompt.id] = None
        while len(self.requests) > MAX_REQUESTS or self.num_bytes > MAX_BYTES:
            self._drop(next(iter(self.requests)))
        if len(self.unmarked) > MAX_REQUESTS:
            self.unmarked.popitem(last=False)

    def _drop(self, id: bytes) -> None:
        self.unmarked.pop(id, None)
        if request := self.requests.pop(id, None):
            self.num_bytes -= request.prompt.num_bytes


class MissFinder:
    def __init__(self, ttl_scale: float) -> None:
        self._ttl_scale = ttl_scale
        self._histories: dict[str, _History] = {}

    def remember(self, profile: PromptProfile, usage: Usage, now: float) -> None:
        history = self._histories.setdefault(profile.tenant, _History())
        kept = _kept_tokens(usage)
        points = [point for point in profile.markers if point.position <= kept]
        if profile.has_checkpoints:  # no checkpoint can be taken behind the read, so a breakpoint there only renews
            read = usage.cache_read_input_tokens
            points = [point for point in points if point.position >= read or self._is_live(profile, point, now)]
        entries = [(*profile.link(point.position), point) for point in points]
        history.add(_PastRequest(profile, kept, now, tuple(entries)))

    def forget(self, tenant: str | None) -> None:
        """Drop one tenant's history, or with None everybody's."""
        if tenant is None:
            self._histories.clear()
        else:
            self._histories.pop(tenant, None)

    def explain(self, profile: PromptProfile, usage: Usage, now: float, *, only_appends: bool = False) -> Miss | None:
        """Why this bill has a write or plain input where it might have had a read. It changes nothing.

        A chat that only appends to its last turn has changed nothing, however like another chat it is.
        """
        if miss := _evident_miss(profile, usage):
            return miss
        read = usage.cache_read_input_tokens
        if read >= profile.end:
            return None
        history = self._histories.get(profile.tenant) or _History()
        newest_first = list(reversed(history.requests.values()))
        if miss := self._unread_entry(profile, newest_first, read, now):
            return miss
        if not only_appends and (miss := _changed_prompt(profile, newest_first, read)):
            return miss
        return None if read else Miss("first_write", "no recent request has written this prefix")

    def compare(self, profile: PromptProfile, previous_id: str) -> Comparison | None:
        """How a prompt differs from an earlier one ahead of their last breakpoints, whether or not the cache hit."""
        history = self._histories.get(profile.tenant) or _History()
        key = digest_of(previous_id)
        if key not in history.requests:
            return None if key in history.unmarked else Comparison("previous_message_not_found")
        new = profile
        old = history.requests[key].prompt
        if not new.markers:
            return None
        if new.setting.salt != old.setting.salt:
            return Comparison("unavailable")
        common = new.common(old)
        end = min(new.end, old.end)
        if common < end:
            intact = max((point.position for point in old.markers if point.position <= common), default=0)
            return Comparison(_CHANGED[first_changed_block(new, old).section], end - intact)
        if new.setting.betas != old.setting.betas or new.setting.public_length != old.setting.public_length:
            return Comparison("unavailable")
        return None

    def _is_live(self, new: PromptProfile, point: Breakpoint, now: float) -> bool:
        """Whether a recent request left an entry at this breakpoint that has not expired."""
        link = new.link(point.position)
        return any(
            (digest, offset) == link and now - request.time < self._ttl_s(old_point)
            for request in reversed(self._histories[new.tenant].requests.values())
            if request.prompt.setting.betas == new.setting.betas
            for digest, offset, old_point in request.entries
        )

    def _ttl_s(self, point: Breakpoint) -> float:
        return TTL_S[point.ttl] * self._ttl_scale

    def _unread_entry(self, new: PromptProfile, recent: list[_PastRequest], read: int, now: float) -> Miss | None:
        """Explain why an entry that was written for these very tokens was not read."""
        found = _deepest_entry(new, recent, beyond=read)
        if found is None:
            return None
        request, point = found
        old = request.prompt
        lost = point.position - read

        idle_s = now - request.time
        ttl_s = self._ttl_s(point)
        if idle_s >= ttl_s:
            detail = (
                f"the entry at token {point.position} was last marked {idle_s:.1f} s ago, and its TTL is {ttl_s:g} s"
            )
            return Miss("expired", detail, tokens_lost=lost)
        if old.setting.betas != new.setting.betas:
            detail = "the same prefix was written with another set of anthropic-beta values"
            return Miss("betas_changed", detail, tokens_lost=lost)
        old_public = old.setting.public_length
        new_public = new.setting.public_length
        if old_public != new_public:
            detail = f"the global part of the prompt was {old_public} tokens long, and is now {new_public}"
            return Miss("scope_changed", detail, tokens_lost=lost)
        detail = "an earlier request with this prefix ended before its entry was made, or ran on another replica"
        return Miss("first_write", detail)


def _kept_tokens(usage: Usage) -> int:
    return usage.prompt_tokens - usage.input_tokens


def _evident_miss(profile: PromptProfile, usage: Usage) -> Miss | None:
    """The causes that the prompt and its bill show without any history."""
    if profile.longest_marked is None:
        return Miss("no_marker", "no block has cache_control, so the whole prompt is plain input")
    if not profile.markers:
        needed = floor_to_block(max(profile.min_tokens, 1) + BLOCK_TOKENS - 1)
        return Miss("too_short", f"the last marker is at token {profile.longest_marked}; it takes {needed}")
    if "over_quota" in usage.shortfalls or "over_budget" in usage.shortfalls:
        limit = "the tenant's lease quota" if "over_quota" in usage.shortfalls else "the server's lease budget"
        kept = _kept_tokens(usage)
        detail = f"{limit} is used up, so what could not be kept is plain input"
        if profile.has_checkpoints:
            detail += "; with this model each entry also takes the slots of a checkpoint"
        if "over_budget" in usage.shortfalls:
            detail += "; a cache disk that is full or failing shrinks that budget"
        return Miss("lease_refused", detail, token_offset=kept, tokens_lost=profile.end - kept)
    if "ttl_changed" in usage.shortfalls:
        return Miss("ttl_changed", "the prefix was kept for 5m, and is written again to be kept for 1h")
    if "beyond_lookback" in usage.shortfalls:
        return Miss("beyond_lookback", "an entry lies further back than a marker looks; put a marker nearer to it")
    return None


def _deepest_entry(
    new: PromptProfile, recent: list[_PastRequest], beyond: int
) -> tuple[_PastRequest, Breakpoint] | None:
    """The deepest entry that a recent request left on this prompt's path."""
    found = None
    depth = beyond
    for request in recent:
        for digest, offset, point in request.entries:
            if point.position <= depth or not new.chain.startswith(digest, offset):
                continue
            # If the global part itself was edited, the cause is the edit, and not the boundary that it moved.
            public = request.prompt.setting.public_length
            if 0 < public <= new.end and not new.agrees(request.prompt, public):
                continue
            found = request, point
            depth = point.position
    return found


def _closest(new: PromptProfile, requests: Iterable[_PastRequest]) -> _PastRequest | None:
    """The first request among those that share the longest prefix with this prompt."""
    best = None
    link_to_beat = b"", 0  # a better request must also have the block after the best one's common prefix
    for request in requests:
        if request.prompt.chain.startswith(*link_to_beat):
            best = request
            common = new.common(request.prompt)
            if common == new.end:
                break
            link_to_beat = new.link(common + BLOCK_TOKENS)
    return best


def _changed_prompt(new: PromptProfile, recent: list[_PastRequest], read: int) -> Miss | None:
    """Explain the prompt as an edit of a recent one, unless it is better seen as a new conversation."""
    best = _closest(new, recent)
    if best and not read and 2 * new.common(best.prompt) < min(new.end, best.kept_tokens):
        # A short common prefix proves little, so look only at the prompts that have much of the same text.
        alike = are_alike(new, [request.prompt for request in recent])
        best = _closest(new, (recent[index] for index in np.flatnonzero(alike)))
    if best is None:
        return None
    common = new.common(best.prompt)
    end = min(new.end, best.kept_tokens)
    if not read <= common < end:
        return None

    section, block, offset, image = first_changed_block(new, best.prompt)
    lost = end - read
    if new.is_first_turn and section == "messages":
        # A different first message behind the same system prompt is a new conversation.
        start = read or new.sizes[0]
        is_mostly_equal = common - start >= max((end - start) / 2, ALIKE_TOKENS)
        if not is_mostly_equal and not are_alike(new, [best.prompt], only_messages=True)[0]:
            hint = f"a new conversation; with a marker on the {offset} tokens that it shares, it would read those"
            return None if read else Miss("first_write", hint)
    detail = f"{block or 'the prompt'} differs from the closest recent request, from about token {offset}"
    if image == "image":
        detail += "; the image there is another file (resend the same bytes)"
    elif image == "image_removed":
        detail += "; the image that was there is gone (resend the same bytes, or drop many at once)"
    if new.setting.day != best.prompt.setting.day:
        detail += "; the chat template prints the date, which has changed since (--template-date fixes it)"
    if new.setting.options != best.prompt.setting.options:
        detail += "; thinking, effort or template options differ too, and a template may print those ahead of it"
    return Miss(_CHANGED[section], detail, block, offset, lost)
