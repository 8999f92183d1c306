"""Finding checkpoints and reading their configs: what is understood, and what is refused by name."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from runtime.errors import ConfigError
from runtime.model.config import ModelConfig, resolve
from tests.support.models import make_checkpoint, make_config

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


def load(folder, architecture="llama", **overrides):
    make_config(folder, architecture, **overrides)
    return ModelConfig.load(folder)


def test_the_front_process_can_read_a_checkpoint_without_torch_or_the_hub_client(tiny_model):
    code = (
        "import sys; from runtime.model.config import ModelConfig, resolve;"
        "ModelConfig.load(resolve(sys.argv[1])); print({'torch', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tiny_model], text=True).strip() == "set()"


def test_old_and_new_spellings_mean_the_same(tmp_path):
    old = {"rope_theta": 5e5, "rope_scaling": {"type": "llama3", **LLAMA3}, "dtype": None, "torch_dtype": "float16"}
    new = {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}, "dtype": "float16"}
    config = load(tmp_path, **old)
    assert config == load(tmp_path, **new)
    assert (config.rope_theta, config.rope_scaling.factor, config.dtype) == (5e5, 8, "float16")


def test_head_size_and_kv_heads_have_defaults(tmp_path):
    config = load(tmp_path, head_dim=None, num_key_value_heads=None)
    assert (config.head_dim, config.num_key_value_heads) == (32, 4)
    assert config.kv_bytes_per_token("float16") == 2 * 2 * 4 * 32 * 2


def test_eos_ids_join_both_configs_and_lie_in_the_vocabulary(tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9, 100_000]}))
    assert load(tmp_path, eos_token_id=2).eos_token_ids == {2, 7, 9}


@pytest.mark.parametrize(
    ("architecture", "overrides", "named"),
    [
        ("llama", {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "Gemma2ForCausalLM"),
        ("llama", {"model_type": "gpt2", "architectures": None}, "gpt2"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantized.*awq"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "yarn"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("mistral", {"sliding_window": 4096}, "sliding_window = 4096"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "sliding"),
        ("qwen3", {"use_sliding_window": True, "layer_types": ["full_attention", "sliding_attention"]}, "sliding"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"vocab_size": 0}, "vocab_size"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, "factor"),
    ],
)
def test_what_we_cannot_compute_exactly_is_refused_by_name(tmp_path, architecture, overrides, named):
    with pytest.raises(ConfigError, match=named):
        load(tmp_path, architecture, **overrides)


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        ("mistral", {"sliding_window": 8192}),
        ("qwen2", {"sliding_window": 16, "use_sliding_window": False}),
        ("qwen2", {"sliding_window": 16, "use_sliding_window": True, "max_window_layers": 2}),
    ],
)
def test_a_window_that_never_slides_is_accepted(tmp_path, architecture, overrides):
    assert load(tmp_path, architecture, **overrides).model_type == architecture


def test_a_broken_folder_says_what_is_wrong(tmp_path):
    with pytest.raises(ConfigError, match="not a folder"):
        resolve(str(tmp_path / "absent"))
    with pytest.raises(ConfigError, match=r"cannot read .*config\.json"):
        resolve(str(tmp_path))
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ConfigError, match="not valid JSON"):
        resolve(str(tmp_path))
    make_config(tmp_path)
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(ConfigError, match="only safetensors"):
        resolve(str(tmp_path))
    assert resolve(str(tmp_path), "dummy") == tmp_path


class FakeHub:
    """Serves one folder as `org/tiny` into a real cache layout, and records what was fetched."""

    def __init__(self, root):
        self.source = make_checkpoint(root / "source", num_shards=2)
        for name in ("pytorch_model.bin", "consolidated.safetensors", "README.md"):
            (self.source / name).touch()
        self.cache = root / "cache"
        self.repo = self.cache / "models--org--tiny"
        self.snapshot = self.repo / "snapshots" / ("a" * 40)
        self.fetched = []
        self.failure = None
        self.absent = errors.RemoteEntryNotFoundError.__new__(errors.RemoteEntryNotFoundError)

    def hf_hub_download(self, name, file, revision=None):
        if self.failure:
            raise self.failure
        for folder in (self.snapshot, self.repo / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        (self.repo / "refs/main").write_text(self.snapshot.name)
        if not (self.source / file).exists():
            raise self.absent
        self.fetched.append(file)
        return shutil.copy(self.source / file, self.snapshot)

    def fetched_weights(self):
        return sorted(name for name in self.fetched if name.endswith((".safetensors", ".bin")))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FakeHub(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.hf_hub_download)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda url, timeout: None)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
    return hub


def test_only_needed_files_are_downloaded_and_a_complete_copy_needs_no_network(hub):
    assert resolve("org/tiny", "dummy") == hub.snapshot
    assert hub.fetched_weights() == []
    resolve("org/tiny")
    assert hub.fetched_weights() == ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    assert "README.md" not in hub.fetched

    hub.failure = errors.LocalEntryNotFoundError("no route to host\nand a second line")
    assert resolve("org/tiny") == hub.snapshot
    (hub.snapshot / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"cannot download org/tiny \(no route to host\); check"):
        resolve("org/tiny")


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub):
    make_config(hub.source, hidden_act="relu")
    with pytest.raises(ConfigError, match="relu"):
        resolve("org/tiny")
    assert hub.fetched_weights() == []


@pytest.mark.parametrize(
    ("failure", "advice"), [(errors.GatedRepoError, "is gated"), (errors.RepositoryNotFoundError, "no Hugging Face")]
)
def test_hub_refusals_become_one_line_of_advice(hub, failure, advice):
    hub.failure = failure.__new__(failure)  # the constructor wants a response from the client's HTTP library
    with pytest.raises(ConfigError, match=f"org/tiny .*{advice}"):
        resolve("org/tiny")


@pytest.mark.parametrize("file", ["config.json", "model-00002-of-00002.safetensors"])
def test_a_file_that_the_hub_lacks_is_named(hub, file):
    (hub.source / file).unlink()
    with pytest.raises(ConfigError, match=f"org/tiny has no {file}"):
        resolve("org/tiny")


def test_a_mirrors_plain_404_means_that_a_file_is_absent_but_its_503_does_not(hub):
    hub.absent = errors.LocalEntryNotFoundError("no such file")
    cause = hub.absent.__cause__ = errors.HfHubHTTPError.__new__(errors.HfHubHTTPError)
    cause.response = SimpleNamespace(status_code=503)
    with pytest.raises(ConfigError, match="cannot download"):
        resolve("org/tiny")
    cause.response.status_code = 404
    assert resolve("org/tiny") == hub.snapshot


def test_a_name_that_cannot_be_a_model_is_refused():
    with pytest.raises(ConfigError, match="no folder and no Hugging Face model"):
        resolve("models/not here/tiny")
