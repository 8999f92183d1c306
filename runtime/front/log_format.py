"""A line of `--request-log`: counts and keyed hashes, and never text.

- Without the key, nobody can test a guess at a prompt against the log. Analysis does not need the key.
- Fields may be added within a version. Changing the meaning of one, or a hash, takes a new version.
"""

from hashlib import blake2b

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from radix.contract.billing import Breakpoint, Usage, public_length
from radix.hashing import block_hashes, namespace, window_hashes
from radix.tokens import WIDTH, pad_to_block, unpack
from runtime.diagnosis.loss import Loss
from runtime.front.generation import Record
from runtime.front.job import Miss

VERSION = 1

_PHRASE_TOKENS = 64  # on average
_WINDOW_TOKENS = 4  # the tokens that decide whether a phrase ends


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
    ttft_s: float | None = None
    cached_tokens: int = 0
    usage: Usage | None = None  # None if it never left the queue
    miss: Miss | None = None
    loss: Loss | None = None
    store: bool = True
    min_cacheable_tokens: int
    markers: tuple[Breakpoint, ...] = ()  # those that took effect
    checkpoints: tuple[int, ...] | None = None  # where its chat asked for them; None if the model has none
    spans: dict[str, int] = {}  # where each block of the conversation ends
    blocks: bytes  # a chained 32-bit hash for each 16 tokens, and one for the rest
    phrases: bytes  # little-endian uint32 pairs: a phrase's end, and a hash of that phrase alone


def to_line(record: Record, key: bytes, min_cacheable_tokens: int, phrase_tokens: int = _PHRASE_TOKENS) -> LogLine:
    job = record.job
    tokens = record.prompt.tokens
    admission = record.admission
    markers = record.prompt.effective_breakpoints(min_cacheable_tokens)
    secret = job.keyed_namespace(key.hex())
    padded = pad_to_block(tokens)
    chain = block_hashes(padded, tenant=job.tenant, namespace=secret, public_length=public_length(markers))
    phrase_key = bytes.fromhex(namespace("phrases", key.hex(), job.tenant))
    miss = admission.miss if admission else None
    return LogLine(
        v=VERSION,
        time=round(record.time, 4),
        tenant=job.tenant,
        key=namespace("key", key.hex())[:8],
        namespace=namespace("namespace", secret)[:8],
        prompt_tokens=len(tokens) // WIDTH,
        output_tokens=record.output_tokens,
        finish=record.finish,
        duration_s=round(record.duration_s, 4),
        ttft_s=record.ttft_s and round(record.ttft_s, 4),
        cached_tokens=admission.cached_tokens if admission else 0,
        usage=admission.usage if admission else None,
        miss=replace(miss, detail="") if miss else None,
        loss=admission.loss if admission else None,
        store=job.store,
        min_cacheable_tokens=min_cacheable_tokens,
        markers=markers,
        checkpoints=record.prompt.checkpoints,
        spans={span.path: span.end for span in record.prompt.spans},
        blocks=b"".join(digest[:WIDTH] for digest in chain),
        phrases=_phrases(tokens, phrase_key, phrase_tokens),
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
