"""Whether a model sees, with which settings, and what goes into an image's digest."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from runtime.config import Config
from runtime.errors import ConfigError
from runtime.images import sight
from runtime.images.sight import Blindness, find_sight
from tests.support.pictures import png


def reason(found):
    assert isinstance(found, Blindness)
    return found.reason


def test_a_text_model_gives_no_reason_and_one_with_another_encoder_does(sight_of):
    assert reason(sight_of("gemma4", keys={"vision_config": None})) == ""
    assert reason(sight_of("gemma4", keys={"vision_config": None}, language_model_only=True)) == ""
    assert "mistral3 is not supported" in reason(sight_of("gemma4", keys={"model_type": "mistral3"}))
    assert "--language-model-only" in reason(sight_of("gemma4", {"max_soft_tokens": 70}, language_model_only=True))


def test_a_gguf_file_of_a_family_that_sees_says_where_to_get_the_encoder(sight_of, monkeypatch):
    monkeypatch.setattr(sight, "is_derived", lambda folder: True)

    def reason_for(model_type, width):
        return reason(sight_of("gemma3", keys={"model_type": model_type, "hidden_size": width, "vision_config": None}))

    assert "GGUF" in reason_for("gemma3_text", 2560)  # 4B
    assert "GGUF" in reason_for("gemma4_text", 1152)
    assert reason_for("gemma3_text", 1152) == reason_for("gemma3_text", 640) == ""  # 1B and 270M never had an encoder
    assert reason_for("llama", 2560) == ""


@pytest.mark.parametrize("package", ["PIL", "transformers"])
def test_without_the_extra_the_reason_is_the_command(sight_of, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert "pip install 'radixserve[vision]'" in reason(sight_of("idefics3"))


@pytest.mark.slow
def test_finding_a_sight_imports_no_large_package(sight_of, tmp_path):
    sight_of("idefics3")
    program = (
        "import sys, pathlib; from runtime.config import Config; from runtime.images.sight import find_sight; "
        "find_sight(Config(model_path='.'), pathlib.Path(sys.argv[1])).placeholder; "
        "assert not {'PIL', 'transformers', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


def test_the_encoders_weights_must_be_there_as_floats_unless_they_are_dummies(sight_of, tmp_path):
    def with_weights(**tower):
        tensors = {f"model.visual.{name}": np.zeros(1, dtype) for name, dtype in tower.items()}
        save_file(tensors | {"model.language_model.qweight": np.zeros(1, np.int32)}, tmp_path / "model.safetensors")
        return sight_of("qwen3_5")

    assert not isinstance(with_weights(weight=np.float16, position_ids=np.int64), Blindness)
    assert "quantized (model.visual.qweight is I32)" in reason(with_weights(bias=np.float16, qweight=np.int32))
    assert "no weights for its image encoder" in reason(with_weights())
    assert not isinstance(sight_of("qwen3_5", load_format="dummy"), Blindness)


def test_the_tokenizer_must_have_the_control_strings_and_agree_with_the_config(sight_of, tmp_path):
    def with_tokens(folder, ids, **flags):
        tokens = [{"content": content, "id": token} for content, token in ids.items()]
        folder.mkdir(exist_ok=True)
        (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": tokens}))
        return sight_of("idefics3", **flags)

    assert "lacks <fake_token_around_image>" in reason(with_tokens(tmp_path, {"<image>": 49190}))
    assert "the id 7" in reason(with_tokens(tmp_path, {"<image>": 7, "<fake_token_around_image>": 8}))
    other = tmp_path / "other"
    found = with_tokens(other, {"<image>": 49190, "<fake_token_around_image>": 8}, tokenizer_path=str(other))
    assert found.feature_id == 49190


def test_the_section_of_processor_config_wins_and_one_of_the_two_files_is_needed(sight_of, tmp_path):
    (tmp_path / "processor_config.json").write_text('{"image_processor": {"max_soft_tokens": 140}}')
    assert sight_of("gemma4", stored={"max_soft_tokens": 70}).processor_settings["max_soft_tokens"] == 140
    (tmp_path / "processor_config.json").write_text("{}")
    (tmp_path / "preprocessor_config.json").unlink()
    assert "no preprocessor_config.json" in reason(find_sight(Config(model_path="."), tmp_path))


@pytest.mark.parametrize(
    ("model_type", "flag", "message"),
    [
        ("idefics3", "do_image_splitting=false", "must be a JSON object"),
        ("idefics3", "[]", "must be a JSON object"),
        ("idefics3", '{"image_mean": [NaN, 0, 0]}', "must be a JSON object"),
        ("idefics3", {"do_image_spliting": False}, "'do_image_spliting'.*did you mean 'do_image_splitting'"),
        ("idefics3", {"max_pixels": 5}, "'max_pixels', which is no setting"),
        ("idefics3", {"do_image_splitting": "false"}, "bool.*do_image_splitting"),
        ("idefics3", {"size": {"height": 5, "width": 5}}, "height.*size"),
        ("idefics3", {"size": {"longest_edge": 0}}, "size.longest_edge"),
        ("idefics3", {"max_image_size": {"longest_edge": 500}}, "max_image_size must be a multiple of 64"),
        ("idefics3", {"image_std": [1, 0, 1]}, "image_std"),
        ("qwen3_5", {"do_resize": False}, "do_resize = false is not supported"),
        ("qwen3_5", {"patch_size": 14}, 'patch_size = 14 .*"patch_size": 16'),
        ("qwen3_5", {"merge_size": 1}, "merge_size = 1"),
        ("qwen3_5", {"max_pixels": "many"}, "int.*size.longest_edge"),
        ("qwen3_5", {"size": 5}, "object.*size"),
        ("qwen3_5", {"fps": 2}, "'fps', which is no setting"),
        ("gemma3", {"do_pan_and_scan": True}, "do_pan_and_scan = true is not supported"),
        ("gemma3", {"size": {"height": 448, "width": 448}}, '"height": 896'),
        ("gemma4", {"max_soft_tokens": 100}, "100.*max_soft_tokens"),
        ("gemma4", {"pooling_kernel_size": 2}, "pooling_kernel_size = 2"),
    ],
)
def test_a_wrong_flag_is_refused_by_name(sight_of, model_type, flag, message):
    with pytest.raises(ConfigError, match=message):
        sight_of(model_type, flag)


def test_a_wrong_setting_in_the_checkpoint_leaves_the_text_model_and_names_the_flag_that_mends_it(sight_of):
    stored = {"do_pan_and_scan": True}
    assert """--mm-processor-kwargs '{"do_pan_and_scan": false}'""" in reason(sight_of("gemma3", stored=stored))
    assert sight_of("gemma3", {"do_pan_and_scan": False}, stored=stored).margin == "\n\n"


@pytest.mark.parametrize(
    ("model_type", "text_config", "expected"),
    [
        ("gemma4", {}, 0),
        ("gemma4", {"use_bidirectional_attention": "vision"}, 282),
        ("gemma4_unified", {}, 282),
        ("gemma4_unified", {"use_bidirectional_attention": None}, 0),
        ("qwen3_5", {}, 0),
        ("smolvlm", {}, 0),
    ],
)
def test_only_attention_that_runs_both_ways_makes_a_block(sight_of, model_type, text_config, expected):
    assert sight_of(model_type, keys={"text_config": text_config}).block_tokens == expected


def test_the_digest_changes_with_all_that_changes_the_pixels_and_with_nothing_else(sight_of, monkeypatch):
    def digest(model_type="qwen3_5", flag=None, data=None, name="image", **options):
        return sight_of(model_type, flag, **options).measure(data or png(), name).digest

    usual = digest()
    assert len(usual) == 32
    assert digest(name="other") == digest(flag={"min_pixels": 65536}) == digest(stored={"processor_class": ""}) == usual
    others = [
        digest(data=png(seed=1)),
        digest(data=png(48, 64)),  # the same numbers in another shape
        digest(flag={"max_pixels": 16777215}),
        digest(stored={"image_mean": [0.5, 0.5, 0.4]}),
        digest(flag={"resample": 0}),
        digest("qwen3_5_moe"),
    ]
    monkeypatch.setattr(sight, "DECODING_VERSION", 0)
    assert len({usual, digest(), *others}) == len(others) + 2
