"""The simulator against naive models that keep one item for each token or block."""

import json
import sys
from itertools import combinations
from pathlib import Path
from random import Random

import pytest

from runtime import ConfigError, TraceError, simulate
from runtime.analysis.replays.block_cache import BlockCache
from runtime.cli.main import main
from tests.support.models import make_config

TRACES = Path(__file__).parents[3] / "shared" / "data" / "traces"


def random_prompts(seed, count=80, longest_tail=40):
    rng, prompts = Random(seed), [[0]]
    for _ in range(count):
        base = rng.choice(prompts[-10:])
        keep = rng.choice([len(base), len(base), rng.randrange(len(base)), 0])
        prompts.append(base[:keep] + [rng.randrange(50) for _ in range(rng.randrange(not keep, longest_tail))])
    return prompts


def naive_hit_rate(prompts, capacity, optimal=False, block=1):
    paths = [[tuple(prompt[:end]) for end in range(block, len(prompt) + 1, block)] for prompt in prompts]
    sets, cached, hits = [set(path) for path in paths], {}, 0
    for now, path in enumerate(paths):
        hits += block * sum(prefix in cached for prefix in path)
        for prefix in path:
            later = (when for when in range(now + 1, len(paths)) if prefix in sets[when])
            cached[prefix] = (-next(later, len(paths)) if optimal else now, -len(prefix))
        cached = dict(sorted(cached.items(), key=lambda item: item[1], reverse=True)[: capacity // block])
    return hits / sum(map(len, prompts))


def mooncake(*prompts, gap_s=1, output_length=5):
    return [
        {
            "timestamp": 1000 * gap_s * index,
            "input_length": 512 * len(ids),
            "output_length": output_length,
            "hash_ids": ids,
        }
        for index, ids in enumerate(prompts)
    ]


@pytest.mark.parametrize("seed", range(3))
def test_every_policy_agrees_with_its_naive_model(seed):
    prompts = random_prompts(seed)
    result = simulate(prompts, [40, 150], ["lru", "belady", "block16", "block32"])
    models = {"lru": {}, "belady": {"optimal": True}, "block16": {"block": 16}, "block32": {"block": 32}}
    for row in result.rows:
        assert row.hit_rate == naive_hit_rate(prompts, row.capacity, **models[row.policy]), row
    assert len({row.hit_rate for row in result.rows}) > 5
    assert result.ceiling == naive_hit_rate(prompts, 10**6)


@pytest.mark.parametrize("seed", range(3))
def test_no_choice_of_what_to_keep_beats_belady(seed):
    prompts, best = random_prompts(seed, 9, 3), {frozenset(): 0}
    for prompt in prompts:
        path, before, best = {tuple(prompt[: end + 1]) for end in range(len(prompt))}, best, {}
        for kept, hits in before.items():
            for choice in map(frozenset, combinations(kept | path, min(3, len(kept | path)))):
                best[choice] = max(best.get(choice, 0), hits + len(kept & path))
    assert simulate(prompts, 3, "belady").rows[0].hit_rate == max(best.values()) / sum(map(len, prompts))


@pytest.mark.skipif(not TRACES.exists(), reason="needs the public traces")
def test_the_published_hit_rates_of_a_public_trace():
    result = simulate(TRACES / "mooncake_synthetic.jsonl", "1M", "belady")
    assert (result.rows[0].hit_rate, result.ceiling) == pytest.approx((0.383, 0.651), abs=0.001)


def test_a_block_that_is_still_in_use_is_not_evicted():
    cache = BlockCache(2)
    assert (cache.acquire("ab"), cache.acquire("acd")) == (0, 1)
    cache.release("acd")
    assert [name in cache for name in "abcd"] == [True, True, False, False]


def test_a_partial_block_counts_at_its_true_size_and_other_block_sizes_are_inferred():
    records = [{"input_length": n, "hash_ids": ids} for n, ids in [(40, [1, 2, 3]), (40, [1, 2, 3]), (48, [1, 2, 3])]]
    assert simulate(records, 1000).rows[0].hit_rate == (40 + 32) / 128


@pytest.mark.parametrize(("gap_s", "five_minutes"), [(299, 1.25 + 0.1 + 0.1), (301, 3 * 1.25)])
def test_the_bill_depends_on_whether_the_prompt_returns_within_the_ttl(gap_s, five_minutes):
    small, large = simulate(mooncake(*[[1, 2, 3, 4]] * 3, gap_s=gap_s), [4000, 5000], bills=True).rows
    assert large.bill == pytest.approx({"none": 1, "5m": five_minutes / 3, "1h": (2 + 0.1 + 0.1) / 3})
    assert small.bill == {"none": 1, "5m": 1, "1h": 1}  # half of it holds no lease


def test_a_shared_prefix_gets_a_marker_of_its_own():
    (row,) = simulate(mooncake([1, 2, 3], [1, 2, 4]), "1M", bills=True).rows
    assert row.bill["5m"] == pytest.approx((4 * 1.25 + 2 * 0.1) / 6)


def test_timed_waits_are_those_of_the_cost_model():
    (row,) = simulate(mooncake([1, 2], [1, 2], [1, 2], gap_s=10), 5000, timed=True, step_ms=10, tokens_per_s=1024).rows
    assert row.hit_rate == 2 * 1023 / 3072
    assert row.timing.ttft_p50_s == pytest.approx(0.01 + 1 / 1024)
    assert row.timing.ttft_p99_s == pytest.approx(1.01, abs=0.03)


def test_timed_outputs_take_memory():
    def hit_rate(output_length):
        return (
            simulate(mooncake([1], [2], [1], gap_s=60, output_length=output_length), 1100, timed=True).rows[0].hit_rate
        )

    assert (hit_rate(1), hit_rate(500)) == (511 / 1536, (1100 - 512 - 499) / 1536)


def test_timed_leases_and_tiers_keep_what_the_device_would_evict():
    trace = mooncake([1, 2], *[[n] for n in range(10, 20)], [1, 2])
    plain, leased, tiered = (
        simulate(trace, 2600, timed=True, **options).rows[0]
        for options in ({}, {"markers": "5m"}, {"host_cache_tokens": 10**5})
    )
    assert (plain.hit_rate, plain.timing.cost) == (0, 1)
    assert leased.hit_rate == 1023 / 7168 and leased.timing.cost == pytest.approx((2 * 1.25 + 10 + 0.2) / 14)
    assert tiered.hit_rate == tiered.timing.tier_hit_rates["host"] == 1023 / 7168


def test_timed_counts_a_prompt_that_can_never_fit_as_refused():
    rows = simulate(mooncake([1], [2, 3, 4], [1]), 1200, "all", timed=True).rows
    assert [(row.policy, row.timing.refused) for row in rows] == [("lru", 1), ("adaptive", 1)]


def test_capacities_are_read_as_people_write_them(tmp_path):
    make_config(tmp_path, num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=2, head_dim=64)
    result = simulate([[1, 2]], [1000, "2k", "1.5M", "3,000,000", "4e6", 5e6, "0.5GB"], model=str(tmp_path))
    assert [row.capacity for row in result.rows[:6]] == [1000, 2000, 1_500_000, 3_000_000, 4_000_000, 5_000_000]
    token_bytes = 3 * 2 * 2 * 64 * 2  # layers, K and V, heads, their size, bytes
    assert result.rows[0].capacity_gb == 1000 * token_bytes / 1e9
    assert result.rows[-1].capacity == round(0.5e9 / token_bytes)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"capacity": 0}, ConfigError, "between 1 and"),
        ({"capacity": "1,5M"}, ConfigError, "must be tokens"),
        ({"capacity": "40GB"}, ConfigError, "needs --model"),
        ({"capacity": []}, ConfigError, "at least one"),
        ({"policy": "lfu"}, ConfigError, "lru, adaptive, belady"),
        ({"policy": "belady", "timed": True}, ConfigError, "with --timed"),
        ({"host_cache_tokens": 5}, ConfigError, "--host-cache-tokens has an effect only with --timed"),
        ({"load": 0, "timed": True}, ConfigError, "--load must be a positive"),
        ({"bills": True}, TraceError, "need times"),
    ],
)
def test_a_wrong_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        simulate([[1, 2]], **{"capacity": 10} | options)


