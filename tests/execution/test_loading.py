"""What `load_runner` chooses, and how it refuses."""

import json

import psutil
import pytest
import torch

from runtime.config import Config
from runtime.errors import ConfigError
from runtime.execution import placement
from runtime.execution.loading import load_runner
from runtime.execution.machine import Memory
from runtime.storage.fingerprint import fingerprint
from tests.support.driver import Driver
from tests.support.families import CASES
from tests.support.models import make_checkpoint, make_config


def load(folder, **flags):
    return load_runner(Config(**{"device": "cpu", "max_total_tokens": 256} | flags), folder)


def test_the_cpu_defaults_to_numba_with_the_checkpoints_weights_and_float16_kv(tiny_model):
    runner = load(tiny_model)
    info = runner.info
    assert (info.device, info.backend, info.dtype, info.kv_dtype) == ("cpu", "numba", "bfloat16", "float16")
    assert runner.pool.nbytes == (info.limits.capacity + 1) * info.kv_bytes_per_token
    assert torch.get_num_threads() == 1


def test_the_weights_type_comes_from_the_tensors_and_the_flag_overrules_it(tmp_path):
    make_checkpoint(tmp_path, dtype="float32")
    make_config(tmp_path, dtype="bfloat16")
    exact, rounded = load(tmp_path), load(tmp_path, dtype="bfloat16")
    assert (exact.info.dtype, rounded.info.dtype) == ("float32", "bfloat16")
    first, second = (Driver(runner).generate([5, 6], score_from=1).scores[0].logprob for runner in (exact, rounded))
    assert 0 < abs(first - second) < 0.2


def test_the_pool_costs_no_memory_until_it_is_used(tiny_model):
    load(tiny_model)
    before = psutil.Process().memory_info().rss
    runner = load(tiny_model, max_total_tokens=500_000)
    assert psutil.Process().memory_info().rss - before < runner.pool.nbytes / 4


def test_the_smallest_sizes_still_run(tiny_model):
    runner = load(tiny_model, max_total_tokens=4, chunked_prefill_size=1, max_running_requests=1)
    outcome = Driver(runner).generate([5], presence_penalty=1.0)
    assert (len(outcome.tokens), outcome.reason) == (1, "context")


@pytest.mark.slow
def test_a_model_larger_than_the_memory_is_refused_before_it_is_loaded(tmp_path, monkeypatch):
    make_config(tmp_path, num_hidden_layers=10_000)
    monkeypatch.setattr(placement, "host_memory", lambda: Memory(2 * 10**9, 10**9))
    with pytest.raises(ConfigError, match=r"the weights need 3\.94 GB, but only 1\.00 GB is free"):
        load(tmp_path, load_format="dummy")


@pytest.mark.parametrize("device", ["cuda:99", "abacus", "meta"])
def test_a_device_that_cannot_be_used_is_refused_in_one_line(tiny_model, device):
    with pytest.raises(ConfigError, match=rf"^--device {device} cannot be used [^\n]*$"):
        load(tiny_model, device=device)


def test_kernels_that_do_not_fit_the_device_are_refused():
    for backend, device in (("triton", "mps"), ("numba", "cuda")):
        with pytest.raises(ConfigError, match=f"--attention-backend {backend}"):
            placement.choose_backend(backend, torch.device(device))


def test_stored_kv_is_not_shared_between_the_two_choices_of_longrope(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CASES["phi3-long"].config))
    short, long, longer = (
        fingerprint("weights", Config(), load(tmp_path, load_format="dummy", context_length=context).info)
        for context in (64, 65, 200)
    )
    assert short != long == longer
