"""NAME:TAG and --revision, with the hub's real client and a hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import numpy as np
import pytest
from gguf import GGMLQuantizationType
from huggingface_hub import constants

from runtime.analysis.inspection import inspect_model
from runtime.checkpoint.files import weight_files
from runtime.checkpoint.gguf import names, remote
from runtime.cli.flags import at_revision
from runtime.config import Config
from runtime.errors import ConfigError
from runtime.model.config import ModelConfig, resolve
from tests.support.gguf_files import convert, write_gguf
from tests.support.models import make_checkpoint

NAME = "org/tiny-GGUF"
COMMITS = {"main": "a" * 40, "old": "b" * 40}
FILES = [
    "README.md",
    "M-7B-Q4_K_M.gguf",
    "M-7B-Q6_K.gguf",
    "M-7B-Q6_K_L.gguf",
    "M-7B-UD-Q4_K_XL.gguf",
    "m.7b.f16.gguf",
    "M-7B-Q5_K_M-imatrix-v2.gguf",
    "Q8_0/M-7B-Q8_0-00001-of-00002.gguf",
    "Q8_0/M-7B-Q8_0-00002-of-00002.gguf",
    "BF16/model-00001-of-00001.gguf",
    "M-7B-Q4_0.gguf",
    "M-7B-QAT-Q4_0.gguf",
    "mmproj-M-7B-F16.gguf",
    "mtp-M-7B-Q4_K_M.gguf",
    "imatrix_unsloth.gguf",
    "M-7B-Q4_K_M-00001-of-00002.gguf",
    "M-7B-Q4_K_M-00002-of-00002.gguf",
    "MTP/M-7B-Q6_K-MTP.gguf",
    "eagle3-M-7B-Q6_K.gguf",
    "dflash-M-7B-Q6_K.gguf",
    "dspark-M-7B-Q6_K.gguf",
    "M-7B-Q5_1-mtp.gguf",
    "M-7B-Q5_0.gguf",
    "m-7b-q5_0.gguf",
]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("q4_k_m", "M-7B-Q4_K_M.gguf"),
        ("Q6_K", "M-7B-Q6_K.gguf"),
        ("UD-Q4_K_XL", "M-7B-UD-Q4_K_XL.gguf"),
        ("F16", "m.7b.f16.gguf"),
        ("Q5_K_M", "M-7B-Q5_K_M-imatrix-v2.gguf"),
        ("Q8_0", "Q8_0/M-7B-Q8_0-00001-of-00002.gguf"),
        ("BF16", "BF16/model-00001-of-00001.gguf"),
        ("M-7B-Q4_0", "M-7B-Q4_0.gguf"),
        ("Q5_1", "M-7B-Q5_1-mtp.gguf"),
    ],
)
def test_a_tag_stands_for_one_file(tag, file):
    assert names.with_tag(names.models_among(FILES), tag) == [file]


def test_each_choice_that_is_listed_works():
    models = names.models_among(FILES)
    assert str(names.refusal(NAME, FILES, "Q4_0")).endswith("one of M-7B-Q4_0, M-7B-QAT-Q4_0")
    choices = (
        str(names.refusal(NAME, [*FILES, "M-7B-F32-00002-of-00002.gguf"], "Q4")).partition("one of ")[2].split(", ")
    )
    assert [names.with_tag(models, choice) for choice in choices] == [[model] for model in models]
    assert len(models) == 13


class Hub(BaseHTTPRequestHandler):
    """Serves `root/REVISION` as every repository."""

    def do_GET(self):
        server = self.server
        server.requests.append((self.command, self.path, self.headers["range"]))
        path = unquote(urlsplit(self.path).path)
        listing = re.fullmatch(r"/api/models/\w+/[\w-]+(?:/revision/(\w+))?", path)
        match = listing or re.fullmatch(r"/\w+/[\w-]+/resolve/(\w+)/(.+)", path)
        if not match or (listing and not server.lists):
            return self.reply(404)
        revision = {commit: name for name, commit in COMMITS.items()}.get(match[1], match[1] or "main")
        folder = server.root / revision
        if not folder.exists():
            return self.reply(404, headers={"x-error-code": "RevisionNotFound"})
        if listing:
            files = [{"rfilename": str(file.relative_to(folder))} for file in folder.rglob("*") if file.is_file()]
            return self.reply(200, json.dumps({"id": NAME, "sha": COMMITS[revision], "siblings": files}).encode())
        if not (folder / match[2]).exists():
            return self.reply(404, headers={"x-error-code": "EntryNotFound", "x-repo-commit": COMMITS[revision]})
        content = (folder / match[2]).read_bytes()
        headers = {"x-repo-commit": COMMITS[revision], "etag": hashlib.sha256(content).hexdigest()}
        if self.headers["range"] and server.has_ranges:
            head = content[: int(self.headers["range"].partition("-")[2]) + 1]
            return self.reply(206, head, headers | {"content-range": f"bytes 0-{len(head) - 1}/{len(content)}"})
        return self.reply(200, content, headers)

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        size = {"content-length": len(body)} if self.server.tells_sizes else {}
        for name, value in ((headers or {}) | size).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def model(tiny_model):
    metadata, tensors = convert(tiny_model)
    return metadata, tensors | {"rope_freqs.weight": np.full(32, 2, np.float32)}  # which lies beyond a file's head


@pytest.fixture
def hub(model, tmp_path, monkeypatch, derivations):
    metadata, tensors = model
    for folder in "main/Q8_0", "old":
        (tmp_path / folder).mkdir(parents=True)
    write_gguf(tmp_path / "main/tiny-Q4_K_M.gguf", metadata, tensors)
    write_gguf(tmp_path / "main/Q8_0/tiny-Q8_0.gguf", metadata, tensors, split_max_tensors=12)
    write_gguf(tmp_path / "old/tiny-Q4_K_M.gguf", metadata | {"llama.context_length": 99}, tensors)
    (tmp_path / "main/mmproj-Q8_0.gguf").touch()
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        vars(server).update(root=tmp_path, requests=[], lists=True, has_ranges=True, tells_sizes=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("HF_TOKEN", "none")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(remote, "_FIRST_HEAD_BYTES", 20_000)
        monkeypatch.setattr(remote, "_LATER_HEAD_BYTES", 2000)
        huggingface_hub.close_session()
        yield server
        huggingface_hub.close_session()
        server.shutdown()


def downloads(hub):
    whole = [path for method, path, part in hub.requests if method == "GET" and not part and "/resolve/" in path]
    return [path.rpartition("/")[2] for path in whole]


def test_all_parts_are_downloaded_and_then_need_no_network(hub):
    folder = resolve(f"{NAME}:q8_0")
    assert downloads(hub) == ["tiny-Q8_0-00001-of-00002.gguf", "tiny-Q8_0-00002-of-00002.gguf"]
    assert ModelConfig.load(folder).decoder.ropes[0].scaling.divisors == (2,) * 32
    hub.requests.clear()
    assert resolve(f"{NAME}:Q8_0") == folder and not hub.requests
    weight_files(folder)[1].resolve().unlink()
    assert all(file.exists() for file in weight_files(resolve(f"{NAME}:Q8_0")))
    assert downloads(hub) == ["tiny-Q8_0-00002-of-00002.gguf"]


@pytest.mark.slow
@pytest.mark.parametrize("has_ranges", [True, False])
def test_inspecting_and_refusing_cost_no_download(hub, model, has_ranges):
    hub.has_ranges = has_ranges
    result = inspect_model(Config(model_path=f"{NAME}:Q8_0", device="cpu"))
    assert result.supported and result.weight_bytes == 4 * result.num_parameters
    write_gguf(hub.root / "main/tiny-Q6_K.gguf", model[0] | {"general.architecture": "mamba"}, model[1])
    with pytest.raises(ConfigError, match="mamba"):
        resolve(f"{NAME}:Q6_K")
    write_gguf(hub.root / "main/tiny-Q4_0.gguf", *model, {"blk.0.ffn_up.weight": GGMLQuantizationType.Q4_0})
    with pytest.raises(ConfigError, match="quantized already"):
        resolve(f"{NAME}:Q4_0", quantization="int4")
    assert downloads(hub) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"),
    [
        (NAME, "holds GGUF files; give org/tiny-GGUF:TAG, with one of Q8_0, Q4_K_M$"),
        (f"{NAME}:Q4_K", "has no model for Q4_K; .* Q8_0, Q4_K_M$"),
        (f"{NAME}:absent.gguf", "has no file absent.gguf"),
        ("org/tiny", "no config.json; .* NAME:Q4_K_M"),
    ],
)
def test_a_missing_tag_gets_the_list(hub, name, words):
    with pytest.raises(ConfigError, match=words):
        resolve(name)


@pytest.mark.slow
def test_a_part_that_the_hub_lacks_is_named(hub):
    (hub.root / "main/Q8_0/tiny-Q8_0-00001-of-00002.gguf").unlink()
    with pytest.raises(ConfigError, match="lacks Q8_0/tiny-Q8_0-00001-of-00002"):
        resolve(f"{NAME}:Q8_0")


def test_a_mirror_that_tells_no_size_is_named(hub):
    hub.has_ranges = hub.tells_sizes = False
    with pytest.raises(ConfigError, match="does not tell the size of tiny-Q4_K_M"):
        resolve(f"{NAME}:Q4_K_M")


@pytest.mark.slow
def test_a_mirror_that_cannot_list_takes_a_files_name(hub):
    hub.lists = False
    with pytest.raises(ConfigError, match=r"cannot list .* org/tiny-GGUF:FILE\.gguf"):
        resolve(f"{NAME}:Q4_K_M")
    assert resolve(f"{NAME}:tiny-Q4_K_M.gguf") == resolve(f"{NAME}:Q4_K_M")


@pytest.mark.slow
@pytest.mark.parametrize("name", [f"{NAME}:Q4_K_M", "org/tiny"])
def test_each_revision_has_its_own_copy(hub, name):
    make_checkpoint(hub.root / "main")
    make_checkpoint(hub.root / "old", max_position_embeddings=99)
    for _ in "from the hub", "from the cache":
        hub.requests.clear()
        folders = [resolve(name, revision=revision) for revision in ("old", None, COMMITS["old"])]
        assert [ModelConfig.load(folder).decoder.default_context for folder in folders] == [99, 8192, 99]
    assert not hub.requests
    assert at_revision(name, "old") == str(folders[0])
    with pytest.raises(ConfigError, match="has no revision new"):
        resolve(name, revision="new")
