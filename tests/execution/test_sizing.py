"""The pool, the context and the threads follow the machine, containers included."""

import os
from types import SimpleNamespace

import psutil
import pytest

from runtime.config import Config
from runtime.errors import ConfigError
from runtime.execution.machine import Memory, host_memory, usable_cores
from runtime.execution.sizing import check_sizes, choose_limits

GB = 10**9


def choose(
    free_gb, total_gb=None, on_gpu=False, model_context=32_768, working_gb=0, checkpoint_slots=0, window=0, **flags
):
    """For a model of 10 GB with 100 kB of KV per token: a gigabyte holds 10,000 tokens."""
    memory = Memory(int((total_gb or free_gb + 10) * GB), int(free_gb * GB))
    config = Config(**flags)
    check_sizes(config)
    return choose_limits(
        config,
        on_gpu=on_gpu,
        memory=memory,
        weight_bytes=10 * GB,
        token_bytes=100_000,
        model_context=model_context,
        checkpoint_slots=checkpoint_slots,
        window=window,
        working_bytes=working_gb * GB,
    )


def limits(*args, **keywords):
    chosen = choose(*args, **keywords)
    return chosen.capacity, chosen.context_length


def test_the_host_pool_takes_eight_contexts_however_much_is_free():
    assert limits(500) == (8 * 32_768, 32_768)
    assert limits(500, context_length=1024) == (65_536, 1024)


def test_on_a_laptop_the_pool_takes_half_of_what_is_free_and_the_context_shrinks_to_fit_twice():
    assert limits(20) == (100_000, 32_768)
    assert limits(4) == (20_000, 10_000)


def test_local_replicas_divide_the_hosts_share():
    assert limits(4, dp_size=2) == (10_000, 5_000)
    assert limits(4, dp_size=2, ray_address="auto") == limits(4)


def test_an_explicit_context_is_capped_by_the_pool():
    assert limits(4, context_length=15_000) == (20_000, 15_000)
    assert limits(4, context_length=30_000) == (20_000, 20_000)
    assert limits(4, max_total_tokens=64) == (64, 32)


def test_a_card_is_filled_to_the_fraction_and_keeps_room_when_others_use_it():
    assert limits(70, on_gpu=True, mem_fraction_static=0.5)[0] == 300_000
    alone, shared = limits(70, on_gpu=True)[0], limits(30, total_gb=80, on_gpu=True)[0]
    assert 550_000 < alone < 650_000
    assert 150_000 < shared < 250_000


def test_the_pool_leaves_what_the_largest_step_needs():
    assert limits(70, on_gpu=True, working_gb=2) == limits(70, on_gpu=True)
    assert limits(70, on_gpu=True, working_gb=20)[0] == 500_000
    assert limits(70, on_gpu=True, working_gb=2, mem_fraction_static=1)[0] == 680_000
    with pytest.raises(ConfigError, match="at most 680000 tokens"):
        limits(70, on_gpu=True, working_gb=2, max_total_tokens=690_000)


def test_the_host_pool_has_room_for_three_states_for_each_running_request_beside_its_tokens():
    chosen = choose(500, checkpoint_slots=1600, context_length=1024)
    assert (chosen.capacity, chosen.max_rows) == (65_536 + 64 * 3 * 1600, 64)


def test_the_default_context_shrinks_until_two_sequences_fit_with_their_states():
    assert limits(4, checkpoint_slots=1000) == (20_000, 7_000)
    assert limits(4, checkpoint_slots=1000, context_length=30_000) == (20_000, 17_000)


@pytest.mark.parametrize("context_length", [None, 50, 5000])
def test_the_longest_sequence_always_fits_and_a_larger_pool_never_shortens_it(context_length):
    contexts = []
    for capacity in range(302, 1200):
        chosen = choose(4, checkpoint_slots=100, max_total_tokens=capacity, context_length=context_length)
        assert chosen.longest_sequence_slots <= capacity and chosen.max_rows >= 1
        contexts.append(chosen.context_length)
    assert contexts == sorted(contexts) and contexts[0] == 2


