"""The kernel interface on the CPU. Activations are float32; weights and KV keep their own types.

A token's results have the same bits whatever the batch, the chunking, the cache hit and the number of threads.
Kernels take bare addresses, so every tensor's type and layout is checked here.
"""

import torch
from torch import Tensor

from radix_kernels.cpu import attention, linear, rowwise
from radix_kernels.cpu.compiler import native
from radix_kernels.cpu.linear import Matrix
from radix_kernels.cpu.memory import Arena
from radix_kernels.cpu.plan import MAX_SWEEP_QUERIES, Plan
from radix_kernels.cpu.rowwise import TOKENS_PER_ITEM, float_bits
from radix_kernels.cpu.team import Team, task
from radix_kernels.interface import Batch, Heads

_POOL_STORAGE = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}


def _floats(x: Tensor) -> Tensor:
    return x.float().contiguous()


def _address(x: Tensor, dtype: torch.dtype) -> int:
    assert x.dtype == dtype and x.is_contiguous()
    return x.data_ptr()


def _pool_arguments(pool: Tensor, heads: Heads) -> tuple[int, int, int]:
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

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return Matrix(self._arena, [weight], bias)

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        return Matrix(self._arena, [gate, up])

    def plan(self, batch: Batch, heads: Heads) -> Plan:
        self._team.reserve(attention.scratch_floats(heads.size, MAX_SWEEP_QUERIES * heads.num_query // heads.num_kv))
        return Plan(batch, heads, self._team.threads)

    def embed(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        return _floats(matrix.rows(tokens))

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        x = _floats(x)
        assert x.shape[1] == matrix.depth
        out = x.new_empty(x.shape[0], matrix.width)
        self._team.run(matrix.product(out, x))
        return out

    gated_linear = linear

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        tokens, size = residual.shape
        out, weight, added = (
            torch.empty_like(residual),
            _floats(weight),
            residual if update is None else _floats(update),
        )
        assert added.shape == residual.shape and weight.shape == (size,)
        pointers = out.data_ptr(), _address(residual, torch.float32), added.data_ptr(), weight.data_ptr()
        kernel = native(rowwise.add_norm).address
        self._team.run(task(kernel, _items(tokens), *pointers, update is not None, tokens, size, float_bits(eps)))
        return out

    def rope_store(
        self, qkv: Tensor, rope: Tensor, qk_norm: Tensor | None, eps: float, pool: Tensor, plan: Plan
    ) -> Tensor:
        batch, heads, tokens = plan.batch, plan.heads, len(plan.queries)
        qkv, rope, norm = _floats(qkv), _floats(rope), qkv if qk_norm is None else _floats(qk_norm)
        assert qkv.shape == (tokens, (heads.num_query + 2 * heads.num_kv) * heads.size)
        q = qkv.new_empty(tokens, heads.num_query * heads.size)
        self._team.run(
            task(
                native(rowwise.rope_store, _POOL_STORAGE[pool.dtype]).address,
                _items(tokens),
                *(q.data_ptr(), qkv.data_ptr(), rope.data_ptr(), norm.data_ptr(), qk_norm is not None, float_bits(eps)),
                *_pool_arguments(pool, heads),
                *(_address(batch.positions, torch.int32), _address(batch.slots, torch.int32)),
                *(tokens, heads.num_query, heads.num_kv, heads.size),
            )
        )
        return q

    def attend(self, q: Tensor, pool: Tensor, plan: Plan) -> Tensor:
        table, heads, tokens = plan.batch.table, plan.heads, len(plan.queries)
        assert table.dtype == torch.int32 and table.stride(1) == 1
        out = torch.empty_like(q)
        partials = q.new_empty(plan.num_partials, heads.num_query, attention.partial_floats(heads.size))
        queries = plan.queries.ctypes.data
        sweeps = task(
            native(attention.sweep, _POOL_STORAGE[pool.dtype]).address,
            len(plan.sweeps) * heads.num_kv,
            *(partials.data_ptr(), _address(q, torch.float32), *_pool_arguments(pool, heads)),
            *(table.data_ptr(), table.stride(0), plan.sweeps.ctypes.data, queries),
            *(heads.num_query, heads.num_kv, heads.size),
        )
        arguments = out.data_ptr(), partials.data_ptr(), queries, tokens, heads.num_query, heads.size
        self._team.run(sweeps + task(native(attention.finish).address, _items(tokens), *arguments))
        return out
