"""A runner with no model. A slot holds a hash of its token's whole prefix, and every read of a slot is checked.

With `checkpoint_slots`, each row also has a recurrent state, whose slots hold that hash too. The output then follows
from the state alone, so one that is stale, shared or from another position cannot go unnoticed.

With a `window` too, there is no state. Each token has window slots instead, which hold that hash, and every step reads
all of a row's window. So a slot that was dropped and given to another token shows at once.

At an image's positions, the hash goes over the features that the steps bring; see `fake_images`.
"""

from itertools import accumulate

import numpy as np
from msgspec.structs import replace

from runtime.scheduling.request import Logprob
from runtime.scheduling.step import MAX_SAVES, PENDING, Limits, RunnerInfo, StepResult
from tests.support.fake_images import step_inputs, token_ids, true_inputs

VOCAB = 7
GARBAGE = -1
EMPTY_PREFIX = 1  # the state before the first token

STATE_IS_RIGHT = "a row goes on from the state of its own prefix, at its own position"
STATE_IS_ITS_OWN = "a row's state is shared with no other row, and with no checkpoint"
ONLY_SAMPLES_ARE_KEPT = "a row goes on from tokens that were sampled, and not only drafted"
WINDOW_IS_RIGHT = "a row's window slots hold the KV of its own last tokens"


class PlantedError(RuntimeError):
    """The failure of a step that a test has asked to fail."""

    def __init__(self):
        super().__init__("planted failure")


def chain(previous, token):
    """The state after one more token. It stands for that token's KV."""
    return (previous * 1_000_003 + token + 1) % (2**61 - 1)


def mask_after(output):
    """What stands for a grammar's mask. It shifts the draw, so a stale or missing one changes the output."""
    return bytes([1 + (len(output) + sum(output)) % (VOCAB - 1)])


def draw(state, seed, mask=None):
    shift = mask[0] if mask else 0
    return ((state * 31 + seed) % 1009 + shift) % VOCAB


def logprob(state, token, num_top=None):
    """Like a real runner's, the numbers are exact in float32."""
    top = [((state + rank) % 1000, -((state + rank) % 991) / 128) for rank in range(num_top or 0)]
    return Logprob(token, -(chain(state, token) % 997) / 128, top, rank=1 + chain(state, token) % VOCAB)


def expected_output(prompt, params, context_length, images=(), *, is_bidirectional=False):
    """What a request must produce, worked out with no cache and no scheduler: (prompt logprobs, output logprobs)."""
    state = EMPTY_PREFIX
    scores = []
    output = []
    inputs = true_inputs(prompt, images, is_bidirectional=is_bidirectional)
    for position, token in enumerate(token_ids(prompt, images)):
        if params.score_from is not None and position >= params.score_from:
            scores.append(logprob(state, token, params.top_logprobs))
        state = chain(state, inputs[position])
    while len(output) < params.max_new_tokens and len(prompt) + len(output) < context_length:
        mask = params.grammar and mask_after([each.token for each in output])
        token = draw(state, params.seed, mask)
        output.append(logprob(state, token))
        if token in params.stop_token_ids:
            break
        state = chain(state, token)
    return scores, output


class FakeMover:
    def __init__(self, pool):
        self.bytes = pool.view(np.uint8).reshape(-1, 8)

    def buffer(self, num_tokens):
        return np.zeros((num_tokens, 8), np.uint8)

    def save(self, slots, buffer, rows):
        buffer[rows] = self.bytes[slots]

    def load(self, slots, buffer, rows):
        self.bytes[slots] = buffer[rows]


