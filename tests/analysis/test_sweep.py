"""With no capacity, `simulate` finds the one that gives 95% of the possible hits."""

import json
import sys

import pytest

from runtime import simulate
from runtime.analysis.replays.cache_only import radix_hits
from runtime.analysis.replays.lru_curve import LruCurve
from runtime.analysis.traces.sources import read_source
from runtime.analysis.traces.trace import Trace
from runtime.cli.main import main
from tests.analysis.test_simulate import mooncake, random_prompts
from tests.support.models import make_config


@pytest.mark.parametrize("seed", range(3))
def test_the_curve_from_one_pass_is_that_of_the_real_cache(seed):
    trace = Trace(read_source(random_prompts(seed), None))
    curve = LruCurve(trace)
    for capacity in 1, 7, 33, 100, 250, 10_000:
        assert curve.hits(capacity) == sum(radix_hits(trace, capacity, "lru"))


@pytest.mark.parametrize(
    "kind", ["lru", "belady", "block16", pytest.param("checkpoints", marks=pytest.mark.slow), "timed"]
)
def test_the_suggested_capacity_is_enough_and_two_percent_less_is_not(kind, hybrid_config):
    prompts = random_prompts(0, 40, 200)
    options = {"checkpoints": {"model": hybrid_config}, "timed": {"timed": True}}.get(kind, {"policy": kind})
    if kind == "timed":
        prompts = mooncake(*[[turn % 7, 7 + turn % 11] for turn in range(40)])
    result = simulate(prompts, **options)
    capacity = result.suggested.capacity
    less, enough, unlimited = simulate(prompts, [capacity * 0.98, capacity, "1M"], **options).rows
    assert less.hit_rate < 0.95 * unlimited.hit_rate <= enough.hit_rate == result.suggested.hit_rate
    assert result.ceiling == unlimited.hit_rate
    assert result.rows[0].capacity < capacity < result.rows[-1].capacity


def test_traffic_that_never_repeats_gets_no_advice():
    result = simulate([[1, 2], [3, 4]])
    assert result.suggested is None and "No capacity gives a hit" in repr(result)


def test_the_command_says_it_in_a_sentence_and_keeps_its_json_a_list(tmp_path, monkeypatch, capsys):
    make_config(tmp_path, num_hidden_layers=32, num_attention_heads=8, num_key_value_heads=8, head_dim=128)
    (trace := tmp_path / "trace").write_text("\n".join(map(json.dumps, mooncake(*[[n % 10] for n in range(30)]))))
    monkeypatch.setattr(sys, "argv", ["radixserve", "simulate", str(trace), "--model", str(tmp_path)])
    main()
    # Nine other prompts and 95% of its own are 5,095 tokens, of 128 KiB each.
    sentence = "0.668 GB (5,100 tokens) give 95% of the possible hits"
    assert sentence in capsys.readouterr().out
    sys.argv.append("--json")
    main()
    out, err = capsys.readouterr()
    assert sentence in err and [row["capacity"] for row in json.loads(out) if row.get("suggested")] == [5100]
    assert {"capacity", "policy", "hit_rate"} < json.loads(out)[0].keys()
