"""One turn of a chat, as it arrives and as it is remembered.

A `PastTurn` holds hashes and counts, and neither text nor tokens. Making a `NewTurn` takes time that grows with the
prompt, so the server does it in a worker thread.
"""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from radix.contract.billing import Breakpoint, public_length
from radix.tokens import BLOCK_TOKENS, IntArray, unpack
from runtime.diagnosis.parts import Part, ToolPart, message_parts, reply_part, tool_parts
from runtime.prompt.conversation import Conversation, Delta, Prompt

Hashes: TypeAlias = NDArray[np.uint32]

_MIXER = np.uint32(0x9E3779B1)
_PHRASE_TOKENS = 8  # a power of two
_PHRASE_SAMPLING = 4  # one phrase in so many is kept
_PART_BYTES = 320  # roughly what a part takes in memory
_TURN_BYTES = 2500  # and a turn with no tokens, with its entries in the history


class Setting(NamedTuple):
    """What decides a prompt's tokens and their path in the cache, beside the chat itself."""

    salt: int
    betas: int
    public_length: int
    options: int  # for the template
    day: int  # as in `Prompt`

    @property
    def namespace(self) -> tuple[int, int]:
        return self.salt, self.betas


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Turn:
    tenant: str
    key: int  # a hash of the caller's `prompt_cache_key`; 0 if there is none
    setting: Setting
    tools: tuple[ToolPart, ...]
    system: Part
    head: int  # a hash of the tools and the system prompt
    messages: tuple[Part, ...]
    chain: tuple[int, ...]  # item i is a hash of the content of the first i messages
    last_reply: int | None  # the index of the prompt's last answer; None in the first turn of a conversation


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class PastTurn(Turn):
    """Its messages end with its reply, if that is known."""

    num_sent: int  # the messages of its prompt
    num_prompt_tokens: int
    num_cached: int  # the tokens that it left in the cache
    positions: IntArray  # ascending from 0: every 16th token, and where each block ends
    prefix_hashes: Hashes  # of the tokens ahead of each of those
    phrases: Hashes  # sorted: a sample of its runs of tokens, to recognise text that has moved or changed a little
    reply_phrases: Hashes
    checkpoints: frozenset[int]  # those that it is sure to have left
    replica: int

    @property
    def num_bytes(self) -> int:
        arrays = self.positions, self.prefix_hashes, self.phrases, self.reply_phrases
        num_parts = len(self.tools) + len(self.messages) + len(self.checkpoints)
        return _TURN_BYTES + _PART_BYTES * num_parts + sum(array.nbytes for array in arrays)


class Divergence(NamedTuple):
    """Two turns have their first `common` tokens in common, and fewer than `limit`."""

    common: int
    limit: int


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class NewTurn(Turn):
    prompt: Prompt
    markers: tuple[Breakpoint, ...]  # those that take effect
    shows_thinking_from: int  # the template leaves out the reasoning of the messages ahead of this one
    prefix_hashes: Hashes  # item i is of the first i tokens
    phrase_starts: NDArray[np.intp]
    phrases: Hashes

    @property
    def num_tokens(self) -> int:
        return len(self.prefix_hashes) - 1

    def equal_messages(self, old: Turn) -> int:
        """How many leading messages both turns have."""
        counts = range(1, min(len(self.chain), len(old.chain)))
        return bisect_left(counts, True, key=lambda count: self.chain[count] != old.chain[count])

    def divergence(self, old: PastTurn) -> Divergence:
        def differs(index: int) -> bool:
            position = old.positions[index]
            return bool(position > self.num_tokens or self.prefix_hashes[position] != old.prefix_hashes[index])

        first = bisect_left(range(len(old.positions)), True, key=differs)
        common = int(old.positions[first - 1])
        return Divergence(common, int(old.positions[first]) if first < len(old.positions) else common + 1)

    def share_known(self, start: int, end: int, known: Hashes) -> float:
        """About how much of the text between two positions is among these phrases."""
        first, last = np.searchsorted(self.phrase_starts, [start, end - _PHRASE_TOKENS + 1])
        phrases = self.phrases[first:last]
        if not len(phrases) or not len(known):
            return 0.0
        places = np.searchsorted(known, phrases).clip(max=len(known) - 1)
        return float(np.mean(known[places] == phrases))

    def ended(self, output: bytes, deltas: Iterable[Delta] | None, replica: int) -> PastTurn:
        """What to remember, once the reply is there. `deltas` is None if it is not known."""
        prompt = self.prompt
        written = unpack(output)[:-1]  # the last token has no KV
        num_cached = self.num_tokens + len(written)
        later_hashes = _prefix_hashes(written, self.num_tokens)[1:] + self.prefix_hashes[-1]
        ends = [0, *(span.end for span in prompt.spans), *(prompt.checkpoints or ()), self.num_tokens, num_cached]
        positions = np.sort(np.concatenate([np.arange(0, num_cached, BLOCK_TOKENS), ends])).astype(np.int32)
        _, reply_phrases = _phrases(written)

        messages = self.messages
        if deltas is not None:
            messages += (reply_part(deltas, self.num_tokens, num_cached),)
        checkpoints = {marker.position for marker in self.markers}.union((prompt.checkpoints or ())[-1:])
        if prompt.output_recurs:
            checkpoints.add(num_cached)
        return PastTurn(
            tenant=self.tenant,
            key=self.key,
            setting=self.setting,
            tools=self.tools,
            system=self.system,
            head=self.head,
            messages=messages,
            chain=self.chain + _chain(messages[len(self.messages) :], self.chain[-1])[1:],
            last_reply=self.last_reply,
            num_sent=len(self.messages),
            num_prompt_tokens=self.num_tokens,
            num_cached=num_cached,
            positions=positions,
            prefix_hashes=np.concatenate([self.prefix_hashes, later_hashes])[positions],
            phrases=np.sort(np.concatenate([self.phrases, reply_phrases])),
            reply_phrases=np.sort(reply_phrases),
            checkpoints=frozenset(() if prompt.checkpoints is None else checkpoints),
            replica=replica,
        )


