"""The one protocol-neutral request that every protocol makes, and the updates that it gets back."""

from typing import Literal

from msgspec import Struct

from radix.contract.billing import Usage
from radix.hashing import namespace
from runtime.diagnosis.answers import Comparison, Loss, Miss
from runtime.prompt.conversation import Constraint, Conversation, Delta, Image
from runtime.scheduling.request import Logprob, SamplingParams


class Job(Struct, frozen=True, kw_only=True):
    """`params` is checked by the service, which also fills in the seed, the EOS ids and the grammar."""

    id: str  # unique among the tenant's running jobs
    tenant: str
    prompt: Conversation | str | list[int]
    params: SamplingParams
    images: tuple[Image, ...] = ()  # for a prompt that is no conversation: one for each placeholder in it
    left_open: frozenset[str] = frozenset()  # the sampling settings that the caller did not give; they take defaults
    n: int = 1
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_regex: tuple[str, ...] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    keep_stop: bool = False  # leave the stop string, or the stop token, in the text
    constraint: Constraint | None = None
    bad_words: tuple[str, ...] = ()
    allowed_token_ids: tuple[int, ...] = ()  # empty: all
    prediction: bytes | None = None  # packed: the output that the caller expects, in ids that the model has
    betas: frozenset[str] = frozenset()
    cache_salt: str = ""
    conversation_key: str = ""  # the caller's `prompt_cache_key`: a hint of which conversation this is
    store: bool = True
    compare_with: str | None = None  # the id of an earlier job, for `Admission.comparison`
    truncate_at: int | None = None  # the caller wants a longer prompt cut; it is refused instead
    reply_id: str | None = None  # of a reply that several jobs share; aborting it aborts them all
    notices: tuple[str, ...] = ()  # for the caller: what was left out of the request, or served in another way

    @property
    def conversation(self) -> Conversation | None:
        return self.prompt if isinstance(self.prompt, Conversation) else None

    @property
    def namespace(self) -> str:
        """Names the cache salt and the set of betas. Jobs share KV only within one namespace."""
        return self.keyed_namespace()

    def keyed_namespace(self, *secrets: str) -> str:
        """The namespace under a key, for a log whose readers must not be able to test a guess at the salt."""
        return namespace(*secrets, self.cache_salt, *sorted(self.betas))


class Admission(Struct, frozen=True, kw_only=True):
    """The first update of a job."""

    usage: Usage
    cached_tokens: int  # the engine's token-granular hit
    loaded_tokens: dict[str, int] = {}  # of those, the ones that were loaded, by tier: host or disk
    miss: Miss | None  # about the bill
    loss: Loss | None = None  # about the work
    comparison: Comparison | None = None  # None: not asked, or no difference
    replica: int = 0  # as in `Admitted`


class Finish(Struct, frozen=True):
    reason: Literal["stop", "stop_string", "length", "context", "abort"]
    matched: int | str | None = None  # the stop token, stop string or stop regex
    num_retractions: int = 0


class Output(Struct, kw_only=True):
    """What one choice has produced since its last update."""

    index: int
    tokens: list[int] = []  # includes the stop token
    num_gained: int = 0  # how many of those took no step of their own, thanks to a draft
    deltas: list[Delta] = []
    logprobs: list[Logprob] = []  # one for each token, if they were asked for
    prompt_logprobs: list[Logprob] = []  # all of them, in the choice's first output
    finish: Finish | None = None
