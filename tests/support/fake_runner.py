"""A runner with no model. A slot holds a hash of its token's whole prefix, and every read of a slot is checked."""

import numpy as np

from runtime.scheduling.request import Logprob
from runtime.scheduling.step import PENDING, Limits, RunnerInfo, StepResult

VOCAB = 7
GARBAGE = -1


def chain(previous, token):
    return (previous * 1_000_003 + token + 1) % (2**61 - 1)


def draw(state, seed):
    return (state * 31 + seed) % 1009 % VOCAB


def logprob(state, token):
    return Logprob(token, -(chain(state, token) % 997) / 100, [])


def expected_output(prompt, params, context_length):
    """What a request must produce, worked out with no cache and no scheduler: (prompt logprobs, output logprobs)."""
    state, scores, output = 1, [], []
    for position, token in enumerate(prompt):
        if params.score_from is not None and position >= params.score_from:
            scores.append(logprob(state, token))
        state = chain(state, token)
    while len(output) < params.max_new_tokens and len(prompt) + len(output) < context_length:
        token = draw(state, params.seed)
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
        self, capacity=256, context_length=128, max_rows=4, step_tokens=16, steps_in_flight=1, pipelined=False
    ):
        limits = Limits(
            capacity=capacity,
            context_length=context_length,
            max_rows=max_rows,
            step_tokens=step_tokens,
            steps_in_flight=steps_in_flight,
            pipelined=pipelined,
        )
        self.info = RunnerInfo(limits=limits, device="cpu", backend="fake", dtype="", kv_dtype="", kv_bytes_per_token=8)
        self.pool = np.full(capacity, GARBAGE)
        self.mover = FakeMover(self.pool)
        self.table = np.zeros((max_rows, context_length), int)
        self.bindings, self.histories, self.last = {}, {}, {}
        self.failures = 0  # so many of the next steps fail, after scribbling on their slots
        self.wrong = []  # kept, as the loop would turn an exception into a failed step

    def launch(self, step):
        assert len(step.tokens) <= self.info.limits.step_tokens and len(set(step.rows)) == len(step.rows)
        if self.failures:
            self.failures -= 1
            self.pool[step.slots] = GARBAGE
            raise RuntimeError("planted failure")
        for binding in step.bindings:
            self.bindings[binding.row], self.histories[binding.row] = binding, [1]
            for token in binding.tokens.tolist():
                self.histories[binding.row].append(chain(self.histories[binding.row][-1], token))
        for write in step.table_writes:
            self.table[write.row, write.start : write.start + len(write.slots)] = write.slots
        for group in step.shared_prefixes:
            slots = self.table[step.rows[group.entries], : group.length]
            if (slots != slots[0]).any() or (step.starts[group.entries] < group.length).any():
                self.wrong.append(f"entries {group.entries} do not share {group.length} slots")
        inputs, states = iter(zip(step.tokens.tolist(), step.slots.tolist(), strict=True)), []
        for row, start, length in zip(step.rows.tolist(), step.starts.tolist(), step.lengths.tolist(), strict=True):
            states += [self._compute(row, position, *next(inputs)) for position in range(start, start + length)]
        for row, end in zip(step.rows, step.starts + step.lengths, strict=True):
            if self.pool[self.table[row, :end]].tolist() != self.histories[row][1 : end + 1]:
                self.wrong.append(f"row {row} read KV that is not its prefix's")

        tokens, logprobs, ends = [], {}, step.lengths.cumsum()
        for entry in step.sampled.tolist():
            row, state = step.rows[entry], states[ends[entry] - 1]
            self.last[row] = draw(state, self.bindings[row].params.seed)
            tokens.append(self.last[row])
            logprobs[entry] = logprob(state, self.last[row])
        scores = [
            [logprob(states[scoring.first + i], target) for i, target in enumerate(scoring.targets.tolist())]
            for scoring in step.scorings
        ]
        return lambda: StepResult(tokens, logprobs, scores)

    def _compute(self, row, position, token, slot):
        if token == PENDING:
            assert self.bindings[row].params.grammar is None and not self.info.limits.pipelined
            token = self.last[row]
        history = self.histories[row]
        if position + 1 == len(history):
            history.append(chain(history[-1], token))
        state = chain(int(self.pool[self.table[row, position - 1]]) if position else 1, token)
        self.table[row, position], self.pool[slot] = slot, state
        return state
