"""Models with recurrent or window layers on real ranks, against one rank."""

import socket
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from radix import Breakpoint
from runtime.config import Config
from runtime.execution.loading import load_runner
from runtime.parallel.coordinator import Coordinator
from tests.support.drafted_runs import assert_drafts_change_nothing
from tests.support.driver import Driver, random_prompt
from tests.support.engine import running
from tests.support.families import CASES, WINDOW, write_case

pytestmark = pytest.mark.slow

PROMPT = random_prompt(100)
SEEDED = {"temperature": 0.9, "seed": 5}
CAPACITY = 1600

LAYOUTS = [  # a case, tp_size and pp_size
    ("qwen3_5_moe_text", 1, 2),  # the first stage has no KV at all
    ("qwen3_5_moe_text", 2, 2),  # and the tensor ranks hold the same KV head
    ("gemma4-small", 2, 2),  # the first stage has no full layer, and shared KV makes it the shorter one
    ("gpt_oss", 2, 1),  # sinks and experts' biases are split
    ("ministral", 1, 2),  # the second stage has no window layer
]


@pytest.fixture(scope="module", params=LAYOUTS, ids=lambda layout: "{}-tp{}-pp{}".format(*layout))
def world(request, tmp_path_factory):
    name, tp_size, pp_size = request.param
    folder = write_case(tmp_path_factory.mktemp("model"), CASES[name])
    flags = {"device": "cpu", "max_total_tokens": CAPACITY, "kv_cache_dtype": "float32", "threads": 1}
    one = load_runner(Config(**flags), folder)
    front, core = socket.socketpair()
    with front, core, closing(Coordinator(Config(tp_size=tp_size, pp_size=pp_size, **flags), folder, core)) as replica:
        replica.pool = torch.empty(0)  # for the driver to spoil; the real ones are out of its reach
        yield SimpleNamespace(sums_differ=tp_size > 1, folder=folder, one=one, replica=replica)


def spoil(replica):
    """Fill every rank's pool with NaN."""
    buffer = replica.mover.buffer(1)
    buffer[:] = 255
    slots = np.arange(CAPACITY, dtype=np.int32)
    replica.mover.load(slots, buffer, np.zeros_like(slots))


def test_ranks_match_one_rank_and_a_checkpoint_has_as_many_slots(world):
    info = world.replica.info
    assert info.limits.checkpoint_slots == world.one.info.limits.checkpoint_slots > 0
    assert info.checkpoint_bytes == info.limits.checkpoint_slots * sum(info.rank_kv_bytes_per_token)
    spoil(world.replica)
    ours, theirs = (Driver(runner).generate(PROMPT, score_from=1) for runner in (world.replica, world.one))
    assert world.sums_differ or ours == theirs
    assert ours.tokens == theirs.tokens
    expected = pytest.approx([each.logprob for each in theirs.scores], abs=1e-3 if info.limits.window else 1e-4)
    assert [each.logprob for each in ours.scores] == expected


def test_a_hit_gives_the_bits_of_a_miss_whatever_the_chunks(world):
    cold = Driver(world.replica).generate(PROMPT, **SEEDED)
    for hit, step_tokens in (WINDOW - 1, 512), (2 * WINDOW + 1, WINDOW - 1), (100, 512):
        spoil(world.replica)
        driver = Driver(world.replica, step_tokens=step_tokens)
        driver.generate(PROMPT[:hit], max_new_tokens=0)
        warm = driver.generate(PROMPT, **SEEDED)
        assert (warm.cached, warm) == (min(hit, 99), cold)


def test_drafts_change_no_bit(world):
    spoil(world.replica)
    assert_drafts_change_nothing(world.replica, WINDOW - 3, max_new_tokens=8)


def test_every_ranks_share_of_a_checkpoint_comes_back_from_the_disk(world, tmp_path):
    with running(world.folder, world.replica, cache_dir=str(tmp_path)) as server:
        _, cold = server.ask(PROMPT, [Breakpoint(96)])
    spoil(world.replica)
    with running(world.folder, world.replica, cache_dir=str(tmp_path)) as server:
        read, warm = server.ask(PROMPT, [Breakpoint(96)])
    assert (read.usage.cache_read_input_tokens, warm) == (96, cold) and read.loaded_tokens["disk"] >= 96
