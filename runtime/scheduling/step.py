"""The records between the scheduler and a runner.

A runner keeps state by *row*: a table of the slots of each running request, its sampling settings, and the token
sampled last. A step carries only the changes. Steps run in the order of their launch, so the scheduler may hand a
slot or a row to a new request while an earlier step that uses it is still in flight.

With recurrent layers, a row also has a *state*, which stands for all its tokens so far and which each step updates in
place. A *checkpoint* is a copy of a state. Either takes `Limits.checkpoint_slots` ordinary slots of the pool.

With layers that keep only a window, each token has `Limits.window_slots` more slots for their KV. A checkpoint is
those of the `Limits.window` tokens before it. Nobody changes them, so they are shared and never copied: there is no
state, and no `Save`. The scheduler takes back the window slots that a row has moved past, without telling the runner.

A decode with a *draft* is an entry of several tokens, and samples after each of them. The scheduler takes back the
slots of those that the draft had wrong, and the row's next entry starts at the first of their positions. For a
recurrent state it asks for a `Save` before each drafted token, and one of those may become the row's state.

An image's positions hold keys instead of tokens, in a step as in the tree. The runner knows each row's images from its
`Binding`, and puts their inputs in the keys' place. A step brings the features that its own tokens need.
"""

from collections.abc import Callable
from typing import Protocol, TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from radix.tokens import IntArray
from radix.tree.checkpoints import STATES_PER_SEQUENCE
from runtime.scheduling.request import Logprob, PromptImage, SamplingParams

Buffer: TypeAlias = NDArray[np.uint8]  # [tokens, kv_bytes_per_token]

PENDING = -1  # as an input token: the one that the previous step, which had no draft, sampled for this row
MAX_SAVES = 12  # checkpoints in one prompt, or tokens in a recurrent model's draft
_LEAST_MAX_SAMPLES = 64


class Binding(Struct, frozen=True):
    """From this step on, `row` belongs to another request."""

    row: int
    params: SamplingParams
    tokens: IntArray  # the prompt, then any output from before a retraction
    num_prompt_tokens: int
    state: IntArray | None = None  # the slots of its state, which hold anything until its entry in this step has run
    # The slots of the checkpoint that this entry starts from, unless it is at 0. Window slots go token by token.
    resumes_from: IntArray | None = None
    images: tuple[PromptImage, ...] = ()  # all of the prompt's, without their files


class TableWrite(Struct, frozen=True):
    """`table[row, start : start + len(slots)] = slots`: a cache hit, or a move to the tree's copy of some KV."""

    row: int
    start: int
    slots: IntArray


class Scoring(Struct, frozen=True):
    """Asks for the logprob of `targets[i]` after the step's token number `first + i`."""

    entry: int
    first: int
    targets: IntArray


class Save(Struct, frozen=True):
    """Asks for a checkpoint in `slots`: a copy of its row's state after the step's token number `token`."""

    token: int
    slots: IntArray


class Features(Struct, frozen=True):
    """What the model gets in place of the embeddings of the step's tokens with these numbers."""

    tokens: IntArray  # ascending
    values: bytes  # float32 [len(tokens), hidden size]


class Rollback(Struct, frozen=True):
    """From this step on, the row's state is the one that an earlier step saved in `slots`."""

    row: int
    slots: IntArray


class SharedPrefix(Struct, frozen=True):
    """Decode entries whose first `length` slots are the same ones. An entry is in at most one group."""

    length: int
    entries: IntArray


class Step(Struct, frozen=True, kw_only=True):
    """One forward pass. Entry i runs `lengths[i]` tokens of the request in `rows[i]`, from position `starts[i]`.

    Bindings, table writes and rollbacks come first; the runner then adds `slots` to the table itself.
    """

    rows: IntArray
    starts: IntArray
    lengths: IntArray
    num_decodes: int  # the first this many entries have one token each, and sample
    sampled: IntArray  # the entry of each sample, ascending. An entry with n samples takes them after its last n tokens
    tokens: IntArray  # of all entries, end to end; never PENDING in a row with a grammar
    slots: IntArray  # where each token's KV goes, in 0 .. capacity - 1
    window_slots: IntArray | None = None  # `Limits.window_slots` for the first token, then for the next, and so on
    bindings: list[Binding] = []
    table_writes: list[TableWrite] = []
    scorings: list[Scoring] = []
    saves: list[Save] = []  # at most one for a token, and at most `MAX_SAVES` for an entry
    rollbacks: list[Rollback] = []
    features: list[Features] = []  # together they cover every position in the step whose input is a feature token
    masks: dict[int, bytes] = {}  # by sample, for the rows with a grammar: a bit for each id that may be drawn
    shared_prefixes: list[SharedPrefix] = []  # the very same list from step to step, until the groups change

    @property
    def sample_distances(self) -> IntArray:
        """For each sample, how many more its entry takes after it. That is 0 but within a draft."""
        ends = self.sampled.searchsorted(self.sampled, "right")
        return (ends - 1 - np.arange(len(ends))).astype(np.int32)

    @property
    def sample_positions(self) -> IntArray:
        """Where each sampled token will stand in its sequence."""
        return (self.starts + self.lengths)[self.sampled] - self.sample_distances


