"""What needs no ranks: who holds what, which sizes are refused, and how the scheduler fills a pipeline."""

import json
import socket
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from radix_kernels.interface import AttentionLayer
from runtime.config import Config
from runtime.errors import ConfigError
from runtime.model.config import ModelConfig
from runtime.model.layers.attention import LoadedAttention
from runtime.model.loader import TensorLoader
from runtime.model.place import Place
from runtime.model.weights.safetensors import StoredWeights
from runtime.parallel import torchrun
from runtime.parallel.coordinator import Coordinator
from runtime.parallel.layout import check_layout
from runtime.parallel.rank import rank_device
from runtime.scheduling.step import PENDING
from runtime.storage.fingerprint import fingerprint
from tests.support.fake_runner import FakeRunner
from tests.support.families import CASES, GEMMA4_SMALL, WINDOW
from tests.support.harness import Harness
from tests.support.models import make_config

SMOL = {"num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536, "num_hidden_layers": 30}


@pytest.mark.parametrize(
    ("shape", "flags", "message"),
    [
        (SMOL, {"tp_size": 2}, r"--tp-size 2 does not divide this model \(9 attention heads.*use one of 1, 3$"),
        (SMOL, {"tp_size": 9}, "width 1536.*use one of 1, 3$"),
        (SMOL, {"pp_size": 4}, "--pp-size 4 does not divide this model's 30 layers; use one of 1, 2, 3, 5, 6, 10, 15"),
        ({"num_attention_heads": 12, "num_key_value_heads": 3}, {"tp_size": 2}, "3 KV heads.*use one of 1$"),
        ({}, {"tp_size": 8}, "use one of 1, 2, 4$"),
        ({}, {"pp_size": 2, "context_length": 9000}, "exceeds the model's 8192"),
    ],
)
def test_sizes_that_cannot_work_are_refused_before_a_rank_starts(tmp_path, monkeypatch, shape, flags, message):
    make_config(tmp_path, **shape)
    monkeypatch.delattr(Coordinator, "_spawn")
    with socket.socket() as front, pytest.raises(ConfigError, match=message):
        Coordinator(Config(**flags), tmp_path, front)


@pytest.mark.parametrize("flag", ["tp_size", "pp_size"])
def test_a_size_of_zero_is_refused(flag):
    with pytest.raises(ConfigError, match="at least 1"):
        Config(**{flag: 0})


@pytest.mark.parametrize(("tp_size", "pp_size"), [(2, 1), (8, 4), (16, 1), (32, 2)])
def test_every_head_has_one_owner_who_also_holds_its_kv(tmp_path, tp_size, pp_size):
    make_config(tmp_path, num_attention_heads=32, num_key_value_heads=8, num_hidden_layers=4)
    model = ModelConfig.load(tmp_path)
    check_layout(Config(tp_size=tp_size, pp_size=pp_size), model)
    owners = Counter()
    for rank in range(tp_size * pp_size):
        place = Place(tp_size, pp_size, rank)
        owners.update((layer, head) for layer in place.layers(4) for head in place.share(32))
        assert set(place.share(8)) == {head // 4 for head in place.share(32)}
    assert owners == {(layer, head): 1 for layer in range(4) for head in range(32)}


def test_a_rank_keeps_only_its_share_of_the_weights(tiny_model):
    class Scales:
        device, activation_dtype, num_bytes = torch.device("cpu"), torch.float32, 0

        def pack(self, weight, bias=None):
            self.num_bytes += weight.untyped_storage().nbytes()

        def pack_gated(self, gate, up, biases, activation):
            self.pack(gate)
            self.pack(up)

    model = ModelConfig.load(tiny_model)
    for rank in range(4):
        place, scales = Place(2, 2, rank), Scales()
        model.decoder.load(TensorLoader(StoredWeights(tiny_model, model.decoder), "bfloat16", scales, place))
        assert scales.num_bytes == 2 * (model.num_parameters - 5 * 128) // 4  # all but the five norms, in quarters
        assert (
            sum(weight.num_values for weight in model.decoder.weights(place))
            == scales.num_bytes // 2 + (2 + place.is_last) * 128
        )


def test_ranks_take_consecutive_cards_and_need_one_each(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert [rank_device(name, 1, 2) for name in ("auto", "cuda:2", "cpu")] == ["cuda:1", "cuda:3", "cpu"]
    with pytest.raises(ConfigError, match="need 5 cards, but this machine has 4"):
        rank_device("cuda:3", 0, 2)
    for name in "mps", "cuda:x":
        with pytest.raises(ConfigError, match="need --device cpu or cuda"):
            rank_device(name, 0, 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "torchrun started 2 processes, but .* make 1"),
        ({"tp_size": 2, "dp_size": 2}, "--dp-size"),
        ({"tp_size": 2, "cache_dir": "kv"}, "KV never crosses the network"),
        ({"pp_size": 2, "host_cache_tokens": 100}, "KV never crosses the network"),
    ],
)
def test_flags_that_do_not_suit_torchrun_are_refused(monkeypatch, flags, message):
    for name, value in {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2", "RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message):
        torchrun.adopt(Config(**flags))
    assert not torchrun.is_adopted()


def test_stored_kv_serves_any_pipeline_but_only_the_same_split_of_the_sums():
    one, piped, split = (
        fingerprint("weights", Config(**flags), FakeRunner().info) for flags in ({}, {"pp_size": 2}, {"tp_size": 2})
    )
    assert one == piped != split


def test_stored_checkpoints_serve_only_the_same_pipeline():
    dense = FakeRunner().info
    hybrid = replace(dense, limits=replace(dense.limits, checkpoint_slots=5))
    assert fingerprint("weights", Config(), hybrid) != fingerprint("weights", Config(pp_size=2), hybrid)


def test_recurrent_heads_limit_the_split(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CASES["qwen3_5_text-yarn"].config))
    with pytest.raises(ConfigError, match=r"6 recurrent value heads.*use one of 1, 2$"):
        check_layout(Config(tp_size=4), ModelConfig.load(tmp_path))


