"""Features that cannot work together are refused at start-up, in one line that names the cause and the fix."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from runtime import ConfigError, Engine
from tests.support import gguf_files
from tests.support.formats import LINEAR, gptq, quantize, quantize_as
from tests.support.models import make_checkpoint
from tests.support.pictures import data_url, png
from tests.support.server import ROOT
from tests.together.matrix import RUNS_ALL
from tests.together.models import write_gguf
from tests.together.serving import BASE_FLAGS, command_line

TORCHRUN = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2", "RANK": "0"}

# The suite has a cheaper test of each of these refusals, which does not run the command.
only_in_all = pytest.mark.skipif(not RUNS_ALL, reason="`make together` runs this")


@pytest.fixture
def refusal(tmp_path):
    """Runs the command, and returns the line with which it ends."""

    def run(model, environment=None, **flags):
        command = [sys.executable, "-m", "runtime", *command_line(BASE_FLAGS | {"model": model, "port": 0} | flags)]
        env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")} | (environment or {})
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=240)
        assert (done.returncode, done.stdout) == (1, "") and "Traceback" not in done.stderr
        last_line = done.stderr.splitlines()[-1]
        assert re.fullmatch("radixserve: error: .+; .+", last_line)
        return last_line

    return run


@pytest.mark.slow
def test_images_with_a_gguf_file(refusal, models, tmp_path):
    (language_model,) = write_gguf(models.plain("qwen3_5_text"), tmp_path / "model.gguf")
    line = refusal(language_model, mm_processor_kwargs='{"max_pixels": 4096}')
    assert "holds only the language model; for images, use a safetensors checkpoint" in line

    (encoder,) = gguf_files.write_gguf(tmp_path / "mmproj.gguf", {"general.architecture": "clip"}, {})
    assert "is an image encoder (mmproj); give the text model" in refusal(encoder)


def test_images_with_completions(server):
    """Start-up cannot know which routes will be called, so this is refused with the request."""
    response = server.http.post("/v1/completions", json={"prompt": "Hello", "image_data": data_url(png())})
    assert response.status_code == 400
    assert re.match("image_data: .*; put images in a chat.*, or use /generate", response.json()["error"]["message"])


def test_replicas_in_an_engine(tiny_model):
    with pytest.raises(ConfigError, match="are for `python -m runtime`; an Engine is one replica"):
        Engine(tiny_model, dp_size=2)


@only_in_all
@pytest.mark.parametrize("stored", ["gptq-zeros-act-order", "w4a16-act-order"])
def test_tensor_parallelism_with_reordered_groups(refusal, tiny_model, tmp_path, stored):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    quantize_as(folder, stored)
    assert "inputs that lie apart; use a smaller --tp-size, or --pp-size" in refusal(folder, tp_size=2)


@only_in_all
def test_tensor_parallelism_with_a_cut_inside_a_group(refusal, tmp_path):
    folder = make_checkpoint(tmp_path / "model", intermediate_size=208)
    stored = gptq(group_size=128)
    quantize(folder, stored.config, {LINEAR: stored})
    assert re.search("down_proj.weight cannot be cut .*; use a smaller --tp-size", refusal(folder, tp_size=2))


@only_in_all
def test_a_pipeline_stage_between_layers_that_share_kv(refusal, models):
    assert re.search("share KV and must be in one stage; use at most", refusal(models.plain("gemma4-small"), pp_size=6))


@only_in_all
def test_quantizing_what_is_quantized(refusal, models, tmp_path):
    (file,) = write_gguf(models.plain("llama"), tmp_path / "model.gguf")
    for model in file, models.plain("gpt_oss"):
        assert "quantized already; leave the flag out" in refusal(model, quantization="int4")


@only_in_all
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"host_cache_tokens": 4096}, "KV never crosses the network; leave them out"),
        ({"cache_dir": "unused"}, "KV never crosses the network; leave them out"),
        ({"dp_size": 2}, "torchrun makes one replica, so it excludes --dp-size and --ray-address; leave them out"),
    ],
)
def test_tiers_or_replicas_under_torchrun(refusal, tiny_model, flags, message):
    assert message in refusal(tiny_model, TORCHRUN, pp_size=2, **flags)
