"""`radixserve inspect`: its verdicts, and that its sizes are those of a server that really starts."""

import json
import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from runtime.cli.inspect import main
from runtime.config import Config
from runtime.errors import ConfigError
from runtime.execution import placement
from runtime.execution.loading import load_runner
from runtime.execution.machine import Memory
from runtime.model.config import ModelConfig
from tests.support.families import CASES, write_case
from tests.support.models import make_checkpoint, make_config
from tests.support.vision import write_vision_case

REAL_CONFIGS = Path(__file__).parents[3] / "shared/data/models/configs"

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
}


@pytest.fixture
def inspect(capsys):
    def run(folder, *flags):
        main([str(folder), "--json", *flags])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    "flags", [{}, {"kv_cache_dtype": "float32", "context_length": 300}, {"max_total_tokens": 1000, "dtype": "float16"}]
)
def test_the_sizes_are_those_of_a_real_start(tmp_path, inspect, monkeypatch, flags):
    make_checkpoint(tmp_path, "qwen2", dtype="float32")
    make_config(tmp_path, "qwen2", dtype="bfloat16")  # wrongly, so the tensors must be asked
    monkeypatch.setattr(placement, "host_memory", lambda: Memory(10**10, 10**10))
    args = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    report = inspect(tmp_path, "--device", "cpu", *args)
    info = load_runner(Config(device="cpu", **flags), tmp_path).info
    assert (report["supported"], report["reason"], report["fits"], report["checkpoint_bytes"]) == (True, None, True, 0)
    assert (report["dtype"], report["kv_bytes_per_token"]) == (info.dtype, info.kv_bytes_per_token)
    assert (report["pool_tokens"], report["context_length"]) == (info.limits.capacity, info.limits.context_length)
    stored_bytes = sum(tensor.nbytes for tensor in load_file(tmp_path / "model.safetensors").values())
    assert report["weight_bytes"] == stored_bytes // (2 if "dtype" in flags else 1)


def test_a_checkpoints_cost_and_the_running_requests_are_those_of_a_real_start(tmp_path, inspect, capsys):
    write_case(tmp_path, CASES["qwen3_next"])
    report = inspect(tmp_path, "--device", "cpu", "--max-total-tokens", "1000")
    info = load_runner(Config(device="cpu", attention_backend="torch", max_total_tokens=1000), tmp_path).info
    # Three layers, each with 4 float32 matrices of 16 x 32 and 3 inputs of 192 channels: 54.75 tokens of 512 bytes.
    assert (report["kv_bytes_per_token"], report["checkpoint_tokens"], report["checkpoint_bytes"]) == (512, 55, 28_160)
    assert (info.limits.checkpoint_slots, info.checkpoint_bytes) == (55, 28_160)
    assert (report["context_length"], report["max_running_requests"]) == (
        info.limits.context_length,
        info.limits.max_rows,
    )

    main([str(tmp_path), "--device", "cpu", "--max-total-tokens", "1000"])
    printed = capsys.readouterr().out
    assert "28,160 bytes, or 55 tokens" in printed and "running  at most 6 requests" in printed
    too_small = inspect(tmp_path, "--device", "cpu", "--max-total-tokens", "100")
    assert too_small["supported"] and "no room for a request" in too_small["shortfall"]


def test_a_config_alone_is_enough_to_plan_for_another_machine(tmp_path, inspect):
    make_config(tmp_path, **LLAMA_8B)
    report = inspect(tmp_path, "--device", "cuda", "--memory-gb", "80")
    assert (report["num_parameters"], report["kv_bytes_per_token"]) == (8_030_261_248, 131_072)  # as published
    assert report["pool_tokens"] == (int(0.88 * 80e9) - 2 * 8_030_261_248) // 131_072
    assert report["context_length"] == 131_072

    small = inspect(tmp_path, "--device", "cuda", "--memory-gb", "12")
    assert (small["supported"], small["fits"], small["pool_tokens"]) == (True, False, None)
    assert "the weights need 16.06 GB" in small["shortfall"]
    assert inspect(tmp_path, "--device", "cuda", "--memory-gb", "12", "--tp-size", "2")["fits"]
    assert not inspect(tmp_path, "--device", "cpu", "--memory-gb", "12", "--tp-size", "2")["fits"]

    replicas = ["--device", "cpu", "--memory-gb", "80", "--dp-size", "4"]
    assert inspect(tmp_path, *replicas)["pool_bytes"] == pytest.approx((80e9 - 4 * 16.06e9) / 2 / 4, rel=0.001)
    assert "the replicas need" in inspect(tmp_path, *replicas, "--max-total-tokens", "100000")["shortfall"]

    given = inspect(tmp_path, "--device", "cpu", "--memory-gb", "1", "--max-total-tokens", "50000")
    assert (given["fits"], given["pool_bytes"], given["context_length"]) == (False, 50_000 * 131_072, 25_000)


