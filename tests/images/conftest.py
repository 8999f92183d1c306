import json

import pytest

from runtime.config import Config
from runtime.images.sight import find_sight

_SMOLVLM = (
    {"image_token_id": 49190, "scale_factor": 4, "vision_config": {"image_size": 512, "patch_size": 16}},
    {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
)
_QWEN = (
    {"vision_config": {}},
    {"size": {"longest_edge": 16777216, "shortest_edge": 65536}, "patch_size": 16, "merge_size": 2},
)
_GEMMA3 = (
    {"vision_config": {"image_size": 896}},
    {"size": {"height": 896, "width": 896}, "do_convert_rgb": None, "do_pan_and_scan": None, "image_seq_length": 256},
)
_GEMMA4 = ({"vision_config": {}}, {"image_processor_type": "Gemma4ImageProcessor"})
PUBLISHED_SIZES = {  # the keys of config.json, and those of the image processor. The rest are defaults
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "gemma3": _GEMMA3,
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4,
}


@pytest.fixture
def sight_of(tmp_path):
    """Writes a model's configs into `tmp_path`, with `keys` and `stored` over them, and looks for its sight."""

    def find(model_type, flag=None, *, keys=None, stored=None, **flags):
        config, settings = PUBLISHED_SIZES[model_type]
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | config | (keys or {})))
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings | (stored or {})))
        text = json.dumps(flag) if isinstance(flag, dict) else flag
        return find_sight(Config(model_path=str(tmp_path), mm_processor_kwargs=text, **flags), tmp_path)

    return find
