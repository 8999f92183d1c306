"""Why did it miss? Compares a prompt with the recent prompts of the same tenant.

- It keeps hashes and counts, never text or tokens, and reads no clock.
- Each tenant has its own bounded history, so nobody's traffic shows in, or pushes out, another's.
- It only explains a bill. Nothing here changes what is cached or charged.
- `fingerprint` does the work that grows with the prompt; the finder does one short pass over a history.
"""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import zip_longest
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radix.contract.billing import Breakpoint, Usage, effective, floor_to_block, public_length
from radix.hashing import block_hashes, window_hashes
from radix.tokens import BLOCK_TOKENS, WIDTH, IntArray, unpack
from radix.ttl import TTL_S
from runtime.front.job import Comparison, Job, Miss
from runtime.prompt.conversation import Conversation, Prompt, Section, Span

MAX_REQUESTS = 1024  # in one tenant's history
MAX_BYTES = 16 << 20  # likewise; about 200 prompts of 128k tokens

_DIGEST = 8  # bytes kept of each hash
_SPAN_BYTES = 200  # roughly, with its path and digest
_SHINGLE = 6  # tokens in the runs that a sketch samples
_BUCKETS = 64  # samples in a sketch
_EMPTY = np.iinfo(np.uint32).max
_ALIKE_TOKENS = 2 * BLOCK_TOKENS  # any two prompts may share this much, from the chat template alone

