"""Finding checkpoints, in a folder or on the hub."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from runtime.errors import ConfigError
from runtime.model.config import resolve
from tests.support.models import make_checkpoint, make_config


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
    make_config(hub.source, hidden_act="mish")
    with pytest.raises(ConfigError, match="mish"):
        resolve("org/tiny")
    assert hub.fetched_weights() == []


def test_the_index_reveals_an_unused_weight_before_any_is_downloaded(hub):
    path = hub.source / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["weight_map"]["model.layers.0.self_attn.sinks"] = "model-00001-of-00002.safetensors"
    path.write_text(json.dumps(index))
    with pytest.raises(ConfigError, match=r"holds the tensor model\.layers\.0\.self_attn\.sinks"):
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