@pytest.mark.parametrize(
    ("keys", "flags", "reason"),
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, [], "Gemma2ForCausalLM"),
        ({"clip_qkv": 8}, [], "clip_qkv"),
        ({}, ["--device", "cuda", "--memory-gb", "9", "--attention-backend", "numba"], "runs on the CPU"),
        ({}, ["--tp-size", "3"], "use one of 1, 2, 4"),
        ({}, ["--context-length", "9000"], "8192 positions"),
    ],
)
def test_what_does_not_run_gets_the_servers_reason(tmp_path, inspect, keys, flags, reason):
    make_config(tmp_path, **keys)
    report = inspect(tmp_path, *flags)
    assert report["supported"] is False
    assert reason in report["reason"]


@pytest.mark.parametrize("flag", ["--template-date=tomorrow", "--lookback-blocks=0"])
def test_a_flag_about_prompts_is_refused_as_by_a_server(tiny_model, inspect, flag):
    assert flag.partition("=")[0] in inspect(tiny_model, flag)["reason"]


def test_weights_that_are_there_are_checked_against_the_config(tmp_path, inspect):
    make_checkpoint(tmp_path, attention_bias=True)
    make_config(tmp_path)
    assert "holds the tensor model.layers.0.self_attn.k_proj.bias" in inspect(tmp_path)["reason"]
    make_config(tmp_path, attention_bias=True, intermediate_size=64)
    assert "has the shape (256, 128)" in inspect(tmp_path, "--dtype", "float32")["reason"]
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    assert "only safetensors" in inspect(tmp_path)["reason"]


@pytest.mark.parametrize(
    ("context_length", "window", "token_bytes", "checkpoint_bytes"), [(65, 64, 512, 2 * 64 * 512), (64, 0, 3 * 512, 0)]
)
def test_a_window_counts_only_if_it_can_slide(tmp_path, inspect, context_length, window, token_bytes, checkpoint_bytes):
    """Each of the three layers has 512 bytes of KV for a token, and all of them slide."""
    make_config(tmp_path, "mistral", sliding_window=64, num_hidden_layers=3)
    report = inspect(tmp_path, "--device", "cpu", "--context-length", str(context_length))
    config = Config(device="cpu", load_format="dummy", attention_backend="torch", context_length=context_length)
    info = load_runner(config, tmp_path).info
    expected = window, token_bytes, checkpoint_bytes
    assert (report["window"], report["kv_bytes_per_token"], report["checkpoint_bytes"]) == expected
    assert (info.limits.window, info.kv_bytes_per_token, info.checkpoint_bytes) == expected
    assert report["pool_tokens"] == info.limits.capacity


@pytest.mark.slow
def test_it_says_whether_a_model_sees_images_and_why_not(tmp_path, inspect, capsys):
    folder = write_vision_case(tmp_path / "sees", "gemma3")
    report = inspect(folder, "--device", "cpu", "--max-total-tokens", "2000")
    limits = load_runner(Config(device="cpu", attention_backend="torch", max_total_tokens=2000), folder).info.limits
    assert (report["sees_images"], report["blindness"], report["context_length"]) == (True, None, limits.context_length)

    report = inspect(folder, "--language-model-only")
    assert report["sees_images"] is False and "--language-model-only" in report["blindness"]
    (folder / "preprocessor_config.json").unlink()
    main([str(folder)])
    assert re.search(r"images +no: .*preprocessor_config\.json", capsys.readouterr().out)
    assert inspect(write_case(tmp_path / "text", CASES["llama"]))["blindness"] == "the model reads only text"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smolvlm", "qwen3_5", "gemma3", "gemma4", "gemma4_unified"])
def test_the_image_encoders_weights_are_counted(tmp_path, inspect, name):
    folder = write_vision_case(tmp_path, name)
    stored = {key: tensor for path in folder.glob("*.safetensors") for key, tensor in load_file(path).items()}
    num_in_tower = sum(tensor.numel() for key, tensor in stored.items() if re.search("vis|connector|projector", key))
    flags = "--device", "cuda", "--dtype", "bfloat16", "--max-total-tokens", "4000", "--attention-backend", "torch"
    report = inspect(folder, *flags, "--memory-gb", "1")
    assert report["encoder_bytes"] == 2 * num_in_tower
    assert inspect(folder, "--device", "cpu")["encoder_bytes"] == 4 * num_in_tower

    room_for_text = str((report["weight_bytes"] + 1) / 1e9)
    assert "the weights need" in inspect(folder, *flags, "--memory-gb", room_for_text)["shortfall"]
    text_only = inspect(folder, *flags, "--memory-gb", room_for_text, "--language-model-only")
    assert text_only["encoder_bytes"] is None and "--max-total-tokens" in text_only["shortfall"]


