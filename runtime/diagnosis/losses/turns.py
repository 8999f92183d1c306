"""One turn of a chat, as it arrives and as it is remembered.

A `PastTurn` holds hashes and counts, and neither text nor tokens. Making a `NewTurn` takes time that grows with the
prompt, so the server does it in a worker thread.
"""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from radix.contract.billing import Breakpoint
from radix.tokens import BLOCK_TOKENS, IntArray, unpack
from runtime.diagnosis.images import ImagePlace
from runtime.diagnosis.losses.hashes import Hashes, distinct, least_phrase, phrase_hashes, prefix_hashes
from runtime.diagnosis.losses.parts import Part, message_parts, reply_part
from runtime.diagnosis.subject import HashedTool, Setting, Subject
from runtime.prompt.conversation import ContentBlock, Delta, Prompt

_PART_BYTES = 320  # roughly what a part takes in memory
_TURN_BYTES = 2500  # and a turn with no tokens, with its entries in the history


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Turn:
    tenant: str
    key: int  # a hash of the caller's `prompt_cache_key`; 0 if there is none
    setting: Setting
    tools: tuple[HashedTool, ...]
    system: Part
    head: int  # a hash of the tools and the system prompt
    messages: tuple[Part, ...]  # without a prefill, which is the start of the reply
    images: tuple[ImagePlace, ...]
    likenesses: tuple[int, int]  # the `least_phrase` of the system prompt, and of the first message
    chain: tuple[int, ...]  # item i is a hash of the content of the first i messages
    last_reply: int | None  # the index of the prompt's last answer; None in the first turn of a conversation


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class PastTurn(Turn):
    """Its messages end with its reply, if that is known."""

    num_sent: int  # the messages of its prompt
    num_prompt_tokens: int
    num_cached: int  # the tokens that it left in the cache
    positions: IntArray  # ascending from 0: every 16th token, where each block ends, and where each image starts
    prefix_hashes: Hashes  # of the tokens ahead of each of those
    phrases: Hashes  # the distinct ones, to recognise text that has moved or changed a little
    reply_phrases: Hashes
    checkpoints: frozenset[int]  # those that it is sure to have left
    replica: int

    @property
    def num_reply_tokens(self) -> int:
        return self.num_cached - self.num_prompt_tokens

    @property
    def num_bytes(self) -> int:
        arrays = self.positions, self.prefix_hashes, self.phrases, self.reply_phrases
        num_parts = len(self.tools) + len(self.messages) + len(self.images) + len(self.checkpoints)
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
    phrases: Hashes  # item i starts at token i
    bounds: IntArray  # where each message starts, and the last one ends
    tools_end: int
    prefill: tuple[ContentBlock, ...]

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

    def ended(self, output: bytes, deltas: Iterable[Delta] | None, replica: int, *, was_cut: bool) -> PastTurn:
        """What to remember, once the reply is there. `deltas` is None if it is not known.

        A reply that was cut by an abort or a stop string ran on a little in the core, so no checkpoint is at its end.
        """
        prompt = self.prompt
        written = unpack(output)[:-1]  # the last token has no KV
        num_cached = self.num_tokens + len(written)
        later_hashes = prefix_hashes(written, self.num_tokens)[1:] + self.prefix_hashes[-1]
        ends = [0, *(span.end for span in prompt.spans), *(prompt.checkpoints or ()), self.num_tokens, num_cached]
        ends += [image.start for image in self.images]
        positions = np.sort(np.concatenate([np.arange(0, num_cached, BLOCK_TOKENS), ends])).astype(np.int32)
        reply_phrases = phrase_hashes(written)

        messages = self.messages
        if deltas is not None:
            messages += (reply_part(self.prefill, deltas, self.num_tokens, num_cached),)
        checkpoints = {marker.position for marker in self.markers}.union((prompt.checkpoints or ())[-1:])
        if prompt.output_recurs and not was_cut:
            checkpoints.add(num_cached)
        return PastTurn(
            tenant=self.tenant,
            key=self.key,
            setting=self.setting,
            tools=self.tools,
            system=self.system,
            head=self.head,
            messages=messages,
            images=self.images,
            chain=self.chain + _chain(messages[len(self.messages) :], self.chain[-1])[1:],
            likenesses=self.likenesses,
            last_reply=self.last_reply,
            num_sent=len(self.messages),
            num_prompt_tokens=self.num_tokens,
            num_cached=num_cached,
            positions=positions,
            prefix_hashes=np.concatenate([self.prefix_hashes, later_hashes])[positions],
            phrases=distinct(np.concatenate([self.phrases, reply_phrases])),
            reply_phrases=distinct(reply_phrases),
            checkpoints=frozenset(() if prompt.checkpoints is None else checkpoints),
            replica=replica,
        )


def new_turn(subject: Subject, shows_thinking_from: int) -> NewTurn:
    """`shows_thinking_from` is the index in the chat of the first message whose reasoning the template shows."""
    chat = subject.chat
    prompt = subject.prompt
    tools = subject.tools
    tokens = unpack(prompt.tokens)
    system, messages = message_parts(chat, prompt.spans)
    num_system_messages = len(chat.messages) - len(messages)
    if chat.prefill:
        messages = messages[:-1]
    phrases = phrase_hashes(tokens)
    tools_end = max((span.end for span in prompt.spans[: len(tools)]), default=0)
    first_end = messages[0].end if messages else system.end
    return NewTurn(
        tenant=subject.tenant,
        key=hash(subject.key) if subject.key else 0,
        setting=subject.setting,
        tools=tools,
        system=system,
        head=hash((system.spelling, *(tool.definition for tool in tools))),
        messages=messages,
        images=subject.images,
        likenesses=(least_phrase(phrases, tools_end, system.end), least_phrase(phrases, system.end, first_end)),
        chain=_chain(messages, 0),
        prompt=prompt,
        markers=subject.markers,
        last_reply=_last_reply(messages),
        shows_thinking_from=shows_thinking_from - num_system_messages,
        prefix_hashes=prefix_hashes(tokens),
        phrases=phrases,
        bounds=np.array([system.end, *(part.end for part in messages)], np.int32),
        tools_end=tools_end,
        prefill=chat.messages[-1].blocks if chat.prefill else (),
    )


def _chain(messages: Iterable[Part], first: int) -> tuple[int, ...]:
    return tuple(accumulate(messages, lambda link, part: hash((link, part.content)), initial=first))


def _last_reply(messages: tuple[Part, ...]) -> int | None:
    """A greeting that opens the conversation answers nothing."""
    for index in reversed(range(1, len(messages))):
        if messages[index].role == "assistant" and messages[index - 1].role != "assistant":
            return index
    return None
