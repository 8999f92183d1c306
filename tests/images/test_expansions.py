"""Each family's size arithmetic and settings, against the processors of `transformers`."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import transformers

from runtime.errors import InvalidRequestError
from tests.support.pictures import noise, png_header

pytestmark = pytest.mark.slow

EDGE_CASES = [(1, 1), (1, 2), (3, 3), (1, 200), (200, 1), (201, 1), (2, 9001), (65535, 1), (48, 80), (8944, 8944)]


def sizes(count, longest):
    """Of all magnitudes, and many at a multiple of 16 or beside one, where rounding decides."""
    rng = random.Random(0)

    def edge():
        length = int(longest ** rng.random() ** 0.5)
        return max(1, rng.choice([length, length // 16 * 16 + rng.choice([-1, 0, 0, 1])]))

    return [(edge(), edge()) for _ in range(count)]


def tiled_text(outputs, features):
    stand_in = SimpleNamespace(
        fake_image_token="<fake_token_around_image>",
        global_image_tag="<global-img>",
        image_token="<image>",
        image_seq_len=features,
    )
    return transformers.Idefics3Processor.replace_image_token(stand_in, outputs, 0)


def blank(height, width):
    """An array of this size that takes no memory."""
    return np.broadcast_to(np.uint8(0), (3, height, width))


@pytest.mark.parametrize(
    ("model_type", "flag", "features"),
    [
        ("idefics3", {}, 64),
        ("smolvlm", {"size": {"longest_edge": 1001}}, 64),
        ("smolvlm", {"size": {"longest_edge": 512}}, 64),
        ("idefics3", {"size": {"longest_edge": 5003}, "max_image_size": {"longest_edge": 384}}, 36),
        ("idefics3", {"do_image_splitting": False}, 64),
    ],
)
def test_smolvlm_has_the_tiles_of_its_processor(sight_of, tmp_path, monkeypatch, model_type, flag, features):
    sight = sight_of(model_type, flag)
    kind = transformers.SmolVLMImageProcessorPil if model_type == "smolvlm" else transformers.Idefics3ImageProcessorPil
    processor = kind.from_pretrained(tmp_path, **flag)
    # All of its own arithmetic runs, but no pixel is scaled.
    monkeypatch.setattr(transformers.PilBackend, "resize", lambda _, image, size, **__: blank(size.height, size.width))
    options = {"do_rescale": False, "do_normalize": False, "do_pad": False, "input_data_format": "channels_first"}
    for width, height in EDGE_CASES + sizes(500, 8900):
        text = tiled_text(processor([[blank(height, width)]], return_row_col_info=True, **options), features)
        measured = sight.measure(png_header(width, height), "image")
        assert measured[1:] == (text, text.count("<image>"), None), (width, height)


@pytest.mark.parametrize(
    ("flag", "stored", "bounds"),
    [
        ({}, {}, (65536, 16777216)),
        ({"max_pixels": 1003520}, {}, (65536, 1003520)),
        ({"min_pixels": 784, "max_pixels": 50176}, {}, (784, 50176)),
        ({"size": {"longest_edge": 200000}}, {"min_pixels": 4096, "max_pixels": 999999}, (4096, 200000)),
        ({}, {"size": {"min_pixels": 5000, "max_pixels": 300000}}, (5000, 300000)),
    ],
)
def test_qwen_has_the_grid_of_its_processor_and_refuses_what_that_does(sight_of, flag, stored, bounds):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    sight = sight_of("qwen3_5", flag, stored=stored)
    for width, height in EDGE_CASES + sizes(2000, 8900):
        file = png_header(width, height)
        try:
            rows, columns = (edge // 32 for edge in smart_resize(height, width, 32, *bounds))
        except ValueError:
            with pytest.raises(InvalidRequestError, match=rf"^image is {width}x{height} .* 200 times .*; crop"):
                sight.measure(file, "image")
            continue
        if rows * columns < 3:  # with its frame, too few keys to spell a hash
            with pytest.raises(InvalidRequestError, match=r"^image .* too small .*; scale it up"):
                sight.measure(file, "image")
            continue
        text = "<|vision_start|>" + "<|image_pad|>" * (rows * columns) + "<|vision_end|>"
        assert sight.measure(file, "image")[1:] == (text, rows * columns, (rows, columns)), (width, height)


@pytest.mark.parametrize("model_type", ["gemma4", "gemma4_unified"])
@pytest.mark.parametrize("budget", [70, 280, 1120])
def test_gemma4_has_the_features_of_its_processor(sight_of, model_type, budget):
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

    keys = {"text_config": {"use_bidirectional_attention": "vision"}}
    sight = sight_of(model_type, {"max_soft_tokens": budget}, keys=keys)
    counts = []
    for width, height in EDGE_CASES + sizes(1000, 8900):
        new_height, new_width = get_aspect_ratio_preserving_size(height, width, 16, budget * 9, 3)
        counts.append(new_height * new_width // 48**2)
        text = "<|image>" + "<|image|>" * counts[-1] + "<image|>"
        assert sight.measure(png_header(width, height), "image")[1:] == (text, counts[-1], None), (width, height)
    assert sight.block_tokens == max(counts) + 2


def test_gemma3_has_the_text_of_its_processor(sight_of, monkeypatch):
    sight = sight_of("gemma3")
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    monkeypatch.setattr(transformers.ProcessorMixin, "__init__", lambda *_, **__: None)  # it wants a real tokenizer
    processor = transformers.Gemma3Processor(None, SimpleNamespace(boi_token_id=0, **names))
    measured = sight.measure(png_header(1, 999), "image")
    assert sight.margin + measured.text + sight.margin == processor.replace_image_token({"num_crops": [0]}, 0)
    assert (measured.num_features, sight.block_tokens, sight.feature_id) == (256, 258, 262144)


@pytest.mark.parametrize(
    ("model_type", "own_class", "count"),
    [
        ("idefics3", "Idefics3ImageProcessorPil", lambda outputs: 64 * outputs["pixel_values"].shape[1]),
        ("smolvlm", "SmolVLMImageProcessorPil", lambda outputs: 64 * outputs["pixel_values"].shape[1]),
        ("qwen3_5_moe", "Qwen2VLImageProcessorPil", lambda outputs: len(outputs["pixel_values"]) // 4),
        ("gemma3", "Gemma3ImageProcessorPil", lambda outputs: 256 * len(outputs["pixel_values"])),
        ("gemma4", "Gemma4ImageProcessorPil", lambda outputs: outputs["num_soft_tokens_per_image"][0]),
    ],
)
@pytest.mark.parametrize("stored", [{}, {"do_normalize": None, "resample": 0}])
def test_the_stated_settings_give_the_pixels_of_the_checkpoints_own_processor(
    sight_of, tmp_path, model_type, own_class, count, stored
):
    sight = sight_of(model_type, stored=stored)
    own = getattr(transformers, own_class).from_pretrained(tmp_path)
    ours = getattr(transformers, sight.processor_class)(**sight.processor_settings)
    for width, height in [(2, 1), (30, 131)]:
        outputs = ours([noise(width, height)])
        assert np.array_equal(outputs["pixel_values"], own([noise(width, height)])["pixel_values"])
        assert sight.measure(png_header(width, height), "image").num_features == count(outputs)


def test_the_unified_gemma4_gets_one_square_of_pixels_for_each_feature(sight_of):
    sight = sight_of("gemma4_unified", {"max_soft_tokens": 70})
    picture = noise(10 * 48, 7 * 48)  # which needs no scaling
    outputs = getattr(transformers, sight.processor_class)(**sight.processor_settings)([picture])
    places = [(x, y) for y in range(7) for x in range(10)]
    squares = [np.asarray(picture.crop((48 * x, 48 * y, 48 * x + 48, 48 * y + 48))).ravel() for x, y in places]
    assert np.array_equal(outputs["image_position_ids"][0], places)
    np.testing.assert_allclose(outputs["pixel_values"][0], np.array(squares) / 255, atol=1e-6)