# In wire order.
_CHANGED: dict[Section, Literal["tools_changed", "system_changed", "messages_changed"]] = {
    "tools": "tools_changed",
    "system": "system_changed",
    "messages": "messages_changed",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Fingerprint:
    """A prompt without its content. With no effective breakpoint nothing can be lost, and nothing is hashed."""

    id: bytes
    tenant: str
    min_tokens: int
    longest_marked: int | None  # the last marker's position, before flooring
    points: tuple[Breakpoint, ...] = ()  # effective
    betas: bytes = b""
    salt: bytes = b""
    chain: bytes = b""  # a chained digest for each block up to the last breakpoint, whatever the betas and scope
    spans: tuple[Span, ...] = ()
    span_tails: tuple[bytes, ...] = ()  # a digest of each span's last partial block
    tools: tuple[tuple[int, bytes], ...] = ()  # (index, digest) of each tool in the prefix
    sketch: bytes = b""  # uint32 [2, _BUCKETS]: of what precedes the messages, and of the messages
    sizes: tuple[int, int] = (0, 0)  # the tokens in those two parts
    opening: bool = True  # the assistant has not spoken yet

    @property
    def end(self) -> int:
        return self.points[-1].position if self.points else 0

    def link(self, position: int) -> tuple[bytes, int]:
        """The digest of the prefix that ends at this block boundary, and its offset in the chain of any prompt."""
        offset = (position // BLOCK_TOKENS - 1) * _DIGEST
        return self.chain[offset : offset + _DIGEST], offset

    def agrees(self, other: "Fingerprint", position: int) -> bool:
        return position <= self.end and other.chain.startswith(*self.link(position))

    def common(self, other: "Fingerprint") -> int:
        """The tokens in the leading blocks that both prompts have."""
        ends = range(BLOCK_TOKENS, self.end + 1, BLOCK_TOKENS)
        return BLOCK_TOKENS * bisect_left(ends, True, key=lambda end: not self.agrees(other, end))


def fingerprint(job: Job, prompt: Prompt, min_tokens: int) -> Fingerprint:
    points = effective(prompt.breakpoints, len(prompt.tokens) // WIDTH, min_tokens)
    marked = max((point.position for point in prompt.breakpoints), default=None)
    if not points:
        return Fingerprint(id=_digest(job.id), tenant=job.tenant, min_tokens=min_tokens, longest_marked=marked)

    chat = job.prompt if isinstance(job.prompt, Conversation) else Conversation(messages=())
    end, salt = points[-1].position, _digest(job.cache_salt)
    tokens = unpack(prompt.tokens)[:end]
    hashes = block_hashes(tokens, tenant=job.tenant, namespace=salt.hex(), public_length=0)
    spans = prompt.spans[: bisect_left(prompt.spans, end, key=_end) + 1]
    head = min(end, max((span.end for span in spans if span.section != "messages"), default=0))
    return Fingerprint(
        id=_digest(job.id),
        tenant=job.tenant,
        min_tokens=min_tokens,
        longest_marked=marked,
        points=points,
        betas=_digest(sorted(job.betas)),
        salt=salt,
        chain=b"".join(digest[:_DIGEST] for digest in hashes),
        spans=spans,
        span_tails=tuple(_digest(prompt.tokens[floor_to_block(span.end) * WIDTH : span.end * WIDTH]) for span in spans),
        tools=tuple(
            (index, _digest((tool.name, tool.description, tool.parameters)))
            for index, tool in enumerate(chat.tools)
            if not tool.deferred
        ),
        sketch=_sketch(tokens[:head], salt) + _sketch(tokens[head:], salt),
        sizes=(head, end - head),
        opening=all(message.role != "assistant" for message in chat.messages),
    )


def _end(span: Span) -> int:
    return span.end


def _digest(value: object) -> bytes:
    return blake2b(repr(value).encode(), digest_size=_DIGEST).digest()


def _sketch(tokens: IntArray, salt: bytes) -> bytes:
    """A one-permutation MinHash. Unlike the chain, it still recognises a prompt whose first line has changed."""
    runs = window_hashes(tokens, _SHINGLE, seed=int.from_bytes(salt))
    smallest = np.full(_BUCKETS, _EMPTY, np.uint32)
    np.minimum.at(smallest, (runs % np.uint64(_BUCKETS)).astype(np.intp), (runs >> np.uint64(32)).astype(np.uint32))
    return smallest.tobytes()


def _alike(new: Fingerprint, olds: list[Fingerprint], parts: slice = slice(None)) -> NDArray[np.bool_]:
    """For each old prompt: is about half of the shorter of the two found in the other, at any offset?"""
    mine = np.frombuffer(new.sketch, np.uint32).reshape(2, _BUCKETS)[parts]
    theirs = np.frombuffer(b"".join(old.sketch for old in olds), np.uint32).reshape(-1, 2, _BUCKETS)[:, parts]
    filled = (mine != _EMPTY) | (theirs != _EMPTY)
    jaccard = ((mine == theirs) & filled).sum(2) / np.maximum(filled.sum(2), 1)
    size, sizes = np.array(new.sizes)[parts], np.array([old.sizes for old in olds]).reshape(-1, 2)[:, parts]
    shared = (jaccard / (1 + jaccard) * (size + sizes)).sum(1)
    return shared >= np.maximum(np.minimum(size.sum(), sizes.sum(1)) / 2, _ALIKE_TOKENS)


class _Difference(NamedTuple):
    section: Section
    block: str | None
    token_offset: int  # the prompts are equal up to here, and differ within the next 16 tokens


def _locate(new: Fingerprint, old: Fingerprint) -> _Difference:
    """The first content block that differs. The chain finds the 16 tokens, and the span tails decide among them."""
    offset = new.common(old)
    limit = offset + BLOCK_TOKENS
    here, there = bisect_right(new.spans, offset, key=_end), bisect_right(old.spans, offset, key=_end)
    while (
        here < len(new.spans)
        and there < len(old.spans)
        and new.spans[here].end == old.spans[there].end < limit
        and new.span_tails[here] == old.span_tails[there]
    ):
        offset, here, there = new.spans[here].end, here + 1, there + 1

    # Tools are compared by content: a template may render them inside the span of a later block.
    for mine, theirs in zip_longest(new.tools, old.tools):
        if not (mine and theirs and mine[1] == theirs[1]):
            return _Difference("tools", f"tools.{(mine or theirs)[0]}", offset)
    # A block that was removed shows only in the old prompt, so the earlier section of the two is the one that changed.
    found = [*new.spans[here : here + 1], *old.spans[there : there + 1]]
    span = min(found, key=lambda span: list(_CHANGED).index(span.section), default=None)
    return _Difference(span.section, span.path, offset) if span else _Difference("messages", None, offset)


class _Request(NamedTuple):
    prompt: Fingerprint
    kept: int  # the tokens that it read or wrote
    at: float
    entries: tuple[tuple[bytes, int, Breakpoint], ...]  # the link of each breakpoint that was kept


@dataclass(slots=True)
class _History:
    """Oldest first. Requests that cached nothing are only named, so that a flood of them pushes nothing out."""

    requests: OrderedDict[bytes, _Request] = field(default_factory=OrderedDict)
    unmarked: OrderedDict[bytes, None] = field(default_factory=OrderedDict)
    num_bytes: int = 0

    def add(self, request: _Request) -> None:
        prompt = request.prompt
        self._drop(prompt.id)
        if prompt.points:
            self.requests[prompt.id] = request
            self.num_bytes += _num_bytes(prompt)
        else:
            self.unmarked[prompt.id] = None
        while len(self.requests) > MAX_REQUESTS or self.num_bytes > MAX_BYTES:
            self._drop(next(iter(self.requests)))
        if len(self.unmarked) > MAX_REQUESTS:
            self.unmarked.popitem(last=False)

    def _drop(self, key: bytes) -> None:
        self.unmarked.pop(key, None)
        if request := self.requests.pop(key, None):
            self.num_bytes -= _num_bytes(request.prompt)


def _num_bytes(prompt: Fingerprint) -> int:
    return len(prompt.chain) + len(prompt.sketch) + _SPAN_BYTES * (len(prompt.spans) + len(prompt.tools))


def _closest(new: Fingerprint, requests: Iterable[_Request]) -> _Request | None:
    """The first request among those that share the longest prefix with this prompt."""
    best, digest, offset = None, b"", 0
    for request in requests:
        if request.prompt.chain.startswith(digest, offset):
            best, common = request, new.common(request.prompt)
            if common == new.end:
                break
            digest, offset = new.link(common + BLOCK_TOKENS)
    return best


class MissFinder:
    def __init__(self, ttl_scale: float) -> None:
        self._ttl_scale = ttl_scale
        self._histories: dict[str, _History] = {}

    def remember(self, fingerprint: Fingerprint, usage: Usage, now: float) -> None:
        history = self._histories.setdefault(fingerprint.tenant, _History())
        kept = usage.prompt_tokens - usage.input_tokens
        entries = [(*fingerprint.link(point.position), point) for point in fingerprint.points if point.position <= kept]
        history.add(_Request(fingerprint, kept, now, tuple(entries)))

    def forget(self, tenant: str | None) -> None:
        """Drop one tenant's history, or with None everybody's."""
        if tenant is None:
            self._histories.clear()
        else:
            self._histories.pop(tenant, None)

    def explain(self, fingerprint: Fingerprint, usage: Usage, now: float) -> Miss | None:
        """Why this bill has a write or plain input where a read might have been. It has no effect."""
        if fingerprint.longest_marked is None:
            return Miss("no_marker", "no block has cache_control, so the whole prompt is plain input")
        if not fingerprint.points:
            needed = floor_to_block(max(fingerprint.min_tokens, 1) + BLOCK_TOKENS - 1)
            return Miss("too_short", f"the last marker is at token {fingerprint.longest_marked}; it takes {needed}")
        if refusals := [cause for cause in usage.shortfalls if cause in ("over_budget", "over_quota")]:
            limit = "the tenant's lease quota" if "over_quota" in refusals else "the server's lease budget"
            kept = usage.prompt_tokens - usage.input_tokens
            detail = f"{limit} is used up, so what could not be kept is plain input"
            return Miss("lease_refused", detail, token_offset=kept, tokens_lost=fingerprint.end - kept)
        if "ttl_changed" in usage.shortfalls:
            return Miss("ttl_changed", "the prefix was kept for 5m, and is written again to be kept for 1h")
        if "beyond_lookback" in usage.shortfalls:
            return Miss("beyond_lookback", "an entry lies further back than a marker looks; put a marker nearer to it")

        read = usage.cache_read_input_tokens
        if read >= fingerprint.end:
            return None
        history = self._histories.get(fingerprint.tenant) or _History()
        recent = list(reversed(history.requests.values()))
        miss = self._unread_entry(fingerprint, recent, read, now) or _changed_prompt(fingerprint, recent, read)
        if miss or read:
            return miss
        return Miss("first_write", "no recent request has written this prefix")

    def compare(self, fingerprint: Fingerprint, previous_id: str) -> Comparison | None:
        """How a prompt differs from an earlier one ahead of their last breakpoints, whether or not the cache hit."""
        history, key = self._histories.get(fingerprint.tenant) or _History(), _digest(previous_id)
        if key not in history.requests:
            return None if key in history.unmarked else Comparison("previous_message_not_found")
        new, old = fingerprint, history.requests[key].prompt
        if not new.points:
            return None
        if new.salt != old.salt:
            return Comparison("unavailable")
        common, end = new.common(old), min(new.end, old.end)
        if common < end:
            intact = max((point.position for point in old.points if point.position <= common), default=0)
            return Comparison(_CHANGED[_locate(new, old).section], end - intact)
        if new.betas != old.betas or public_length(new.points) != public_length(old.points):
            return Comparison("unavailable")
        return None

    def _unread_entry(self, new: Fingerprint, recent: list[_Request], read: int, now: float) -> Miss | None:
        """Explain the deepest entry that was written for these very tokens, yet not read."""
        found, depth = None, read
        for request in recent:
            for digest, offset, point in request.entries:
                if point.position > depth and new.chain.startswith(digest, offset):
                    # If the global part itself was edited, the edit is the cause, not the boundary that it moved.
                    public = public_length(request.prompt.points)
                    if not 0 < public <= new.end or new.agrees(request.prompt, public):
                        found, depth = (request, point), point.position
        if found is None:
            return None

        (old, _, written_at, _), point = found
        idle_s, ttl_s, lost = now - written_at, TTL_S[point.ttl] * self._ttl_scale, depth - read
        if idle_s >= ttl_s:
            detail = f"the entry at token {depth} was last marked {idle_s:.1f} s ago, and its TTL is {ttl_s:g} s"
            return Miss("expired", detail, tokens_lost=lost)
        if old.betas != new.betas:
            detail = "the same prefix was written with another set of anthropic-beta values"
            return Miss("betas_changed", detail, tokens_lost=lost)
        if (before := public_length(old.points)) != (after := public_length(new.points)):
            detail = f"the global part of the prompt was {before} tokens long, and is now {after}"
            return Miss("scope_changed", detail, tokens_lost=lost)
        detail = "an earlier request with this prefix ended before its entry was made, or ran on another replica"
        return Miss("first_write", detail)


def _changed_prompt(new: Fingerprint, recent: list[_Request], read: int) -> Miss | None:
    """Explain the prompt as an edit of a recent one, unless it is better seen as a new conversation."""
    best = _closest(new, recent)
    if best and not read and 2 * new.common(best.prompt) < min(new.end, best.kept):
        alike = _alike(new, [request.prompt for request in recent])
        best = _closest(new, (recent[index] for index in np.flatnonzero(alike)))
    if best is None:
        return None
    common, end = new.common(best.prompt), min(new.end, best.kept)
    if not read <= common < end:
        return None

    section, block, offset = _locate(new, best.prompt)
    lost = end - read
    if read and new.opening and section == "messages":
        # Another first message behind the same system prompt only extends that entry.
        mostly_equal = common - read >= max(lost / 2, _ALIKE_TOKENS)
        if not mostly_equal and not _alike(new, [best.prompt], slice(1, 2))[0]:
            return None
    detail = f"{block or 'the prompt'} differs from the closest recent request, from about token {offset}"
    return Miss(_CHANGED[section], detail, block, offset, lost)