def test_the_command_prints_json_or_a_table_and_saves_a_plot(tmp_path, monkeypatch, capsys):
    trace = tmp_path / "trace.jsonl"
    trace.write_text("\n".join(map(json.dumps, mooncake([1], [2], [1], [2]))))

    def command(*args):
        monkeypatch.setattr(sys, "argv", ["radixserve", "simulate", str(trace), "--capacity", "512", "1024", *args])
        main()
        return capsys.readouterr().out

    assert json.loads(command("--json")) == [
        {"capacity": 512, "policy": "lru", "hit_rate": 0},
        {"capacity": 1024, "policy": "lru", "hit_rate": 0.5},
    ]
    lines = [line.split() for line in command("--policy", "lru", "belady", "--plot", f"{trace}.svg").splitlines()]
    assert ["capacity", "lru", "belady"] in lines and ["512", "0.0%", "25.0%"] in lines
    assert "belady" in Path(f"{trace}.svg").read_text()


def test_a_model_with_checkpoints_hits_only_where_there_is_one(hybrid_config):
    questions = [[*range(300), *[1000 + number] * 100] for number in range(4)]
    policies = ["auto", "lru", "free-lru", "grid128", "block128"]
    rows = simulate(questions, "1M", policies, model=hybrid_config).rows
    hits = {row.policy: round(row.hit_rate * 1600) for row in rows}
    assert hits == {"adaptive": 2 * 300, "lru": 2 * 300, "free-lru": 3 * 300, "grid128": 3 * 256, "block128": 3 * 256}
    with pytest.raises(ConfigError, match="for a model with checkpoints, not 'belady'"):
        simulate(questions, "1M", "belady", model=hybrid_config)