class StepResult(Struct, frozen=True):
    tokens: list[int]  # one for each of `Step.sampled`
    logprobs: dict[int, Logprob] = {}  # by sample, for the rows that want them
    scores: list[list[Logprob]] = []  # one list for each of `Step.scorings`
    failures: dict[int, str] = {}  # by entry: its numbers overflowed, so its results and the KV that it wrote are void


def image_slots(image_block_tokens: int, checkpoint_slots: int, window: int) -> int:
    """An image that is computed whole has window slots for all its tokens at once. These are those beyond a window."""
    return max(image_block_tokens - window, 0) * (checkpoint_slots // window) if window else 0


class Limits(Struct, frozen=True, kw_only=True):
    """What a runner has room for."""

    capacity: int  # slots in the KV pool
    context_length: int  # at most `capacity`
    max_rows: int
    step_tokens: int
    steps_in_flight: int = 1  # 2 where the host can plan while the device runs
    doubling_position: int = 0  # where attention has made a token twice as costly as the first; 0 if unknown
    pipelined: bool = False  # steps in flight are in different stages, so they split the decodes and use no PENDING
    checkpoint_slots: int = 0  # what one state or checkpoint takes of the pool; 0 if the model has none
    window: int = 0  # if it is not 0, a checkpoint is the window slots of so many tokens, or of all if there are fewer
    # The length of the longest image, if attention runs both ways inside one. Then no entry ends inside an image.
    image_block_tokens: int = 0

    @property
    def window_slots(self) -> int:
        """What a token in the window takes, beside its own slot."""
        return self.checkpoint_slots // self.window if self.window else 0

    @property
    def state_slots(self) -> int:
        """What a row's recurrent state takes, or 0."""
        return 0 if self.window else self.checkpoint_slots

    @property
    def longest_sequence_slots(self) -> int:
        """What a request that runs alone may need. The pool has at least as many."""
        return self.context_length + STATES_PER_SEQUENCE * self.checkpoint_slots + self.image_slots

    @property
    def image_slots(self) -> int:
        return image_slots(self.image_block_tokens, self.checkpoint_slots, self.window)

    @property
    def max_running(self) -> int:
        """A step must have room for a token of each request that runs."""
        return min(self.max_rows, self.step_tokens)

    @property
    def max_samples(self) -> int:
        """In one step, with those of its drafts. Each takes a row of logits."""
        return min(max(self.max_rows, _LEAST_MAX_SAMPLES), self.step_tokens)

    @property
    def plans_ahead(self) -> bool:
        """A run may be in a step while its last one is still in flight."""
        return self.steps_in_flight > 1 and not self.pipelined


class RunnerInfo(Struct, frozen=True, kw_only=True):
    """What a runner says of itself once it has loaded."""

    limits: Limits
    device: str
    backend: str
    dtype: str
    quantized: bool = False  # then `dtype` is that of the tensors which are not
    kv_dtype: str
    kv_bytes_per_token: int
    checkpoint_bytes: int = 0  # what `Limits.checkpoint_slots` slots take
    arithmetic: str = ""  # the kernels' version and instruction set: what decides the last bits of the KV
    rope_choice: str = ""  # what the context length has decided about RoPE, if anything
    rank_kv_bytes_per_token: tuple[int, ...] = ()  # each rank's share, if there are several


class Mover(Protocol):
    """Copies KV between the pool's slots and the rows of a host buffer. It is called from other threads."""

    def buffer(self, num_tokens: int) -> Buffer:
        """A new host buffer with one row for each token."""

    def save(self, slots: IntArray, buffer: Buffer, rows: IntArray) -> None:
        """Copy from the pool to the buffer."""

    def load(self, slots: IntArray, buffer: Buffer, rows: IntArray) -> None:
        """Copy from the buffer to the pool. This takes effect after the steps that were launched before."""


class Runner(Protocol):
    info: RunnerInfo

    @property
    def mover(self) -> Mover: ...

    def launch(self, step: Step) -> Callable[[], StepResult]:
        """Start a step, and return a function that waits for its result. Either may raise, which fails the step.

        If this call raises, the step's bindings may be missing, and a further step could write to the state that a
        row had before. So the failure must be reported to the scheduler before it plans again.
        """