def new_turn(
    chat: Conversation,
    prompt: Prompt,
    *,
    tenant: str,
    key: str,
    salt: str,
    betas: frozenset[str],
    min_cacheable_tokens: int,
    shows_thinking_from: int,
) -> NewTurn:
    tokens = unpack(prompt.tokens)
    markers = prompt.effective_breakpoints(min_cacheable_tokens)
    tools = tool_parts(chat)
    system, messages = message_parts(chat, prompt.spans)
    options = hash(repr((sorted(chat.template_options.items()), chat.effort, chat.tools_first)))
    phrase_starts, phrases = _phrases(tokens)
    return NewTurn(
        tenant=tenant,
        key=hash(key) if key else 0,
        setting=Setting(hash(salt), hash(betas), public_length(markers), options, prompt.day),
        tools=tools,
        system=system,
        head=hash((system.spelling, *(tool.definition for tool in tools))),
        messages=messages,
        chain=_chain(messages, 0),
        prompt=prompt,
        markers=markers,
        last_reply=_last_reply(messages[:-1] if chat.prefill else messages),
        shows_thinking_from=shows_thinking_from - (len(chat.messages) - len(messages)),
        prefix_hashes=_prefix_hashes(tokens, 0),
        phrase_starts=phrase_starts,
        phrases=phrases,
    )


def _chain(messages: Iterable[Part], first: int) -> tuple[int, ...]:
    return tuple(accumulate(messages, lambda link, part: hash((link, part.content)), initial=first))


def _last_reply(messages: tuple[Part, ...]) -> int | None:
    """A greeting that opens the conversation answers nothing."""
    for index in reversed(range(1, len(messages))):
        if messages[index].role == "assistant" and messages[index - 1].role != "assistant":
            return index
    return None


def _prefix_hashes(tokens: IntArray, start: int) -> Hashes:
    """Running sums of each token times a random factor for its position. They need no loop, and can be continued."""
    end = start + len(tokens)
    factors = _position_factors(1 << end.bit_length())[start:end]
    sums = np.zeros(len(tokens) + 1, np.uint32)
    np.cumsum(tokens.view(np.uint32) * factors, dtype=np.uint32, out=sums[1:])
    return sums


@cache
def _position_factors(count: int) -> Hashes:
    """A longer table starts with the shorter ones. The factors are odd, so one changed token always changes a sum."""
    return np.random.default_rng(0).integers(2**32, size=count, dtype=np.uint32) | np.uint32(1)


def _phrases(tokens: IntArray) -> tuple[NDArray[np.intp], Hashes]:
    """Where the sampled phrases start, and their hashes. The hash decides, so equal text has the same sample."""
    hashes = tokens.view(np.uint32)
    width = 1
    while width < _PHRASE_TOKENS:  # each round joins the hashes of two neighbouring runs
        hashes = (hashes[:-width] * _MIXER ^ hashes[width:]) * _MIXER
        hashes ^= hashes >> np.uint32(15)
        width *= 2
    starts = np.flatnonzero(hashes < 2**32 // _PHRASE_SAMPLING)
    return starts, hashes[starts]