def test_a_context_that_is_cut_is_noted(tmp_path, inspect):
    make_config(tmp_path)
    report = inspect(tmp_path, "--context-length", "5000", "--max-total-tokens", "3000")
    assert report["context_length"] == 3000
    assert any("5000, which is cut" in note for note in report["notes"])


def test_a_person_gets_a_few_lines_with_the_choice_of_rope_and_no_control_characters(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(CASES["phi3-long"].config))
    main(["--memory-gb", "8", "--device", "cpu", str(tmp_path)])
    lines = capsys.readouterr().out.splitlines()
    assert {"runs     yes", "context  4,096 tokens", "token    1,536 bytes of float16 KV"} < set(lines)
    assert lines[-1].startswith("note     longrope uses its long factors")
    make_config(tmp_path, architectures=["\x1b[2JWiped"])
    main([str(tmp_path)])
    assert r"the architecture \x1b[2JWiped" in capsys.readouterr().out


def test_a_folder_with_no_config_is_an_error_and_not_a_verdict(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read .*config\.json"):
        main([str(tmp_path)])


@pytest.mark.skipif(not REAL_CONFIGS.is_dir(), reason="needs the folder of published configs")
def test_a_published_config_gives_the_published_sizes(tmp_path, inspect):
    shutil.copy(REAL_CONFIGS / "Qwen--Qwen3-30B-A3B.json", tmp_path / "config.json")
    report = inspect(tmp_path)
    assert report["supported"]
    assert (report["weight_bytes"], report["kv_bytes_per_token"]) == (61_064_245_248, 98_304)


@pytest.mark.skipif(not REAL_CONFIGS.is_dir(), reason="needs the folder of published configs")
@pytest.mark.parametrize(("size", "token_kib", "checkpoint_tokens"), [("27B", 64, 2349), ("35B-A3B", 20, 3144)])
def test_a_published_hybrid_is_understood(tmp_path, inspect, size, token_kib, checkpoint_tokens):
    shutil.copy(REAL_CONFIGS / f"nvidia--Qwen3.6-{size}-NVFP4.json", tmp_path / "config.json")
    newer = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": None}
    (tmp_path / "config.json").write_text(json.dumps(newer))
    model = ModelConfig.load(tmp_path)
    assert model.unknown_keys == ()

    shutil.copy(REAL_CONFIGS / f"Qwen--Qwen3.5-{size}.json", tmp_path / "config.json")
    assert ModelConfig.load(tmp_path) == model
    report = inspect(tmp_path)
    assert (report["supported"], report["kv_bytes_per_token"]) == (True, token_kib * 1024)
    assert report["checkpoint_bytes"] == checkpoint_tokens * token_kib * 1024


@pytest.mark.slow
@pytest.mark.skipif(not REAL_CONFIGS.is_dir(), reason="needs the folder of published configs")
@pytest.mark.parametrize(
    ("name", "window", "token_kib", "checkpoint_mib"),
    [
        ("google--gemma-4-26B-A4B", 1024, 20, 200),
        ("nvidia--Gemma-4-31B-IT-NVFP4", 1024, 80, 800),
        ("openai--gpt-oss-20b", 128, 24, 3),
    ],
)
def test_a_published_window_model_wastes_no_byte(tmp_path, inspect, capsys, name, window, token_kib, checkpoint_mib):
    config = json.loads((REAL_CONFIGS / f"{name}.json").read_text()) | {"quantization_config": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = inspect(tmp_path)
    assert (report["supported"], report["window"]) == (True, window)
    assert (report["kv_bytes_per_token"], report["checkpoint_bytes"]) == (token_kib * 2**10, checkpoint_mib * 2**20)
    main([str(tmp_path)])
    assert f"window   {window:,} tokens; a checkpoint of it takes" in capsys.readouterr().out


def test_it_takes_a_peers_flags_and_tells_the_sampling_defaults(inspect, tmp_path):
    make_config(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"top_k": 20, "top_p": 2}')
    flags = ["--max-model-len", "1K", "--trust-remote-code", "--generation-config", "auto"]
    assert "has a wrong top_p" in inspect(tmp_path, *flags)["reason"]
    result = inspect(tmp_path, *flags, "--override-generation-config.top_p", "0.5")
    assert result["context_length"] == 1024 and result["sampling"].startswith("top_k 20, top_p 0.5")
    assert result["notes"][-1].startswith("--trust-remote-code has no effect")


def test_a_parser_that_the_server_would_refuse_is_refused(inspect, tmp_path):
    folder = make_checkpoint(tmp_path)
    assert inspect(folder, "--tool-call-parser", "qwen4")["supported"]
    assert "'hermse'" in inspect(folder, "--tool-call-parser", "hermse")["reason"]
