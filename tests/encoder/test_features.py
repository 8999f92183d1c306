"""The towers, in this process, against the whole models of `transformers`."""

import json
import shutil

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from runtime.config import Config
from runtime.encoder.features import FeatureMaker
from runtime.encoder.messages import Load
from runtime.errors import ConfigError, EngineError
from runtime.images.sight import find_sight
from runtime.model.config import resolve
from tests.support.encoding import prompt_image
from tests.support.families import change_tensors
from tests.support.pictures import noise, png, saved, shape
from tests.support.vision import VISION_CASES, VisionOracle


class Making:
    def __init__(self, folder, **flags):
        config = Config(**{"device": "cpu", "threads": torch.get_num_threads()} | flags)
        self.sight = find_sight(config, folder)
        self.maker = FeatureMaker(Load(config, str(folder), self.sight.processor_class, self.sight.processor_settings))

    def features(self, data):
        image = prompt_image(self.sight, data)
        return np.frombuffer(self.maker.encode(image), np.float32).reshape(image.num_features, -1)


def changed_copy(folder, target, change):
    return change_tensors(shutil.copytree(folder, target / "copy"), change)


@pytest.mark.parametrize("name", VISION_CASES)
def test_the_features_are_those_of_the_whole_model(folder_of, name):
    making, oracle = Making(folder_of(name)), VisionOracle(folder_of(name))
    for picture in noise(64, 40), noise(9, 70), shape(width=200, height=200):
        np.testing.assert_allclose(making.features(saved(picture)), oracle.features(picture), atol=1e-4)


@pytest.mark.slow
@pytest.mark.real_model
def test_the_features_of_smolvlm_are_those_of_the_whole_model():
    folder = resolve("HuggingFaceTB/SmolVLM-256M-Instruct")
    settings = {"do_image_splitting": False}
    features = Making(folder, mm_processor_kwargs=json.dumps(settings)).features(saved(shape()))
    np.testing.assert_allclose(features, VisionOracle(folder, **settings).features(shape()), atol=1e-3)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
@pytest.mark.parametrize("name", VISION_CASES)
def test_a_card_gives_nearly_those_features_and_the_same_bits_each_time(folder_of, name):
    making = Making(folder_of(name), device="cuda")
    features = making.features(png())
    expected = VisionOracle(folder_of(name)).features(noise()).numpy()
    assert np.linalg.norm(features - expected) < 0.1 * np.linalg.norm(expected)
    assert making.features(png()).tobytes() == features.tobytes()


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5", "gemma3", "gemma4", "gemma4_unified"])
def test_a_tower_runs_in_the_type_that_it_has_on_a_card(folder_of, name, monkeypatch):
    expected = Making(folder_of(name)).features(png())
    monkeypatch.setattr("runtime.encoder.features._choose_dtype", lambda *_: torch.bfloat16)
    error = np.linalg.norm(Making(folder_of(name)).features(png()) - expected)
    assert 0 < error < 0.1 * np.linalg.norm(expected)


def test_gemma_3_loads_under_its_published_names(folder_of, tmp_path):
    def wrap_once_more(tensors):
        tower = [name for name in tensors if name.startswith("vision_tower.")]
        wrapped = {name.replace(".", ".vision_model.", 1): tensors[name] for name in tower}
        return dict.fromkeys(tower) | wrapped

    published = changed_copy(folder_of("gemma3"), tmp_path, wrap_once_more)
    assert Making(published).features(png()).tobytes() == Making(folder_of("gemma3")).features(png()).tobytes()


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_5", "gemma3", "gemma4", "gemma4-small", "gemma4_unified"])
def test_a_dummy_tower_needs_no_weights_and_is_the_same_each_time(folder_of, name, tmp_path):
    folder = shutil.copytree(folder_of(name), tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors*"))
    first, second = (Making(folder, load_format="dummy") for _ in range(2))
    assert first.features(png()).tobytes() == second.features(png()).tobytes() != first.features(png(seed=1)).tobytes()


PROJECTION = "model.connector.modality_projection.proj.weight"


@pytest.mark.parametrize(
    ("tensor", "problem"),
    [(None, "has no tensor for connector.modality_projection"), (torch.ones(3, 4), r"has the shape \(3, 4\)")],
)
def test_a_faulty_tensor_is_named(folder_of, tmp_path, tensor, problem):
    with pytest.raises(ConfigError, match=problem):
        Making(changed_copy(folder_of("idefics3"), tmp_path, lambda _: {PROJECTION: tensor}))


def test_features_that_are_not_finite_are_refused(folder_of, tmp_path):
    folder = changed_copy(folder_of("idefics3"), tmp_path, lambda tensors: {PROJECTION: tensors[PROJECTION] / 0})
    with pytest.raises(EngineError, match="not finite"):
        Making(folder).features(png())


def test_features_that_do_not_fill_their_place_are_refused(folder_of):
    making = Making(folder_of("qwen3_5"))
    image = replace(prompt_image(making.sight, png(32, 32)), data=png(32, 40))
    with pytest.raises(EngineError, match="20 features, but its prompt has room for 16"):
        making.maker.encode(image)