def test_the_number_of_running_requests_follows_from_the_memory_for_their_states():
    assert choose(4).max_rows == 64
    assert choose(4, checkpoint_slots=1000).max_rows == 6
    assert [choose(4, checkpoint_slots=1000, max_running_requests=most).max_rows for most in (2, 15, 99)] == [2, 15, 20]


def test_a_window_does_not_limit_the_running_requests_as_short_ones_do_not_fill_it():
    chosen = choose(4, checkpoint_slots=1000, window=100)
    assert (chosen.max_rows, chosen.window_slots) == (64, 10)
    assert chosen.longest_sequence_slots <= chosen.capacity // 2


def test_the_pool_leaves_room_for_the_table_of_window_slots():
    # 10,000 rows of 10 slots for each of 768 positions take 0.31 GB.
    with pytest.raises(ConfigError, match=r"only 3\.69 GB is free"):
        choose(4, checkpoint_slots=1000, window=100, max_running_requests=10_000, max_total_tokens=39_000)


@pytest.mark.parametrize(
    ("free_gb", "flags", "message"),
    [
        (0.05, {}, "too little memory"),
        (0.6, {"checkpoint_slots": 1000}, "too little memory.*under 3512 tokens"),
        (8, {"checkpoint_slots": 1000, "max_total_tokens": 3001}, "no room for a request.*at least 3002"),
        (8, {"checkpoint_slots": 1000, "window": 100, "max_total_tokens": 3001}, "windows.*or --context-length 100,"),
        (70, {"mem_fraction_static": 0.1}, "raise --mem-fraction-static"),
        (1, {"max_total_tokens": 20_000}, "needs 2.00 GB, but only 1.00 GB is free; at most 10000 tokens"),
        (8, {"max_total_tokens": 0}, "--max-total-tokens must be at least"),
        (8, {"chunked_prefill_size": 0}, "--chunked-prefill-size must be at least"),
        (8, {"mem_fraction_static": 1.5}, "at most 1"),
    ],
)
def test_sizes_that_cannot_work_are_refused_with_the_fix(free_gb, flags, message):
    with pytest.raises(ConfigError, match=message):
        limits(free_gb, **flags)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes files under the root of a machine with 64 GB and 8 cores of two threads, and returns that root."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GB, available=50 * GB))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    siblings = {
        f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 8},{i % 8 + 8}" for i in range(16)
    }

    def write(files):
        for name, content in (siblings | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return tmp_path

    return write


def test_without_limits_the_machine_counts_with_its_physical_cores(machine, monkeypatch):
    root = machine(
        {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max", "sys/fs/cgroup/cpu.max": "max 100000"}
    )
    assert (host_memory(root), usable_cores(root)) == ((64 * GB, 50 * GB), 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 8, 1})
    assert usable_cores(root) == 2


def test_the_limits_of_an_ancestor_cgroup_apply_and_cached_files_count_as_free(machine):
    root = machine(
        {
            "proc/self/cgroup": "0::/pod/server",
            "sys/fs/cgroup/pod/server/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": 4 * GB,
            "sys/fs/cgroup/pod/memory.current": 3 * GB,
            "sys/fs/cgroup/pod/memory.stat": f"anon {GB}\nactive_file {GB}\ninactive_file {GB}",
            "sys/fs/cgroup/pod/cpu.max": "250000 100000",
        }
    )
    assert (host_memory(root), usable_cores(root)) == ((4 * GB, 3 * GB), 2)


def test_version_1_cgroups_count_even_where_a_container_sees_its_own_as_the_root(machine):
    root = machine(
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 2 * GB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": GB,
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 50_000,
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100_000,
        }
    )
    assert (host_memory(root), usable_cores(root)) == ((2 * GB, GB), 1)


@pytest.mark.parametrize(("block", "step_tokens"), [(0, 16), (8, 16), (258, 262)])
def test_a_step_holds_a_whole_image_beside_the_decodes(block, step_tokens):
    config = Config(chunked_prefill_size=16, max_running_requests=4)
    sizes = {"memory": Memory(GB, GB), "weight_bytes": 0, "token_bytes": 1000, "model_context": 4096}
    chosen = choose_limits(config, on_gpu=False, image_block_tokens=block, **sizes)
    assert (chosen.image_block_tokens, chosen.step_tokens) == (block, step_tokens)
