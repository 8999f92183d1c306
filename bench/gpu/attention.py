"""The attention kernels alone, with Llama-3.1-8B's heads, on slots that are shuffled one by one."""

from collections.abc import Callable
from dataclasses import replace
from statistics import median

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench

from radix_kernels import load_backend
from radix_kernels.interface import Backend, Batch, Heads
from radix_kernels.reference import TorchBackend

HEADS = Heads(32, 8, 128)
_LAYERS = 4  # pools that take turns, so that a call does not find its keys in the L2 cache
_DEVICE, _DTYPE = torch.device("cuda"), torch.bfloat16


def _microseconds(call: Callable[[int], object]) -> float:
    """The median time of `call(layer)`, replayed from a graph so that launching does not count."""
    call(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(2 * _LAYERS):
            call(index % _LAYERS)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(16)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1000 / (2 * _LAYERS)


class _Problem:
    def __init__(self, num_rows: int, context: int, new: int, shared: int = 0, first_slot: int = 0) -> None:
        self.backend = load_backend("triton", _DEVICE, _DTYPE)
        count = shared + num_rows * (context - shared)
        slots = first_slot + torch.randperm(count, dtype=torch.int32, device=_DEVICE)
        table = torch.cat([slots[:shared].expand(num_rows, -1), slots[shared:].view(num_rows, -1)], 1)
        positions = torch.arange(context - new, context, dtype=torch.int32, device=_DEVICE).repeat(num_rows)
        rows = np.arange(num_rows, dtype=np.int32)
        starts, lengths = np.full_like(rows, context - new), np.full_like(rows, new)
        groups = [(shared, rows)] if shared else []
        self.batch = Batch(
            table,
            positions,
            table[:, -new:].contiguous().flatten(),
            rows,
            starts,
            lengths,
            num_rows * (new == 1),
            groups,
        )
        self.q = torch.randn(num_rows * new, HEADS.num_query, HEADS.size, dtype=_DTYPE, device=_DEVICE)
        shape = 1 if first_slot else _LAYERS, 2, HEADS.num_kv, first_slot + count, HEADS.size
        self.pools = torch.empty(shape, dtype=_DTYPE, device=_DEVICE)
        self.pools[:, :, :, first_slot:].normal_()

    def check(self) -> float:
        """The largest relative error of any token, against the reference in float32."""
        reference = TorchBackend(_DEVICE, torch.float32)
        return _compare(self._attend(self.backend, self.q), self._attend(reference, self.q.float()))

    def microseconds(self) -> float:
        self.check()
        plan = self.backend.plan(self.batch, HEADS)
        return _microseconds(lambda layer: self.backend.attend(self.q, self.pools[layer], plan))

    def _attend(self, backend: Backend, q: Tensor) -> Tensor:
        return backend.attend(q, self.pools[0], backend.plan(self.batch, HEADS))


def _compare(actual: Tensor, expected: Tensor) -> float:
    error = float(((actual.float() - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)).max())
    if not error < 1e-2:
        raise AssertionError(f"a token differs from the reference by {error:.2g} of its norm")
    return error


def check_kernels() -> dict[str, float]:
    """Store, extend, decode and shared decode, on slots that lie more than 2^31 elements into the pool."""
    errors = {}
    for name, new, shared in ("extend", 300, 0), ("decode", 1, 0), ("shared", 1, 1000):
        problem = _Problem(5, 1500, new, shared, first_slot=1 << 21)
        backend, batch, pool = problem.backend, problem.batch, problem.pools[0]
        qkv = torch.randn(len(problem.q), HEADS.num_query + 2 * HEADS.num_kv, HEADS.size, dtype=_DTYPE, device=_DEVICE)
        no_turn = torch.eye(2, 1, device=_DEVICE).expand(1500, 2, HEADS.size // 2).contiguous()
        backend.rope_store(qkv.flatten(1), no_turn, None, 0.0, pool, backend.plan(batch, HEADS))
        _compare(pool[:, :, batch.slots].flatten(0, 1).transpose(0, 1), qkv[:, HEADS.num_query :].float())
        errors[f"{name}_error"] = problem.check()
    return errors


def describe_card() -> dict[str, object]:
    """Its name, and the bandwidth of its fastest copy: bytes read plus bytes written."""
    source = torch.randn(1 << 29, dtype=_DTYPE, device=_DEVICE)
    target = torch.empty_like(source)
    # Inside a graph `copy_` goes to the copy engines, which are slower than a kernel.
    by_driver = 1000 * do_bench(lambda: target.copy_(source), return_mode="median")
    microseconds = min(by_driver, _microseconds(lambda _: torch.neg(source, out=target)))
    return {"name": torch.cuda.get_device_name(), "bytes_per_s": 2 * source.nbytes / microseconds * 1e6}


def decode() -> dict[str, float]:
    problem = _Problem(64, 4096, 1)
    microseconds = problem.microseconds()
    return {"us": microseconds, "bytes_per_s": problem.pools[0].nbytes / microseconds * 1e6}


def extend() -> dict[str, float]:
    problem = _Problem(1, 4096, 4096)
    q = problem.q.transpose(0, 1)[None]

    def flash(layer: int) -> Tensor:
        k, v = problem.pools[layer].split(1)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        flash_us = _microseconds(flash)
    return {"us": problem.microseconds(), "flash_us": flash_us}


def shared_decode() -> dict[str, float]:
    """Each sequence also has 64 tokens of its own."""
    problem = _Problem(64, 8192 + 64, 1, shared=8192)
    shared_us = problem.microseconds()
    problem.batch = replace(problem.batch, shared_prefixes=[])
    return {"us": shared_us, "plain_us": problem.microseconds()}
