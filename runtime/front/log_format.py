"""A line of `--request-log`: counts and keyed hashes, and never text.

- Without the key, nobody can test a guess at a prompt against the log. Analysis does not need the key.
- Fields may be added within a version. Changing the meaning of one, or a hash, takes a new version.
"""

from hashlib import blake2b
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from radix.contract.billing import Breakpoint, Usage, public_length
from radix.hashing import namespace, window_hashes
from radix.tokens import WIDTH, Scope, common_length, unpack
from runtime.diagnosis.answers import Loss, Miss
from runtime.front.generation import Record, Reply
from runtime.front.log_tokens import HashedTokens

VERSION = 1

_PHRASE_TOKENS = 64  # on average
_WINDOW_TOKENS = 4  # the tokens that decide whether a phrase ends

_Count = Annotated[int, Meta(ge=0, lt=2**31)]
_Positive = Annotated[int, Meta(gt=0, lt=2**31)]


class LoggedServer(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a replay must know of the server. The sizes are those of one replica, and in tokens."""

    cache: str = ""  # a name that changes when the cache is emptied: at a flush, or a start with no cache folder
    token_bytes: _Positive
    checkpoint_slots: _Count = 0
    window: _Count = 0
    capacity: _Positive
    context_length: _Positive
    budget_tokens: Annotated[int, Meta(ge=0)]  # for leases
    step_tokens: _Positive
    max_rows: _Positive
    overlaps_steps: bool = False  # it plans a step while another runs, so one is always under way
    policy: Literal["lru", "adaptive"]
    ttl_scale: Annotated[float, Meta(gt=0, lt=1e9)] = 1.0
    replicas: _Positive = 1
    has_tiers: bool = False


class LoggedReply(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One choice's output. Its hashes go on from the prompt's last whole block."""

    tokens: _Count
    was_cut: bool = False  # as in `Reply`
    unseen_tokens: Annotated[int, Meta(ge=0, lt=2**20)] = 0  # what the core sampled beyond `tokens`
    drafted_tokens: _Count = 0  # this and the next count the steps of the unseen tokens too
    accepted_tokens: _Count = 0
    blocks: bytes = b""
    digits: bytes = b""

    @property
    def decode_steps(self) -> int:
        """The steps after its first token."""
        return max(self.tokens + self.unseen_tokens - self.accepted_tokens - 1, 0)


class LoggedPrewarm(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A history that the server computed while it was idle, as far as it got."""

    after: bytes  # the last block's hash of the reply whose next turn it is for
    tokens: _Positive
    blocks: bytes
    digits: bytes


class LogLine(Struct, frozen=True, kw_only=True, omit_defaults=True):
    v: int
    time: float  # of arrival, in seconds since the epoch
    tenant: str
    key: str  # names the key; hashes under different keys never match
    namespace: str  # a hash of the cache salt and the betas
    prompt_tokens: int
    output_tokens: int
    finish: str
    duration_s: float
    prepare_s: float = 0.0  # until it was tokenized, and sent to the scheduler
    ttft_s: float | None = None
    cached_tokens: int = 0
    usage: Usage | None = None  # None if it never left the queue
    miss: Miss | None = None
    loss: Loss | None = None
    store: bool = True
    unreached_tokens: int = 0  # the end of the prompt, which an aborted request never computed
    score_from: int | None = None  # the first prompt token whose logprob it asked for
    output_recurs: bool = True  # False if the template is sure to rewrite the reply
    min_cacheable_tokens: int
    markers: tuple[Breakpoint, ...] = ()  # those that took effect
    checkpoints: tuple[int, ...] | None = None  # where its chat asked for them; None if the model has none
    spans: dict[str, int] = {}  # where each block of the conversation ends
    blocks: bytes  # a chained 32-bit hash for each 16 tokens, and one for the rest
    phrases: bytes  # little-endian uint32 pairs: a phrase's end, and a hash of that phrase alone
    digits: bytes = b""  # 16 bits of hash for each of the prompt's last tokens; see `log_tokens`
    replies: tuple[LoggedReply, ...] = ()  # by choice; empty if the outputs are unknown
    prewarms: tuple[LoggedPrewarm, ...] = ()  # those since the line before, whichever request they followed
    server: LoggedServer | None = None


def to_line(record: Record, key: bytes, min_cacheable_tokens: int, phrase_tokens: int = _PHRASE_TOKENS) -> LogLine:
    job = record.job
    tokens = record.prompt.tokens
    admission = record.admission
    markers = record.prompt.effective_breakpoints(min_cacheable_tokens)
    scope = _secret_scope(record, key, min_cacheable_tokens)
    hashed = HashedTokens(tokens, scope)
    cached_tokens = admission.cached_tokens if admission else 0
    phrase_key = bytes.fromhex(namespace("phrases", key.hex(), job.tenant))
    miss = admission.miss if admission else None
    return LogLine(
        v=VERSION,
        time=round(record.time, 4),
        tenant=job.tenant,
        key=namespace("key", key.hex())[:8],
        namespace=namespace("namespace", scope.namespace)[:8],
        prompt_tokens=len(tokens) // WIDTH,
        output_tokens=record.output_tokens,
        finish=record.finish,
        duration_s=round(record.duration_s, 4),
        prepare_s=round(record.prepare_s, 4),
        ttft_s=record.ttft_s and round(record.ttft_s, 4),
        cached_tokens=cached_tokens,
        usage=admission.usage if admission else None,
        miss=replace(miss, detail="") if miss else None,
        loss=admission.loss if admission else None,
        store=job.store,
        unreached_tokens=record.unreached_tokens,
        score_from=job.params.score_from,
        output_recurs=record.prompt.output_recurs,
        min_cacheable_tokens=min_cacheable_tokens,
        markers=markers,
        checkpoints=record.prompt.checkpoints,
        spans={span.path: span.end for span in record.prompt.spans},
        blocks=hashed.blocks(),
        phrases=_phrases(tokens, phrase_key, phrase_tokens),
        digits=hashed.digits(cached_tokens) if record.replies else b"",
        replies=tuple(_to_reply(hashed, reply) for reply in record.replies),
    )


def to_prewarm(record: Record, written: bytes, history: bytes, key: bytes, min_cacheable_tokens: int) -> LoggedPrewarm:
    """`written` is the prompt with one of its replies, and `history` what was computed in place of that."""
    prompt = record.prompt.tokens
    outputs = [reply.tokens for reply in record.replies]
    output = max(outputs, key=lambda tokens: common_length(tokens, written, len(prompt)))
    scope = _secret_scope(record, key, min_cacheable_tokens)
    hashed = HashedTokens(history, scope)
    return LoggedPrewarm(
        after=HashedTokens(prompt + output, scope).blocks()[-WIDTH:],
        tokens=len(history) // WIDTH,
        blocks=hashed.blocks(),
        digits=hashed.digits(common_length(history, prompt)),
    )


def _secret_scope(record: Record, key: bytes, min_cacheable_tokens: int) -> Scope:
    markers = record.prompt.effective_breakpoints(min_cacheable_tokens)
    return Scope(record.job.tenant, record.job.keyed_namespace(key.hex()), public_length(markers))


def _to_reply(prompt: HashedTokens, reply: Reply) -> LoggedReply:
    hashed = prompt.followed_by(reply.tokens)
    return LoggedReply(
        tokens=len(reply.tokens) // WIDTH,
        was_cut=reply.was_cut,
        unseen_tokens=reply.unseen.num_tokens,
        drafted_tokens=reply.acceptance.drafted + reply.unseen.drafted,
        accepted_tokens=reply.acceptance.accepted + reply.unseen.accepted,
        blocks=hashed.blocks(prompt.length),
        digits=hashed.digits(prompt.length),
    )


def _phrases(tokens: bytes, key: bytes, mean_tokens: int) -> bytes:
    """Cut a prompt into phrases, and hash each alone.

    The cuts depend on the content and not on positions, so text is recognised even after an edit has shifted it.
    """
    num_tokens = len(tokens) // WIDTH
    shortest = mean_tokens // 4
    longest = 8 * mean_tokens
    windows = window_hashes(unpack(tokens)[:-1], _WINDOW_TOKENS, seed=int.from_bytes(key[:8]))
    cuts = np.flatnonzero(windows % np.uint64(mean_tokens * 3 // 4) == 0) + _WINDOW_TOKENS
    parts = []
    start = 0
    for cut in [*cuts.tolist(), num_tokens]:
        least = 1 if cut == num_tokens else shortest  # the last phrase takes whatever is left
        while cut - start >= least:
            end = min(cut, start + longest)
            digest = blake2b(tokens[start * WIDTH : end * WIDTH], key=key[8:], digest_size=4).digest()
            parts += [end.to_bytes(4, "little"), digest]
            start = end
    return b"".join(parts)
