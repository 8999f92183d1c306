"""What goes into the scheduler (a request), and what comes out of it (events)."""

from typing import Literal, TypeAlias

from msgspec import Struct

from radix.contract.billing import Breakpoint, Usage
from radix.tokens import WIDTH, Scope, unpack

KEPT_TOP_LOGPROBS = 20  # the cache keeps prompt logprobs with up to so many alternatives, the most that OpenAI gives


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one sequence is continued. Values are checked before they get here."""

    max_new_tokens: int = 128  # 0 only fills the cache; the context length also ends a sequence
    min_new_tokens: int = 0  # until then, the stop ids cannot be sampled
    stop_token_ids: frozenset[int] = frozenset()  # with the model's EOS ids, unless those are to be ignored
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0  # counts generated tokens only
    presence_penalty: float = 0.0  # likewise
    repetition_penalty: float = 1.0  # counts the prompt too
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int = 0  # 63 bits; a draw depends only on (seed, position)
    top_logprobs: int | None = None  # None: no logprobs; 0: only that of the token itself
    score_from: int | None = None  # also give logprobs for the prompt's tokens from this position (>= 1) on
    grammar: str | None = None  # what the output must follow, as `runtime.prompt` writes it


class PromptImage(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An image in a prompt. Its positions there hold keys (see `radix.image_keys`), and `inputs` is what they hide."""

    start: int
    inputs: bytes  # packed token ids, one for each position: the feature token, and those that frame it
    feature_id: int  # where this is the input, the model gets the image's next feature instead
    # The rows and columns of its features, if the model places them by those. Such features are one unbroken run.
    grid: tuple[int, int] | None = None
    digest: bytes
    name: str = ""  # where the caller put it, for errors
    data: bytes = b""  # the file. It is left out where nothing will be encoded

    @property
    def end(self) -> int:
        return self.start + len(self.inputs) // WIDTH

    @property
    def num_features(self) -> int:
        return int((unpack(self.inputs) == self.feature_id).sum())


class Request(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One sequence to generate. A job with several choices is several requests."""

    id: int
    prompt: bytes  # packed token ids, with keys where the images are
    params: SamplingParams
    tenant: str
    namespace: str
    conversation_key: str = ""  # a hint for the router, and nothing to the cache
    images: tuple[PromptImage, ...] = ()  # in order
    breakpoints: tuple[Breakpoint, ...] = ()
    # Where later prompts are likely to leave this one, ascending, from 1 to its length - 1. The last is where its last
    # message ends. Only a model that resumes from checkpoints uses them; with none given, it takes its length - 1.
    checkpoints: tuple[int, ...] = ()
    prediction: bytes = b""  # packed: the output that the caller expects, as a source of drafts
    output_recurs: bool = True  # False if the template is sure to rewrite it, so that no later prompt can hit it
    store: bool = True  # False reads the cache but adds nothing to it
    billed: bool = True  # False for all but a job's first choice: they have no bill, so they may lease nothing


class Prewarm(Struct, frozen=True, kw_only=True):
    """The start of a chat's next prompt, to be computed while there is nothing else to do."""

    history: bytes  # packed: that prompt, up to its new message's text
    written: bytes  # packed: the last prompt and its reply, part of which the template has rewritten in `history`
    num_prompt: int  # how many of those tokens are the prompt
    scope: Scope  # this and the next are the last request's
    checkpoints: tuple[int, ...] = ()
    # Where the next turn's are likely to lie. It cannot resume beyond one that has no checkpoint, so each gets one.
    breakpoints: tuple[int, ...] = ()
    images: tuple[PromptImage, ...] = ()  # those in `history`, without their files
    id: int | None = None  # with one, its end is reported


class Logprob(Struct, frozen=True, array_like=True):
    """A token's logprob in the model's own distribution: before penalties, bias, grammar and temperature."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens there, each with its logprob
    rank: int = 0  # how many tokens are at least as likely, this one included


class _TaggedEvent(Struct, frozen=True, array_like=True, tag=True, gc=False):
    id: int


class Admitted(_TaggedEvent, frozen=True):
    """The request has started, and its bill is fixed. Sent once, whatever retractions follow."""

    cached_tokens: int
    usage: Usage
    loaded_tokens: dict[str, int] = {}  # of the cached tokens, those that were not on the device, by tier
    replica: int = 0  # tells the cores of a fleet apart, and a replacement from the one before it; the fleet sets it


class Scored(_TaggedEvent, frozen=True):
    """Logprobs of the next run of prompt tokens."""

    logprobs: list[Logprob]


class Sampled(_TaggedEvent, frozen=True):
    """One more output token. A stop token is sent too."""

    token: int
    logprob: Logprob | None = None
    num_drafted: int = 0  # on a step's first token: the length of the draft that the step checked
    is_gained: bool = False  # it comes from the same step as the token before, because the draft had that one right


# The last four are failures: of the server, of the model's numbers, of the request itself, and of a full queue.
FinishReason: TypeAlias = Literal["stop", "length", "context", "abort", "error", "non_finite", "invalid", "overloaded"]


class Finished(_TaggedEvent, frozen=True):
    """The last event of every request."""

    reason: FinishReason
    message: str = ""
    num_retractions: int = 0
    token: int | None = None  # the stop token
    num_prefilled: int = 0  # how far into its prompt it got, its hit included


class Prewarmed(_TaggedEvent, frozen=True):
    """A prewarm has ended. The id is its own, and no request's."""

    reached: int  # how far into its history it got; 0 if it computed nothing


Event: TypeAlias = Admitted | Scored | Sampled | Finished | Prewarmed