class FakeRunner:
    def __init__(
        self,
        capacity=256,
        context_length=128,
        max_rows=4,
        step_tokens=16,
        steps_in_flight=1,
        pipelined=False,
        checkpoint_slots=0,
        window=0,
        image_block_tokens=0,
    ):
        limits = Limits(
            capacity=capacity,
            context_length=context_length,
            max_rows=max_rows,
            step_tokens=step_tokens,
            steps_in_flight=steps_in_flight,
            pipelined=pipelined,
            checkpoint_slots=checkpoint_slots,
            window=window,
            image_block_tokens=image_block_tokens,
        )
        self.is_bidirectional = image_block_tokens > 0
        self.info = RunnerInfo(limits=limits, device="cpu", backend="fake", dtype="", kv_dtype="", kv_bytes_per_token=8)
        self.pool = np.full(capacity, GARBAGE)
        self.mover = FakeMover(self.pool)
        self.table = np.zeros((max_rows, context_length), int)
        self.bindings = {}  # this and the next two are by row
        self.true_states = {}  # after 0, 1, 2... tokens, worked out without the pool
        self.sampled_at = {}  # the token that was sampled last for each position
        self.offsets = np.arange(limits.state_slots)  # slot i of a state holds its hash plus i, so their order counts
        self.window_table = np.zeros((max_rows, context_length, limits.window_slots), int)
        self.window_offsets = 1 + np.arange(limits.window_slots)  # likewise, and none is a token's own slot
        self.failures = 0  # this many of the next steps fail, after spoiling their slots
        self.overflows = 0  # in this many of the next steps, the last entry's numbers overflow
        self.overflowed_rows = set()
        self.wrong = []  # broken invariants. They are not raised, since a step loop would take that for a failed step

    def launch(self, step):
        assert len(step.tokens) <= self.info.limits.step_tokens
        assert len(step.sampled) <= self.info.limits.max_samples
        assert len(set(step.rows)) == len(step.rows)
        if self.failures:
            self.failures -= 1
            self._spoil(step)
            raise PlantedError
        self._update_rows(step)
        self._check_shared_prefixes(step)
        if len(self.offsets):
            self._check_states_are_apart(step)
        states = self._forward(step)
        if self.info.limits.window:
            self._write_windows(step, states)
        self._overflow(step)
        self._check_reads(step)
        result = self._sample(step, states)
        return lambda: result

    def _spoil(self, step):
        self.pool[step.slots] = GARBAGE
        if step.window_slots is not None:
            self.pool[step.window_slots] = GARBAGE
        if len(self.offsets):
            self._update_rows(step)  # as `Runner.launch` promises, since the tests launch further steps after this one
            written = [self.bindings[row].state for row in step.rows] + [save.slots for save in step.saves]
            self.pool[np.concatenate(written)] = GARBAGE

    def _check_states_are_apart(self, step):
        """A kernel may run the entries in any order, so no slot that one writes may be used by another."""
        states = [self.bindings[row].state for row in step.rows]
        written = np.concatenate([step.slots, *states, *(save.slots for save in step.saves)]).tolist()
        sources = [binding.resumes_from for binding in step.bindings if binding.resumes_from is not None]
        read = {slot for source in sources for slot in source.tolist()}
        if len(set(written)) < len(written) or not read.isdisjoint(written):
            self.wrong.append(STATE_IS_ITS_OWN)
        assert all(len(save.slots) == len(self.offsets) for save in step.saves)
        assert len({save.token for save in step.saves}) == len(step.saves) <= MAX_SAVES * len(step.rows)

    def _update_rows(self, step):
        for binding in step.bindings:
            self.bindings[binding.row] = binding
            self.sampled_at[binding.row] = {}
            self.overflowed_rows.discard(binding.row)
            inputs = true_inputs(binding.tokens.tolist(), binding.images, is_bidirectional=self.is_bidirectional)
            self.true_states[binding.row] = list(accumulate(inputs, chain, initial=EMPTY_PREFIX))
        for rollback in step.rollbacks:
            self.bindings[rollback.row] = replace(self.bindings[rollback.row], state=rollback.slots)
        for write in step.table_writes:
            self.table[write.row, write.start : write.start + len(write.slots)] = write.slots

    def _check_shared_prefixes(self, step):
        for group in step.shared_prefixes:
            slots = self.table[step.rows[group.entries], : group.length]
            if (slots != slots[0]).any() or (step.starts[group.entries] < group.length).any():
                self.wrong.append("the rows of a group share the slots of its prefix")

    def _overflow(self, step):
        if self.overflows:
            self.overflows -= 1
            self.pool[step.slots[-step.lengths[-1] :]] = GARBAGE
            self.overflowed_rows.add(step.rows[-1])
            if step.window_slots is not None:
                self.pool[step.window_slots[-step.lengths[-1] * len(self.window_offsets) :]] = GARBAGE
            if len(self.offsets):
                self.pool[self.bindings[step.rows[-1]].state] = GARBAGE
            for save in step.saves:
                if save.token >= len(step.slots) - step.lengths[-1]:
                    self.pool[save.slots] = GARBAGE

    def _check_reads(self, step):
        for row, start, end in zip(step.rows, step.starts, step.starts + step.lengths, strict=True):
            if row in self.overflowed_rows:
                continue
            if self.pool[self.table[row, :end]].tolist() != self.true_states[row][1 : end + 1]:
                self.wrong.append("a row reads only the KV of its own prefix")
            if window := self.info.limits.window:
                first = max(start + 1 - window, 0)
                expected = np.array(self.true_states[row][first + 1 : end + 1])[:, None] + self.window_offsets
                if not np.array_equal(self.pool[self.window_table[row, first:end]], expected):
                    self.wrong.append(WINDOW_IS_RIGHT)

    def _write_windows(self, step, states):
        size = len(self.window_offsets)
        for binding in step.bindings:
            (start,) = step.starts[step.rows == binding.row]
            assert binding.state is None and not step.saves
            if start:
                first = max(start - self.info.limits.window, 0)
                self.window_table[binding.row, first:start] = binding.resumes_from.reshape(start - first, size)
        slots = step.window_slots.reshape(len(states), size)
        positions = [start + np.arange(length) for start, length in zip(step.starts, step.lengths, strict=True)]
        self.window_table[step.rows.repeat(step.lengths), np.concatenate(positions)] = slots
        self.pool[slots] = np.array(states)[:, None] + self.window_offsets

    def _forward(self, step):
        """Write the KV of the step's tokens. Returns the state after each."""
        tokens = step_inputs(step, self.bindings, self.wrong, is_bidirectional=self.is_bidirectional)
        inputs = zip(tokens, step.slots.tolist(), strict=True)
        states = []
        for row, start, length in zip(step.rows.tolist(), step.starts.tolist(), step.lengths.tolist(), strict=True):
            state = self._resume(step, row, start)
            if start >= len(self.bindings[row].tokens):
                self._follow_the_samples(row, start)
            for position in range(start, start + length):
                state = self._compute(row, position, state, *next(inputs))
                states.append(state)
            if len(self.offsets):
                self.pool[self.bindings[row].state] = state + self.offsets
        for save in step.saves:
            self.pool[save.slots] = states[save.token] + self.offsets
        return states

    def _follow_the_samples(self, row, start):
        """Forget the last draft from where this entry starts. What is left of it must be what was sampled."""
        true_states = self.true_states[row]
        del true_states[start + 1 :]
        sampled = self.sampled_at[row].get(start - 1)
        is_kept = sampled is None or true_states[start] == chain(true_states[start - 1], sampled)
        if not is_kept and row not in self.overflowed_rows:
            self.wrong.append(ONLY_SAMPLES_ARE_KEPT)

    def _resume(self, step, row, start):
        """The state before a row's entry."""
        if not len(self.offsets):
            return int(self.pool[self.table[row, start - 1]]) if start else EMPTY_PREFIX
        binding = self.bindings[row]
        is_first_step = any(binding is new for new in step.bindings)
        slots = binding.resumes_from if is_first_step else binding.state
        stored = EMPTY_PREFIX + self.offsets if slots is None else self.pool[slots]
        is_right = np.array_equal(stored, self.true_states[row][start] + self.offsets)
        if not is_right and row not in self.overflowed_rows:
            self.wrong.append(STATE_IS_RIGHT)
        return int(stored[0]) if len(stored) else GARBAGE

    def _compute(self, row, position, previous, token, slot):
        if token == PENDING:
            assert not self.info.limits.pipelined
            token = self.sampled_at[row][position]
        true_states = self.true_states[row]
        if position + 1 == len(true_states):  # a generated token, which the binding did not have
            true_states.append(chain(true_states[-1], token))
        state = chain(previous, token)
        self.table[row, position] = slot
        self.pool[slot] = state
        return state

    def _sample(self, step, states):
        tokens = []
        logprobs = {}
        ends = step.lengths.cumsum()
        for sample, entry in enumerate(step.sampled.tolist()):
            row = step.rows[entry]
            distance = int(np.count_nonzero(step.sampled[sample + 1 :] == entry))
            state = states[ends[entry] - 1 - distance]
            token = draw(state, self.bindings[row].params.seed, step.masks.get(sample))
            self.sampled_at[row][int(step.starts[entry] + step.lengths[entry]) - distance] = token
            tokens.append(token)
            logprobs[sample] = logprob(state, token)
        scores = []
        for scoring in step.scorings:
            num_top = self.bindings[step.rows[scoring.entry]].params.top_logprobs
            targets = enumerate(scoring.targets.tolist(), scoring.first)
            scores.append([logprob(states[place], target, num_top) for place, target in targets])
        failures = {entry: "planted" for entry, row in enumerate(step.rows) if row in self.overflowed_rows}
        for scoring, each in zip(step.scorings, scores, strict=True):
            if scoring.entry in failures:
                each[:] = [Logprob(score.token, GARBAGE, score.top) for score in each]
        return StepResult(tokens, logprobs, scores, failures)
