"""Attention problems on shuffled slots, in a pool whose every other slot holds NaN."""

from dataclasses import dataclass

import numpy as np
import torch

from radix_kernels.interface import Batch, Heads


@dataclass
class Sequences:
    """Random queries, keys and values for whole sequences, of which any step can then be cut."""

    heads: Heads
    table: torch.Tensor
    pool: torch.Tensor
    queries: list[torch.Tensor]

    @staticmethod
    def make(heads, lengths, device, dtype, shared=(), seed=0):
        """`shared` lists (length, the rows whose first so many slots are the same)."""
        generator = torch.Generator().manual_seed(seed)
        capacity = sum(lengths) + 50
        order = 1 + torch.randperm(capacity - 1, generator=generator, dtype=torch.int32)  # a masked index reads as 0
        table = torch.full((len(lengths), max(lengths) + 3), int(order[-1]), dtype=torch.int32)
        for row, slots in enumerate(order[: sum(lengths)].split(lengths)):
            table[row, : len(slots)] = slots
        for length, rows in shared:
            table[rows, :length] = table[rows[0], :length].clone()
        pool = torch.randn(2, heads.num_kv, capacity, heads.size, generator=generator)
        unused = torch.ones(capacity, dtype=torch.bool)
        for row, length in enumerate(lengths):
            unused[table[row, :length]] = False
        pool[:, :, unused] = torch.nan
        queries = [2 * torch.randn(n, heads.num_query, heads.size, generator=generator) for n in lengths]
        return Sequences(heads, table.to(device), pool.to(device, dtype), [q.to(device, dtype) for q in queries])

    def batch(self, entries, shared=()):
        """`entries` lists (row, start, length); `shared` lists (length, entries)."""
        rows, starts, lengths = np.array(entries, np.int32).T
        positions = torch.cat([torch.arange(start, start + n, dtype=torch.int32) for _, start, n in entries])
        slots = torch.cat([self.table[row, start : start + n] for row, start, n in entries])
        num_decodes = int(np.argmax(np.append(lengths, 2) > 1))
        groups = [(length, np.array(members, np.int32)) for length, members in shared]
        return Batch(self.table, positions.to(slots.device), slots, rows, starts, lengths, num_decodes, groups)

    def attend(self, backend, entries, shared=()):
        q = torch.cat([self.queries[row][start : start + n] for row, start, n in entries])
        plan = backend.plan(self.batch(entries, shared), self.heads)
        return backend.attend(q.to(backend.activation_dtype), self.pool, plan)
