"""Finding checkpoints, in a folder or on the hub."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from runtime.checkpoint.hub import find_folder
from runtime.errors import ConfigError
from runtime.model.config import ModelConfig, resolve
from runtime.prompt.codec import Codec
from tests.support.models import CHAT_TEMPLATE, make_checkpoint, make_config
from tests.support.prompts import CLOCK, TEMPLATES, chat, ids_of, text_of, user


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
        self.asked = []
        self.failure = None
        self.failing_file = None  # by default a failure is of all files
        self.absent = errors.RemoteEntryNotFoundError.__new__(errors.RemoteEntryNotFoundError)

    def hf_hub_download(self, name, file, revision=None):
        self.asked.append(file)
        if self.failure and self.failing_file in (None, file):
            raise self.failure
        for folder in (self.snapshot, self.repo / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        (self.repo / "refs/main").write_text(self.snapshot.name)
        if not (self.source / file).exists():
            raise self.absent
        self.fetched.append(file)
        (self.snapshot / file).parent.mkdir(exist_ok=True)
        return shutil.copy(self.source / file, self.snapshot / file)

    def publish(self, file, text):
        (self.source / file).parent.mkdir(exist_ok=True)
        (self.source / file).write_text(text)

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
    hub.asked.clear()
    assert resolve("org/tiny") == hub.snapshot
    assert hub.asked == []
    (hub.snapshot / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"cannot download org/tiny \(no route to host\); check"):
        resolve("org/tiny")


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub):
    make_config(hub.source, hidden_act="mish")
    with pytest.raises(ConfigError, match="mish"):
        resolve("org/tiny")
    assert hub.fetched_weights() == []


def test_a_wrong_quantization_flag_is_refused_before_the_weights_are_downloaded(hub):
    with pytest.raises(ConfigError, match="not quantized"):
        resolve("org/tiny", quantization="awq")
    assert hub.fetched_weights() == []
    resolve("org/tiny", quantization="int4")


def test_with_no_index_the_config_tells_that_a_checkpoint_is_quantized_already(hub):
    (hub.source / "model.safetensors.index.json").unlink()
    make_config(hub.source, quantization_config={"quant_method": "awq"})
    with pytest.raises(ConfigError, match="quantized already"):
        resolve("org/tiny", quantization="int4")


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


@pytest.mark.parametrize("other_format", ["tokenizer.model", "vocab.json", "tekken.json", "none at all"])
def test_a_model_without_tokenizer_json_is_refused_before_its_weights_are_downloaded(hub, other_format):
    (hub.source / "tokenizer.json").rename(hub.source / other_format)
    for _ in ("from the hub", "from the cache"):
        with pytest.raises(ConfigError, match=r"org/tiny has no tokenizer\.json.*save_pretrained"):
            resolve("org/tiny")
    assert hub.fetched_weights() == []
    assert resolve("org/tiny", "dummy") == hub.snapshot


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.json": json.dumps({"chat_template": TEMPLATES["hermes"]})},
        {"processor_config.json": json.dumps({"chat_template": TEMPLATES["hermes"]})},
        {"chat_template.jinja": CHAT_TEMPLATE, "additional_chat_templates/tool_use.jinja": TEMPLATES["hermes"]},
    ],
    ids=lambda files: list(files)[-1],
)
def test_a_download_gives_the_prompts_of_the_whole_repository(hub, files):
    files = files | {"tokenizer_config.json": "{}", "added_tokens.json": '{"<new>": 512}'}
    for file, text in files.items():
        hub.publish(file, text)
    codec = Codec.load(resolve("org/tiny"), None, None)
    assert "Use these" in text_of(codec, chat(user("U"), tools=(CLOCK,)))
    assert ids_of(codec, "<new>") == [512]


def test_a_tokenizer_from_the_hub_needs_no_config_and_no_weights_and_then_no_network(hub, tmp_path):
    make_config(tmp_path / "model")
    (hub.source / "config.json").unlink()
    resolve(str(tmp_path / "model"), "dummy", tokenizer_path="org/tiny")
    assert hub.fetched_weights() == []
    hub.asked.clear()
    codec = Codec.load(tmp_path / "model", None, None, tokenizer_path="org/tiny")
    assert ids_of(codec, chat(user("Hello"))) == ids_of(Codec.load(hub.source, None, None), chat(user("Hello")))
    assert hub.asked == []


def test_a_model_without_tokenizer_json_loads_with_that_of_another_but_can_lend_none(hub, tiny_model):
    (hub.source / "tokenizer.json").unlink()
    assert resolve("org/tiny", tokenizer_path=str(tiny_model)) == hub.snapshot
    assert hub.fetched_weights()
    with pytest.raises(ConfigError, match=r"org/tiny has no tokenizer\.json"):
        resolve(str(tiny_model), tokenizer_path="org/tiny")


def test_a_download_that_broke_off_is_finished_before_it_is_used(hub):
    hub.publish("chat_template.jinja", CHAT_TEMPLATE)
    hub.failure = OSError("connection reset")
    hub.failing_file = "chat_template.jinja"
    for _ in range(2):
        with pytest.raises(ConfigError, match="connection reset"):
            resolve("org/tiny")
    hub.failure = None
    assert (resolve("org/tiny") / "chat_template.jinja").exists()


def test_a_cache_that_another_program_filled_is_completed_or_its_gaps_are_named(hub, caplog):
    for path in hub.source.iterdir():
        hub.hf_hub_download("org/tiny", path.name)
    hub.publish("generation_config.json", '{"eos_token_id": 7}')
    hub.failure = OSError("no route to host")
    assert resolve("org/tiny") == hub.snapshot
    assert "without generation_config.json" in caplog.text and "no route to host" in caplog.text

    caplog.clear()
    hub.failure = None
    assert 7 in ModelConfig.load(resolve("org/tiny")).eos_token_ids
    assert not caplog.text


def test_an_adapter_beside_the_weights_is_not_passed_over_in_silence(hub, caplog):
    hub.publish("adapter_config.json", "{}")
    resolve("org/tiny")
    assert "adapter in org/tiny is not applied" in caplog.text


def test_a_config_that_names_other_weights_is_refused(tmp_path):
    make_config(tmp_path, transformers_weights="tuned.safetensors")
    with pytest.raises(ConfigError, match="transformers_weights"):
        resolve(str(tmp_path), "dummy")


@pytest.mark.parametrize("file", ["generation_config.json", "tokenizer.json", "chat_template.jinja"])
def test_a_snapshot_without_its_blobs_is_refused(tmp_path, file):
    make_checkpoint(tmp_path)
    (tmp_path / file).unlink(missing_ok=True)
    (tmp_path / file).symlink_to("../../blobs/gone")
    with pytest.raises(ConfigError, match=f"cannot read .*{file}"):
        Codec.load(resolve(str(tmp_path)), None, None)


def test_a_name_that_cannot_be_a_model_is_refused():
    with pytest.raises(ConfigError, match="no folder and no Hugging Face model"):
        resolve("models/not here/tiny")


def test_the_image_processors_file_is_fetched_only_for_a_model_with_an_image_encoder(hub, caplog):
    hub.publish("preprocessor_config.json", "{}")
    find_folder("org/tiny", with_weights=False)
    assert "preprocessor_config.json" not in hub.asked

    (hub.snapshot / "config.json").write_text('{"vision_config": {}}')  # as an older release left such a model
    hub.failure = OSError("no route to host")
    assert find_folder("org/tiny", with_weights=False) == hub.snapshot
    assert "without preprocessor_config.json" in caplog.text
    hub.failure = None
    assert (find_folder("org/tiny", with_weights=False) / "preprocessor_config.json").exists()

    shutil.rmtree(hub.cache)
    hub.publish("config.json", '{"vision_config": {}}')
    assert (find_folder("org/tiny", with_weights=False) / "preprocessor_config.json").exists()