def test_checkpoints_take_room_in_every_kind_of_replay(hybrid_config):
    turns = [{"timestamp": 10_000 * n, "input_length": 2048 + n, "hash_ids": [1, 2, 3, 4, 5 + n]} for n in (1, 2)]
    for capacity, expected in (2048, 0), (2100, 2048):
        (row,) = simulate(turns, capacity, model=hybrid_config).rows
        assert round(row.hit_rate * 4099) == expected
    (row,) = simulate(turns, 10_000, timed=True, bills=True, markers="5m", model=hybrid_config).rows
    assert round(row.hit_rate * 4099) == 2048
    assert [row.timing.cost, row.bill["5m"]] == pytest.approx([(1.35 * 2048 + 3) / 4099] * 2)


def test_a_window_model_hits_anywhere_while_memory_is_free_and_else_only_at_checkpoints(window_config):
    questions = [[*range(300), *[1000 + number] * 100] for number in range(4)]
    rows = simulate(questions, ["1M", 800], "lru", model=window_config).rows
    assert [round(row.hit_rate * 1600) for row in rows] == [3 * 300, 2 * 300]


def test_windows_take_room_in_every_kind_of_replay(window_config):
    turns = [{"timestamp": 10_000 * n, "input_length": 2048 + n, "hash_ids": [1, 2, 3, 4, 5 + n]} for n in (1, 2)]
    rows = simulate(turns, [2048 + 191, 2048 + 192], ["auto", "block512"], model=window_config).rows
    assert [round(row.hit_rate * 4099) for row in rows] == [0, 1536, 2048, 1536]
    (row,) = simulate(turns, 10_000, timed=True, bills=True, markers="5m", model=window_config).rows
    assert round(row.hit_rate * 4099) == 2048
    assert [row.timing.cost, row.bill["5m"]] == pytest.approx([(1.35 * 2048 + 3) / 4099] * 2)
