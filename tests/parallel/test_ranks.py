"""Real ranks on gloo against one rank. A start costs seconds, so each layout starts once, for all of its tests."""

import socket
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from msgspec.structs import replace

from radix import Breakpoint
from runtime.config import Config
from runtime.errors import EngineError
from runtime.execution.loading import load_runner
from runtime.parallel.coordinator import Coordinator
from runtime.parallel.messages import RunStep
from runtime.scheduling.step import Step, TableWrite
from tests.support.drafted_runs import assert_drafts_change_nothing
from tests.support.driver import Driver, grammar_of, random_prompt
from tests.support.engine import running
from tests.support.families import CASES, Case, write_case
from tests.support.models import make_checkpoint

pytestmark = pytest.mark.slow

PROMPT = random_prompt(200)
SEEDED = {"temperature": 0.9, "top_p": 0.95, "seed": 5, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
CAPACITY = 1024

# tp_size, pp_size, a rank's share of the KV, and the model. Three ranks are the fewest whose sum has an order.
LAYOUTS = {
    "tp2-pp2-experts": (2, 2, 4, CASES["glm4_moe"]),
    "tp2": (2, 1, 2, {"architecture": "qwen3", "attention_bias": True}),
    "pp2": (1, 2, 2, {"num_hidden_layers": 4, "tie_word_embeddings": True}),
    "tp3-one-kv-head": (
        *(3, 1, 1),
        {"num_attention_heads": 6, "num_key_value_heads": 1, "intermediate_size": 240, "tie_word_embeddings": True},
    ),
}


@pytest.fixture(scope="module", params=LAYOUTS)
def world(request, tmp_path_factory):
    tp_size, pp_size, share, shape = LAYOUTS[request.param]
    folder = tmp_path_factory.mktemp("model")
    if isinstance(shape, Case):
        write_case(folder, shape)
    else:
        make_checkpoint(folder, **shape)
    flags = {"device": "cpu", "max_total_tokens": CAPACITY, "kv_cache_dtype": "float32", "threads": 1}
    one = load_runner(Config(**flags), folder)
    front, core = socket.socketpair()
    with front, core:
        replica = Coordinator(Config(tp_size=tp_size, pp_size=pp_size, **flags), folder, core)
        replica.pool = torch.empty(0)  # for the driver to spoil; the real ones are out of its reach
        yield SimpleNamespace(**locals())
        replica.close()
    assert all(process.returncode is not None for process in replica._processes)


def assert_matches(world, ours, theirs):
    """A pipeline does the arithmetic of one rank. Partial sums round differently."""
    if world.tp_size == 1:
        assert ours == theirs
    assert (ours.tokens, ours.reason, ours.cached) == (theirs.tokens, theirs.reason, theirs.cached)
    for our, their in zip(ours.scores + ours.logprobs, theirs.scores + theirs.logprobs, strict=True):
        assert our.logprob == pytest.approx(their.logprob, abs=1e-4)
        assert [value for _, value in our.top] == pytest.approx([value for _, value in their.top], abs=1e-4)


def test_ranks_match_one_rank_cold_and_warm(world):
    ours, theirs = Driver(world.replica, world.folder), Driver(world.one, world.folder)
    for prompt, params, cached in [
        (PROMPT, {"score_from": 1}, 0),
        (PROMPT, SEEDED, 199),
        ([*PROMPT[:77], 0, 170, 171, 255, 256, 341, 342, 511], {"score_from": 78}, 77),  # where the vocabulary is cut
        (PROMPT[:50], {"grammar": grammar_of("regex", "[0-9a-f]{9}")}, 49),
    ]:
        outcome = ours.generate(prompt, **params)
        assert outcome.cached == cached and len(outcome.tokens) == 4
        assert_matches(world, outcome, theirs.generate(prompt, **params))


def test_a_hit_gives_the_bits_of_a_miss_whatever_the_chunks(world):
    cold = Driver(world.replica).generate(PROMPT, **SEEDED)
    for hit, step_tokens in (1, 512), (64, 37), (131, 512), (200, 512):
        driver = Driver(world.replica, step_tokens=step_tokens)
        driver.generate(PROMPT[:hit], max_new_tokens=0)
        warm = driver.generate(PROMPT, **SEEDED)
        assert (warm.cached, warm) == (min(hit, 199), cold)


def test_a_crowd_under_memory_pressure_changes_no_bit_of_a_retracted_request(world):
    jobs = [(PROMPT[:130] + random_prompt(3 + i, seed=i), SEEDED | {"max_new_tokens": 30}) for i in range(1, 7)]
    driver = Driver(world.replica, capacity=256, context_length=200, step_tokens=48)
    together = driver.batch(jobs)
    assert any(step.shared_prefixes for step in driver.steps)
    assert driver.limits.steps_in_flight == world.pp_size
    retracted = next(i for i, outcome in enumerate(together) if outcome.retractions)
    assert together[retracted] == Driver(world.replica).batch([jobs[retracted]])[0]
    driver.scheduler.check()


def test_drafts_change_no_bit(world):
    assert_drafts_change_nothing(world.replica, max_new_tokens=8)


def test_a_rank_has_its_share_of_the_kv(world):
    info, whole = world.replica.info, world.one.info.kv_bytes_per_token
    assert (info.limits.capacity, info.kv_bytes_per_token) == (CAPACITY, whole)
    assert info.rank_kv_bytes_per_token == (whole // world.share,) * (world.tp_size * world.pp_size)


def test_ranks_listen_on_loopback_only(world):
    sockets = [each for rank in world.replica._processes for each in psutil.Process(rank.pid).net_connections()]
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}


def test_saved_kv_is_laid_out_as_with_one_rank(world):
    saved = []
    for runner in world.replica, world.one:
        driver = Driver(runner)
        driver.generate(PROMPT[:40], max_new_tokens=0)
        buffer = runner.mover.buffer(50)
        buffer[:] = 0
        runner.mover.save(driver.steps[0].slots, buffer[4:], np.arange(40, 0, -1, dtype=np.int32))
        saved.append(buffer.view(np.float32))
    assert saved[0][5:45].all()
    np.testing.assert_allclose(*saved, atol=1e-4)


def test_leases_and_hits_come_back_from_the_host_and_from_the_disk(world, tmp_path):
    marked = [Breakpoint(192)]

    def displace(server):
        server.settle()
        for seed in range(1, 4):
            server.ask(random_prompt(400, seed))
        server.settle()

    with running(world.folder, world.replica, host_cache_tokens=4000) as server:
        written, cold = server.ask(PROMPT, marked)
        assert written.usage.cache_creation_input_tokens == 192
        displace(server)
        read, warm = server.ask(PROMPT, marked)
        assert (read.usage.cache_read_input_tokens, warm) == (192, cold) and read.loaded_tokens["host"] >= 192
    with running(world.folder, world.replica, cache_dir=str(tmp_path)) as server:
        server.ask(PROMPT, marked)
    with running(world.folder, world.replica) as server:
        displace(server)
    with running(world.folder, world.replica, cache_dir=str(tmp_path)) as server:
        read, warm = server.ask(PROMPT, marked)
        assert (read.usage.cache_read_input_tokens, warm) == (192, cold) and read.loaded_tokens["disk"] >= 192


def test_a_failed_copy_harms_nothing_else(world):
    mover, zero = world.replica.mover, np.zeros(1, np.int32)
    with pytest.raises(EngineError, match="IndexError"):
        mover.save(zero + 10**6, mover.buffer(1), zero)
    assert Driver(world.replica).generate(PROMPT[:5]).reason == "length"


def test_an_exception_in_one_rank_ends_all_those_that_wait_for_it(world, monkeypatch):
    """This ends the replica, so it stays last."""
    replica, zero = world.replica, np.zeros(1, np.int32)
    step = Step(rows=zero, starts=zero, lengths=zero + 1, num_decodes=0, sampled=zero[:0], tokens=zero, slots=zero)
    broken = replace(step, table_writes=[TableWrite(10**6, 0, zero)])

    def broadcast(run):
        for rank, channel in reversed(list(enumerate(replica._channels))):
            channel.send(run if rank else RunStep(run.id, broken))

    monkeypatch.setattr(replica, "_broadcast", broadcast)
    with pytest.raises(EngineError, match=r"(?s)rank 0: an exception.*IndexError"):
        replica.launch(step)()
    assert [process.wait(30) for process in replica._processes] == [1] * len(replica._processes)
    assert world.front.recv(1) == b""
    with pytest.raises(EngineError):
        replica.launch(step)
