"""Tiers under a real model: the same bits, and never those of other weights."""

import ctypes
import json
import mmap
import random
import shutil

import numpy as np
import psutil
import pytest
import torch

from runtime.config import Config
from runtime.errors import ConfigError
from runtime.execution.loading import load_runner
from runtime.execution.mover import PoolMover, pinned_bytes
from tests.support.driver import nan_for
from tests.support.engine import running

PROMPT = random.Random(0).choices(range(3, 500), k=200)
gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")]
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])


def serve(model, device="cpu", **flags):
    flags |= {"max_total_tokens": 512, "device": device, "enable_deterministic_inference": True}
    runner = load_runner(Config(model_path=str(model), **flags), model)
    with torch.inference_mode():
        runner.pool.fill_(nan_for(runner.pool))
    return running(model, runner, **flags)


@devices
@pytest.mark.parametrize("kv_dtype", ["auto", pytest.param("int8", marks=pytest.mark.slow)])
def test_a_hit_from_any_tier_has_the_bits_of_a_cold_run(tiny_model, tmp_path, device, kv_dtype):
    flags = {"cache_dir": str(tmp_path), "kv_cache_dtype": kv_dtype}
    with serve(tiny_model, device, host_cache_tokens=2000, **flags) as server:
        _, cold = server.ask(PROMPT)
        longer = PROMPT + [logprob.token for logprob in cold[:2]]
        _, cold_longer = server.ask(longer, store=False, tenant="cold")
        for token in range(3):
            server.settle()
            server.ask([token] * 250)
        admission, logprobs = server.ask(PROMPT)
        assert (admission.loaded_tokens, logprobs) == ({"host": 199}, cold)
    with serve(tiny_model, device, **flags) as server:
        admission, logprobs = server.ask(longer)  # with KV that decode wrote
        assert (admission.loaded_tokens, logprobs) == ({"disk": 201}, cold_longer)


@pytest.mark.parametrize(
    "change",
    [None, "weight", "rope", "kv_cache_dtype", "attention_backend", pytest.param("int8", marks=pytest.mark.slow)],
)
def test_a_changed_model_under_the_same_path_never_hits(tiny_model, tmp_path, change):
    model, flags = shutil.copytree(tiny_model, tmp_path / "model"), {"cache_dir": str(tmp_path)}
    with serve(model, **flags) as server:
        server.ask(PROMPT)
    if change == "weight":
        data = bytearray((model / "model.safetensors").read_bytes())
        data[len(data) // 4 * 2] ^= 1
        (model / "changed").write_bytes(data)
        (model / "changed").replace(model / "model.safetensors")
    elif change == "rope":
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(config | {"rope_theta": 123.0}))
    elif change == "int8":
        flags["kv_cache_dtype"] = "int8"
    elif change:
        flags[change] = {"kv_cache_dtype": "bfloat16", "attention_backend": "torch"}[change]
    with serve(model, **flags) as server:
        assert server.ask(PROMPT)[0].cached_tokens == (0 if change else 199)


@devices
def test_the_mover_reaches_scattered_slots_at_the_far_end_of_a_pool(device):
    num_slots = 2**21 + 64 if device == "cuda" else 64  # on a card, beyond 2**31 elements
    pool = torch.zeros(1, 2, 8, num_slots, 128, dtype=torch.bfloat16, device=device)
    source, target = (num_slots - 1 - np.random.default_rng(0).permutation(40).astype(np.int32)).reshape(2, 20)
    kv = pool[:, :, :, source] = torch.randn(1, 2, 8, 20, 128, dtype=torch.bfloat16, device=device)
    mover, rows = PoolMover(pool), np.array([*range(20, 30), 3, 1, *range(8, 16)], np.int32)
    buffer = mover.buffer(30)
    if device == "cuda":
        torch.cuda.synchronize()
    mover.save(source, buffer, rows)
    mover.load(target, buffer, rows)
    assert torch.equal(pool[:, :, :, target], kv)


class FakeCuda:
    """The two calls of the CUDA runtime that pin memory."""

    def __init__(self, error=0):
        self.pinned = {}  # sizes by address
        self._error = error

    def cudaHostRegister(self, address, size, flags):
        if not self._error:
            self.pinned[address] = size
        return self._error

    def cudaHostUnregister(self, address):
        ctypes.string_at(address, self.pinned.pop(address))  # the memory must still be there


def test_pinned_memory_has_the_size_asked_for_and_goes_with_its_last_view(monkeypatch):
    cuda = FakeCuda()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: cuda)
    rows = pinned_bytes(1025 * 1024).reshape(1025, 1024)
    assert cuda.pinned == {rows.ctypes.data: 1025 * 1024} and rows.ctypes.data % mmap.PAGESIZE == 0
    view = torch.from_numpy(rows[5:])
    del rows
    assert cuda.pinned
    del view
    assert not cuda.pinned


def test_memory_that_cannot_be_pinned_names_the_flag(monkeypatch):
    monkeypatch.setattr(torch.cuda, "cudart", lambda: FakeCuda(error=2))
    with pytest.raises(ConfigError, match="--host-cache-tokens"):
        pinned_bytes(4096)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=gpu)])
def test_a_host_buffer_is_pinned_and_not_rounded_up(device):
    mover = PoolMover(torch.zeros(1, 2, 8, 64, 128, dtype=torch.bfloat16, device=device))
    mover.buffer(1)  # whatever CUDA itself needs is there now
    before = psutil.Process().memory_info().rss
    buffer = mover.buffer(2**17 + 1)  # just over 512 MiB
    assert torch.from_numpy(buffer).is_pinned()
    assert psutil.Process().memory_info().rss - before < 1.2 * buffer.nbytes
