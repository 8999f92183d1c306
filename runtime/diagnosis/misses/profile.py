"""A prompt reduced to hashes and counts, and the comparisons that `finder` makes between two of them.

A profile holds no text and no tokens. Making one takes time that grows with the prompt, so it is done off the
event loop. Comparing two is quick.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from radix.contract.billing import Breakpoint, floor_to_block
from radix.hashing import block_hashes, window_hashes
from radix.tokens import BLOCK_TOKENS, WIDTH, IntArray, unpack
from runtime.diagnosis.images import ImagePlace, changed_image
from runtime.diagnosis.subject import HashedTool, Setting, Subject, first_changed_tool
from runtime.prompt.conversation import Section, Span

ALIKE_TOKENS = 2 * BLOCK_TOKENS  # any two prompts may share this much, from the chat template alone

_DIGEST_BYTES = 8  # kept of each hash
_SPAN_BYTES = 200  # roughly what a span or an image takes in memory, with its path and digest
_SHINGLE_TOKENS = 6  # the length of the runs of tokens that a sketch samples
_BUCKETS = 64  # the samples in a sketch
_EMPTY_BUCKET = np.iinfo(np.uint32).max


@dataclass(frozen=True, slots=True, kw_only=True)
class PromptProfile:
    """A prompt with no effective breakpoint has nothing to lose, so only its first five fields are filled in."""

    id: bytes
    tenant: str
    setting: Setting
    min_tokens: int
    longest_marked: int | None  # the last marker's position, before flooring
    markers: tuple[Breakpoint, ...] = ()  # those that take effect
    has_checkpoints: bool = False  # the model needs one for each entry
    chain: bytes = b""  # a chained digest for each block up to the last breakpoint; betas and scope are left out
    spans: tuple[Span, ...] = ()
    span_tails: tuple[bytes, ...] = ()  # a digest of each span's last, partial block
    tools: tuple[HashedTool, ...] = ()
    images: tuple[ImagePlace, ...] = ()
    sketch: bytes = b""  # uint32 [2, _BUCKETS]: one row for what precedes the messages, and one for the messages
    sizes: tuple[int, int] = (0, 0)  # the tokens in those two parts
    is_first_turn: bool = True  # the assistant has not spoken yet

    @property
    def end(self) -> int:
        return self.markers[-1].position if self.markers else 0

    @property
    def num_bytes(self) -> int:
        return len(self.chain) + len(self.sketch) + _SPAN_BYTES * (len(self.spans) + len(self.tools) + len(self.images))

    def link(self, position: int) -> tuple[bytes, int]:
        """The digest of the prefix that ends at this block boundary, and the digest's offset in any chain."""
        offset = (position // BLOCK_TOKENS - 1) * _DIGEST_BYTES
        return self.chain[offset : offset + _DIGEST_BYTES], offset

    def agrees(self, other: "PromptProfile", position: int) -> bool:
        """Whether both prompts have the same tokens up to this block boundary."""
        return position <= self.end and other.chain.startswith(*self.link(position))

    def common(self, other: "PromptProfile") -> int:
        """The number of tokens in the leading blocks that both prompts have."""
        ends = range(BLOCK_TOKENS, self.end + 1, BLOCK_TOKENS)
        num_blocks = bisect_left(ends, True, key=lambda end: not self.agrees(other, end))
        return num_blocks * BLOCK_TOKENS


def digest_of(value: object) -> bytes:
    return blake2b(repr(value).encode(), digest_size=_DIGEST_BYTES).digest()


def profile_of(subject: Subject, min_tokens: int) -> PromptProfile:
    prompt = subject.prompt
    has_checkpoints = prompt.checkpoints is not None
    marked = max((point.position for point in prompt.breakpoints), default=None)
    if marked and has_checkpoints:
        marked = min(marked, len(prompt.tokens) // WIDTH - 1)
    bare = PromptProfile(
        id=digest_of(subject.id),
        tenant=subject.tenant,
        setting=subject.setting,
        min_tokens=min_tokens,
        longest_marked=marked,
    )
    if not subject.markers:
        return bare

    end = subject.markers[-1].position
    tokens = unpack(prompt.tokens)[:end]
    # The chain has the salt but not the betas, so that a miss can name the betas.
    salt = digest_of(subject.salt)
    hashes = block_hashes(tokens, tenant=subject.tenant, namespace=salt.hex(), public_length=0)

    spans = prompt.spans[: bisect_left(prompt.spans, end, key=_span_end) + 1]
    tails = [prompt.tokens[floor_to_block(span.end) * WIDTH : span.end * WIDTH] for span in spans]
    head_ends = [span.end for span in spans if span.section != "messages"]
    head = min(end, max(head_ends, default=0))
    return replace(
        bare,
        markers=subject.markers,
        has_checkpoints=has_checkpoints,
        chain=b"".join(digest[:_DIGEST_BYTES] for digest in hashes),
        spans=spans,
        span_tails=tuple(map(digest_of, tails)),
        tools=subject.tools,
        images=subject.images,
        sketch=_sketch(tokens[:head], salt) + _sketch(tokens[head:], salt),
        sizes=(head, end - head),
        is_first_turn=all(message.role != "assistant" for message in subject.chat.messages),
    )


def _span_end(span: Span) -> int:
    return span.end


def _sketch(tokens: IntArray, salt: bytes) -> bytes:
    """A one-permutation MinHash. Unlike the chain, it still recognises a prompt whose first line has changed."""
    hashes = window_hashes(tokens, _SHINGLE_TOKENS, seed=int.from_bytes(salt))
    buckets = (hashes % np.uint64(_BUCKETS)).astype(np.intp)
    values = (hashes >> np.uint64(32)).astype(np.uint32)
    smallest = np.full(_BUCKETS, _EMPTY_BUCKET, np.uint32)
    np.minimum.at(smallest, buckets, values)
    return smallest.tobytes()


def are_alike(new: PromptProfile, olds: list[PromptProfile], *, only_messages: bool = False) -> NDArray[np.bool_]:
    """For each old prompt: is about half of the shorter of the two found in the other, at any offset?"""
    parts = slice(1, 2) if only_messages else slice(0, 2)
    new_sketch = np.frombuffer(new.sketch, np.uint32).reshape(2, _BUCKETS)[parts]
    old_sketches = np.frombuffer(b"".join(old.sketch for old in olds), np.uint32).reshape(-1, 2, _BUCKETS)[:, parts]
    new_sizes = np.array(new.sizes)[parts]
    old_sizes = np.array([old.sizes for old in olds]).reshape(-1, 2)[:, parts]

    filled = (new_sketch != _EMPTY_BUCKET) | (old_sketches != _EMPTY_BUCKET)
    equal = (new_sketch == old_sketches) & filled
    jaccard = equal.sum(2) / np.maximum(filled.sum(2), 1)
    # Two sets of the sizes a and b with the Jaccard index j have j / (1 + j) * (a + b) members in common.
    shared_tokens = (jaccard / (1 + jaccard) * (new_sizes + old_sizes)).sum(1)
    shorter_tokens = np.minimum(new_sizes.sum(), old_sizes.sum(1))
    return shared_tokens >= np.maximum(shorter_tokens / 2, ALIKE_TOKENS)


class ChangedBlock(NamedTuple):
    section: Section
    block: str | None
    token_offset: int  # the prompts are equal up to here, and differ within the next 16 tokens
    image: Literal["image", "image_removed"] | None = None  # if the block is an image, what happened to it


def first_changed_block(new: PromptProfile, old: PromptProfile) -> ChangedBlock:
    """The chain finds the 16 tokens that differ first. The span tails then pass the content blocks that are equal."""
    offset = new.common(old)
    limit = offset + BLOCK_TOKENS
    in_new = bisect_right(new.spans, offset, key=_span_end)
    in_old = bisect_right(old.spans, offset, key=_span_end)
    while (
        in_new < len(new.spans)
        and in_old < len(old.spans)
        and new.spans[in_new].end == old.spans[in_old].end < limit
        and new.span_tails[in_new] == old.span_tails[in_old]
    ):
        offset = new.spans[in_new].end
        in_new += 1
        in_old += 1

    if block := first_changed_tool(new.tools, old.tools):
        return ChangedBlock("tools", block, offset)
    candidates = [*new.spans[in_new : in_new + 1], *old.spans[in_old : in_old + 1]]
    if not candidates:
        return ChangedBlock("messages", None, offset)
    # A block that was removed shows only in the old prompt, so the earlier section of the two is the one that changed.
    span = min(candidates, key=lambda span: get_args(Section).index(span.section))
    if span.section == "messages" and (image := changed_image(new.images, old.images, offset, limit)):
        return ChangedBlock("messages", image.block, offset, image.cause)
    return ChangedBlock(span.section, span.path, offset)
