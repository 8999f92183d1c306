"""One attention layer, on slots that are shuffled one by one: `rope_store`, `attend` and `merge`."""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.gpu.card import Card, Work
from bench.gpu.cases import Case, Peer, compare
from radix_kernels.cells import Cell, split_kv
from radix_kernels.gpu.planning import MERGE_FIELDS
from radix_kernels.interface import RING_MULTIPLE, AttentionLayer, Backend, Batch, Heads, Plan, Windows
from radix_kernels.reference_pool import read_kv

_TOLERANCE = 0.01


class Attention(Case):
    """Each of `num_rows` sequences has `context` tokens, and its last `new` are the queries.

    The first `shared` tokens are common to all, and are read together if `grouped`. With `far`, the last head lies more
    than 2^31 elements into the pool. With `image`, each row's queries hold one of so many tokens.
    """

    def __init__(
        self,
        card: Card,
        *,
        heads: Heads,
        num_rows: int,
        context: int,
        new: int,
        shared: int = 0,
        grouped: bool = True,
        image: int = 0,
        int8: bool = False,
        far: bool = False,
        deterministic: bool = False,
    ) -> None:
        self._card = card
        self._backend = card.backend(deterministic)
        self._new = new
        first_seen = max(context - new - heads.window + 1, 0) if heads.window else 0
        num_own = context - first_seen - shared
        self._num_keys = num_rows * num_own + shared  # that must be read

        # A window layer shares its slots with others. This one's heads lie in two of a token's slots.
        slots_per_token = 2 if heads.window else 1
        slots = self._make_pool(heads, slots_per_token * (shared + num_rows * num_own), int8=int8, far=far)
        common = slots[:shared].expand(num_rows, slots_per_token, -1)
        seen = torch.cat([common, slots[slots_per_token * shared :].view(num_rows, slots_per_token, -1)], 2)
        self._positions = torch.arange(first_seen, context, device=card.device)
        rows = np.arange(num_rows, dtype=np.int32)
        self.batch = Batch(
            table=seen[:, 0],
            positions=self._positions[-new:].int().repeat(num_rows),
            slots=seen[:, 0, -new:].contiguous().flatten(),
            rows=rows,
            starts=np.full_like(rows, context - new),
            lengths=np.full_like(rows, new),
            num_decodes=num_rows if new == 1 else 0,
            shared_prefixes=[(shared, rows)] if shared and grouped else [],
            windows=self._in_ring(seen) if heads.window else None,
            last_visible=np.tile(_last_visible(context, new, image), num_rows) if image else None,
        )
        self._plan = self._backend.plan(self.batch, heads)

        self._qkv = card.random(num_rows * new, (heads.num_query + 2 * heads.num_kv) * heads.size)
        self._gains = torch.ones(2, heads.size, device=card.device)
        angles = card.random(context, heads.size // 2, dtype=torch.float32)
        self._rope = torch.stack([angles.cos(), angles.sin()], 1)

    def run(self) -> Tensor:
        return self._backend.attend(self.store(), self.pool, self._plan, self.layer)

    def store(self) -> Tensor:
        """Write the new keys and values, and return the queries."""
        return self._store(self._backend, self._plan)

    def expected(self, q: Tensor) -> Tensor:
        reference = self._card.reference()
        return reference.attend(q.float(), self.pool, reference.plan(self.batch, self.layer.heads), self.layer)

    def check(self) -> float:
        """The store is compared in our own type, since in another one many codes of int8 would round the other way."""
        q = self.store()
        stored = self._new_kv()
        attention_error = compare(self.run(), self.expected(q), _TOLERANCE)
        reference = self._card.reference(self._card.dtype)
        expected_q = self._store(reference, reference.plan(self.batch, self.layer.heads))
        return max(attention_error, compare(q, expected_q), compare(stored, self._new_kv()))

    def work(self) -> dict[str, Work]:
        heads = self.layer.heads
        columns = heads.num_query * heads.size
        query_bytes = len(self._qkv) * columns * self._qkv.itemsize
        key_bytes = 2 * heads.num_kv * heads.size * self.pool.itemsize  # with its value
        keys_seen = (self.batch.positions + 1).clamp(max=heads.window or 2**30).sum()
        num_merges, num_parts = self._count_merges()
        return {
            "rope_store": Work(self._qkv.nbytes + query_bytes + len(self._qkv) * key_bytes),
            "attend": Work(self._num_keys * key_bytes + 2 * query_bytes, flops=4 * columns * int(keys_seen)),
            "merge": Work(columns * (4 * num_parts + self._qkv.itemsize * num_merges)),
        }

    def _make_pool(self, heads: Heads, num_slots: int, *, int8: bool, far: bool) -> Tensor:
        """Return the slots that hold random KV, shuffled. Slot 0 is not among them, and is NaN."""
        card = self._card
        dtype = torch.int8 if int8 else card.dtype
        cell = Cell.for_heads({heads.size}, dtype.itemsize)
        num_planes = heads.num_kv * cell.count_for(heads.size)
        first = 2**31 // ((num_planes - 1) * cell.size) if far and num_planes > 1 else 1
        planes = card.launcher.empty(num_planes, cell.slots_per_plane(first + num_slots), cell.size, dtype=dtype)
        self.pool, scales = split_kv(planes, heads.size)
        if scales is None:
            self.pool[:, :, first:].normal_()
            self.pool[:, :, 0] = torch.nan
        else:
            self.pool[:, :, first:].random_(-127, 128)
            scales[:, :, first:].uniform_(0.01, 0.02)
            scales[:, :, 0] = torch.nan

        self.layer = AttentionLayer(heads=heads, scales=scales)
        if heads.window:  # these are Gemma's, whose heads see ahead, or else gpt-oss's
            sinks = None if heads.sees_ahead else torch.linspace(-3, 9, heads.num_query, device=card.device)
            self.layer = replace(self.layer, first_head=heads.num_kv // 2, sinks=sinks, norms_values=heads.sees_ahead)
        return first + card.shuffled(num_slots)

    def _in_ring(self, seen: Tensor) -> Windows:
        """Every position that no query sees has slot 0."""
        ring = RING_MULTIPLE * math.ceil(len(self._positions) / RING_MULTIPLE)
        table = seen.new_zeros(*seen.shape[:2], ring)
        table[:, :, self._positions % ring] = seen
        return Windows(table, seen[:, :, -self._new :].mT.flatten(0, 1).contiguous())

    def _store(self, backend: Backend, plan: Plan) -> Tensor:
        return backend.rope_store(self._qkv, self._rope, self._gains, 1e-6, self.pool, plan, None, self.layer)

    def _new_kv(self) -> Tensor:
        positions = self._positions[-self._new :]
        rows = [read_kv(self.pool, self.batch, self.layer, row, positions, torch.float32) for row in self.batch.rows]
        return torch.cat(rows, 2).movedim(2, 0)

    def _count_merges(self) -> tuple[int, int]:
        """The tokens whose keys the plan has split, and their parts."""
        plan = self._plan.attention.plans[self.layer.heads].items
        count, start = plan[3:5].tolist()
        return count, int(plan[start + count * MERGE_FIELDS - 1]) if count else 0


def _last_visible(context: int, new: int, image: int) -> NDArray[np.int32]:
    """An image starts at the second of the new tokens."""
    last_visible = np.arange(context - new, context, dtype=np.int32)
    last_visible[1 : 1 + image] = last_visible[image]
    return last_visible


def torch_flash(card: Card, case: Attention) -> Peer:
    """Torch's FlashAttention on one whole prompt, whose KV it gets in one piece."""
    q = case.store()
    k, v = case.pool[:, :, case.batch.table[0]].split(1)

    def run() -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            out = functional.scaled_dot_product_attention(
                q.transpose(0, 1)[None], k, v, is_causal=True, enable_gqa=True
            )
        return out[0].transpose(0, 1)

    return Peer(run, compare(run().flatten(1), case.expected(q)), stands_for=("attend", "merge"))