def test_a_stage_gets_spare_planes_only_if_its_share_of_a_state_needs_them(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CASES["qwen3_next"].config | {"num_hidden_layers": 12}))
    layout = ModelConfig.load(tmp_path).pool_layout("float16")

    def planes(pp_size):
        return [layout.num_planes(Place(1, pp_size, rank)) for rank in range(pp_size)]

    # A full layer has 4 planes, which hold the state of 3 recurrent ones.
    assert [planes(pp_size) for pp_size in (1, 3, 2, 4)] == [[12], [4, 4, 4], [7, 8], [4, 4, 4, 4]]


def test_layers_that_share_kv_stay_in_one_stage(tmp_path):
    kinds = (["sliding_attention"] * 4 + ["full_attention"]) * 7  # as in Gemma 4 E2B
    keys = {"num_hidden_layers": 35, "layer_types": kinds, "num_kv_shared_layers": 20}
    (tmp_path / "config.json").write_text(json.dumps(GEMMA4_SMALL.config | keys))
    model = ModelConfig.load(tmp_path)
    check_layout(Config(pp_size=3), model)
    assert [model.decoder.layers_at(Place(1, 3, rank)) for rank in range(3)] == [range(6), range(6, 13), range(13, 35)]
    with pytest.raises(ConfigError, match=r"from number 13 on share KV.*use at most 14$"):
        check_layout(Config(pp_size=15), model)


@pytest.mark.parametrize(("tp_size", "pp_size"), [(1, 1), (1, 2), (2, 1), (4, 2)])
@pytest.mark.parametrize("name", ["gemma3", "gemma4-moe", "gemma4-small", "gpt_oss", "phi3-window"])
@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_no_two_heads_of_a_rank_share_memory_and_all_fit_into_a_tokens_slots(tmp_path, name, tp_size, pp_size, dtype):
    (tmp_path / "config.json").write_text(json.dumps(CASES[name].config))
    model = ModelConfig.load(tmp_path)
    layout = model.pool_layout(dtype)
    window_slots = layout.checkpoint_slots // model.window
    for rank in range(tp_size * pp_size):
        place = Place(tp_size, pp_size, rank)
        shape = layout.num_planes(place), 1 + window_slots, layout.cell.size
        uses = torch.zeros(shape, dtype=getattr(torch, dtype))  # of one token's slots
        for index, extent in zip(model.decoder.layers_at(place), layout.extents(place), strict=True):
            spec = model.decoder.blocks[index].mixer
            loaded = SimpleNamespace(layer=AttentionLayer(heads=spec.heads_at(place)))
            layer, pool = LoadedAttention.memory(loaded, uses, *extent)
            for head in range(layer.heads.num_kv if spec.reads_layer is None else 0):
                slot, unit = -1, head
                if layer.first_head is not None:
                    slot, unit = divmod(layer.first_head + head, pool.shape[1])
                pool[:, unit, 1 + slot] += 1
                if layer.scales is not None:
                    layer.scales.view(torch.int32)[:, unit, 1 + slot] += 0x01010101
        assert uses.max() == 1


def test_ranks_find_their_heads_in_a_dense_row_whose_layers_differ(tmp_path):
    """Three layers have two small heads, in a cell each. The last has one large head, in two cells."""
    (tmp_path / "config.json").write_text(json.dumps(CASES["gemma4_text"].config))
    layout = ModelConfig.load(tmp_path).for_context(WINDOW).pool_layout("float16")
    planes = [[plane for run in layout.planes_among_all(Place(2, 2, rank)) for plane in run] for rank in range(4)]
    assert planes == [[0, 2], [1, 3], [4, 6, 7], [5, 6, 7]]


@pytest.mark.parametrize(("num_runs", "num_stages"), [(8, 2), (9, 3), (7, 3), (2, 4)])
def test_a_pipeline_holds_a_micro_batch_in_every_stage_and_each_run_gets_its_turn(num_runs, num_stages):
    harness = Harness(max_rows=16, step_tokens=64, steps_in_flight=num_stages, pipelined=True)
    outcomes = [harness.submit([i, 1, 2], 20) for i in range(num_runs)]  # prefilled by one step, so all start as one
    harness.step(2)
    for _ in range(5 * num_stages):
        while harness.launch():
            pass
        steps = [step for step, _ in harness.in_flight]
        assert len(steps) == min(num_runs, num_stages)
        assert sorted(row for step in steps for row in step.rows) == list(range(num_runs))
        assert all(PENDING not in step.tokens for step in steps)
        harness.complete()
    lengths = [len(outcome.output) for outcome in outcomes]
    assert max(lengths) - min(lengths) <= 1
    harness.drain()


def test_the_chunks_of_one_prompt_follow_each_other_through_the_pipeline():
    harness = Harness(step_tokens=16, steps_in_flight=3, pipelined=True)
    harness.submit(range(100), 2)
    while harness.launch():
        pass
    assert [int(step.starts[0]) for step, _ in harness.in_flight] == [0, 16, 32]
    harness.drain()
