"""The kernel interface on the CPU. Activations are contiguous float32; weights and KV keep their own types.

A token's results have the same bits whatever the batch, the chunking, the cache hit and the number of threads.
No kernel uses torch's threads. Keep those to one, or they spin on the cores that the kernels need.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from radix_kernels.cpu import attention, linear, rowwise
from radix_kernels.cpu.compiler import native
from radix_kernels.cpu.linear import Matrix
from radix_kernels.cpu.memory import Arena, address
from radix_kernels.cpu.plan import MAX_SWEEP_QUERIES, Plan
from radix_kernels.cpu.recording import Recording
from radix_kernels.cpu.rowwise import TOKENS_PER_ITEM, float_bits
from radix_kernels.cpu.team import Task, Team, encode
from radix_kernels.interface import Batch, Heads

Forward = Callable[[Tensor, Plan], Tensor]

_POOL_STORAGE = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
_MAX_RECORDED_TOKENS = 32  # in a larger step, Python's share is too small to be worth a recording's memory


def _pool_words(pool: Tensor, heads: Heads) -> tuple[int, int, int]:
    """The keys, the values, and the distance between heads."""
    half, head, *rest = pool.stride()
    assert rest == [heads.size, 1] and pool.shape[1] == heads.num_kv
    return pool.data_ptr(), pool.data_ptr() + half * pool.itemsize, head


def _items(tokens: int) -> int:
    return -(-tokens // TOKENS_PER_ITEM)


class NumbaBackend:
    name = "numba"
    device = torch.device("cpu")
    activation_dtype = torch.float32

    def __init__(self, threads: int) -> None:
        self._team = Team(threads)
        self._team.reserve(linear.SCRATCH_FLOATS)
        self._arena = Arena()
        self._recording: Recording | None = None

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return Matrix(self._arena, [weight], bias)

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        return Matrix(self._arena, [gate, up])

    def plan(self, batch: Batch, heads: Heads) -> Plan:
        self._team.reserve(attention.scratch_floats(heads.size, MAX_SWEEP_QUERIES * heads.num_query // heads.num_kv))
        return Plan(batch, heads, self._team.threads)

    def embed(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        tokens = tokens.int()
        out = self._empty(len(tokens), matrix.depth)
        self._run(matrix.rows(out.data_ptr(), address(tokens, torch.int32), len(tokens)))
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        tokens, depth = x.shape
        assert depth == matrix.depth
        out = self._empty(tokens, matrix.width)
        self._run(matrix.product(out.data_ptr(), address(x), tokens))
        return out

    gated_linear = linear

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        tokens, size = residual.shape
        assert weight.shape == (size,) and (update is None or update.shape == residual.shape)
        out = self._empty(tokens, size)
        pointers = out.data_ptr(), address(residual), address(weight), 0 if update is None else address(update)
        kernel = native(rowwise.add_norm).address
        self._run((kernel, _items(tokens), *pointers, update is not None, tokens, size, float_bits(eps)))
        return out

    def rope_store(
        self, qkv: Tensor, rope: Tensor, qk_norm: Tensor | None, eps: float, pool: Tensor, plan: Plan
    ) -> Tensor:
        words, heads, tokens = plan.words, plan.heads, plan.num_tokens
        assert qkv.shape == (tokens, (heads.num_query + 2 * heads.num_kv) * heads.size)
        q = self._empty(tokens, heads.num_query * heads.size)
        norm = (0, False, 0) if qk_norm is None else (address(qk_norm), True, float_bits(eps))
        places = *_pool_words(pool, heads), words.positions, words.slots
        sizes = tokens, heads.num_query, heads.num_kv, heads.size
        kernel = native(rowwise.rope_store, _POOL_STORAGE[pool.dtype]).address
        self._run((kernel, _items(tokens), q.data_ptr(), address(qkv), address(rope), *norm, *places, *sizes))
        return q

    def attend(self, q: Tensor, pool: Tensor, plan: Plan) -> Tensor:
        words, heads, tokens = plan.words, plan.heads, plan.num_tokens
        out = self._empty(tokens, heads.num_query * heads.size)
        inputs = address(q), *_pool_words(pool, heads), words.table, words.table_stride, words.sweeps, words.num_sweeps
        common = words.partials, words.queries, heads.num_query, heads.size
        sweep = native(attention.sweep, _POOL_STORAGE[pool.dtype]).address
        self._run(
            (sweep, words.sweep_items, *common, *inputs, heads.num_kv),
            (native(attention.finish).address, _items(tokens), *common, out.data_ptr(), tokens),
        )
        return out

    def replayable(self, forward: Forward) -> Forward:
        """Speed up a function of (int32 tokens, plan) that only calls this back end, always in the same way.

        The other tensors that it uses must stay where they are. A result is valid until the next call.
        """
        recordings: dict[int, Recording] = {}

        def run(tokens: Tensor, plan: Plan) -> Tensor:
            if plan.num_tokens > _MAX_RECORDED_TOKENS:
                return forward(tokens, plan)
            if recording := recordings.get(plan.num_tokens):
                self._team.run(recording.retarget(tokens, plan.words))
                return recording.result
            self._recording = recording = Recording(tokens)
            try:
                recording.close(forward(recording.tokens, plan))
            finally:
                self._recording = None
            recordings[plan.num_tokens] = recording
            return recording.result

        return run

    def _empty(self, rows: int, columns: int) -> Tensor:
        if self._recording:
            return self._recording.empty(rows, columns)
        return torch.empty(rows, columns, dtype=torch.float32)

    def _run(self, *tasks: Task) -> None:
        if self._recording:
            self._recording.tasks += tasks
        self._team.run(encode(tasks))
