"""From a GGUF file to its derived folder, and the files that are refused on the way."""

import json
import os
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from runtime.analysis.inspection import inspect_model
from runtime.checkpoint.gguf import folder as folders
from runtime.checkpoint.gguf.config import make_config
from runtime.checkpoint.gguf.header import read_header
from runtime.cli.flags import parse
from runtime.config import Config
from runtime.embedded.engine import Engine
from runtime.errors import ConfigError
from runtime.model.config import ModelConfig, resolve
from runtime.storage.fingerprint import hash_checkpoint
from tests.support.gguf_files import convert, derived, encode, mixed_types, read_gguf, write_gguf

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def model(tiny_model):
    """Its tokens are left out, as reading them takes most of the time."""
    metadata, tensors = convert(tiny_model)
    return {key: metadata[key] for key in metadata if "ggml" not in key} | {"tokenizer.ggml.model": "none"}, tensors


@pytest.fixture
def file(model, tmp_path):
    return write_gguf(tmp_path / "tiny.gguf", *model)[0]


def test_a_second_start_reads_no_metadata_and_a_changed_file_is_read_again(model, file, derivations):
    metadata, tensors = model
    first = resolve(str(file))
    assert resolve(str(file)) == resolve(str(file.parent)) == first and len(derivations) == 1
    before = file.stat()
    write_gguf(file, metadata | {"llama.context_length": 99}, tensors)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` would
    assert file.stat().st_size == before.st_size
    assert ModelConfig.load(resolve(str(file))).decoder.default_context == 99


def test_a_new_version_makes_a_new_folder(file, derivations, monkeypatch):
    first = resolve(str(file))
    monkeypatch.setattr(folders, "__version__", "99")
    assert resolve(str(file)) != first


@pytest.mark.parametrize("name", ["chat_template.json", "gguf_index.json"])
def test_a_folder_that_lost_a_file_is_made_anew(file, derivations, name):
    (resolve(str(file)) / name).write_text("")
    assert json.loads((resolve(str(file)) / name).read_text())


def test_a_home_that_cannot_be_written_is_not_needed(file, derivations, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(file / "cache"))  # even root can make no folder in a file
    assert ModelConfig.load(resolve(str(file))).vocab_size == 512


def test_the_hash_of_stored_kv_covers_every_part_and_no_path(model, tmp_path, derivations):
    def hash_at(name, damaged_part=None):
        (tmp_path / name).mkdir()
        paths = write_gguf(tmp_path / name / f"{name}.gguf", *model, split_max_tensors=12)
        if damaged_part is not None:
            content = bytearray(paths[damaged_part].read_bytes())
            content[-1] ^= 1
            paths[damaged_part].write_bytes(content)
        return hash_checkpoint(resolve(str(paths[1])), "auto")

    assert hash_at("a") == hash_at("b")
    assert len({hash_at("c"), hash_at("d", 0), hash_at("e", 1)}) == 3


def test_a_folder_stands_for_its_one_model(file, derivations):
    shutil.copy(file, file.with_name("mmproj-F16.gguf"))
    (file.parent / "config.json").write_text('{"model_type": "llama"}')
    assert resolve(str(file.parent)) == resolve(str(file))
    shutil.copy(file, file.with_name("other.gguf"))
    with pytest.raises(ConfigError, match=r"several GGUF models; .*: other\.gguf, tiny\.gguf$"):
        resolve(str(file.parent))


def test_a_file_needs_no_suffix_and_takes_no_revision(file, derivations):
    blob = file.rename(file.with_name("sha256-1234"))
    assert ModelConfig.load(resolve(str(blob))).model_type == "llama"
    with pytest.raises(ConfigError, match=r"--revision .* is a path"):
        resolve(str(blob), revision="main")
    with pytest.raises(ConfigError, match=r"cannot read .*absent\.gguf: No such file"):
        resolve("absent.gguf")


def test_missing_renamed_and_foreign_parts_are_refused(model, tmp_path, derivations):
    metadata, tensors = model
    first, second = write_gguf(tmp_path / "a.gguf", metadata, tensors, split_max_tensors=12)
    alone = second.rename(tmp_path / "alone.gguf")
    with pytest.raises(ConfigError, match=r"a-00002-of-00002\.gguf: No such file.*all parts"):
        resolve(str(first))
    with pytest.raises(ConfigError, match=r"alone\.gguf is part 2 of 2"):
        resolve(str(alone))
    write_gguf(tmp_path / "b.gguf", metadata, tensors, split_max_tensors=11)[1].rename(second)
    with pytest.raises(ConfigError, match="do not belong together"):
        resolve(str(first))


def with_type_number(content, number):
    place = content.index(b"token_embd.weight") + len(b"token_embd.weight") + 4 + 2 * 8
    return content[:place] + struct.pack("<I", number) + content[place + 4 :]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda content: b"", "is not a GGUF file"),
        (lambda content: b"<html>Not found</html>", "is not a GGUF file"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda content: b"tjgg" + content[4:], "GGML format"),
        (lambda content: b"GGUF\x01\0\0\0" + content[8:], "GGUF version 1"),
        (lambda content: content[:6], "truncated or damaged"),
        (lambda content: content[:200], "truncated or damaged"),
        (lambda content: content[:1500], "truncated or damaged"),
        (lambda content: content[:-1], "truncated or damaged"),
        (lambda content: with_type_number(content, 99), "the GGUF type number 99"),
        (lambda content: with_type_number(content, Type.F64), "impossible place or size"),
    ],
)
def test_a_damaged_file_is_refused(file, change, words):
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(ConfigError, match=words) as refusal:
        derived([file])
    assert str(file) in str(refusal.value)


def test_a_header_reads_as_the_gguf_package_reads_it(tiny_model, tmp_path):
    metadata, tensors = convert(tiny_model)
    tensors |= {"rope_freqs.weight": np.linspace(1, 8, 32, dtype=np.float32)}
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_custom_alignment(256)
    writer.add_token_list(metadata["tokenizer.ggml.tokens"][:40])
    for kind in set(gguf.GGUFValueType) - {gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING}:
        value = -1.5 if "FLOAT" in kind.name else -100 if kind.name.startswith("INT") else 200
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"many.{kind.name}", [value] * 3, gguf.GGUFValueType.ARRAY, kind)
    types = mixed_types(tensors)
    for name, values in tensors.items():
        writer.add_tensor(name, encode(values, types.get(name, Type.F32)), raw_dtype=types.get(name, Type.F32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    header = read_header([tmp_path / "a.gguf"])
    assert header.metadata == read_gguf([tmp_path / "a.gguf"])[0]
    assert header.rope_factors == {"rope_freqs.weight": tensors["rope_freqs.weight"].tolist()}
    assert [(each.name, each.offset, each.type, each.shape) for each in header.tensors.values()] == [
        (each.name, each.data_offset, each.tensor_type.name, tuple(reversed(each.shape)))
        for each in gguf.GGUFReader(tmp_path / "a.gguf").tensors
    ]


def test_a_big_endian_file_is_refused(model, tmp_path):
    with pytest.raises(ConfigError, match="big-endian"):
        derived(write_gguf(tmp_path / "a.gguf", *model, endianess=gguf.GGUFEndian.BIG))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"general.architecture": "mamba"}, "architecture mamba is not supported; use gemma3, "),
        ({"general.architecture": "clip"}, "image encoder"),
        ({"general.type": "adapter"}, "adapter"),
        ({"llama.attention.causal": False}, "llama.attention.causal = False"),
        ({"llama.attention.clamp_kqv": 8.0}, "llama.attention.clamp_kqv = 8.0"),
        ({"llama.attention.value_length": 32}, "llama.attention.value_length = 32"),
        ({"llama.invented_tomorrow": 1}, "llama.invented_tomorrow"),
        ({"prism.hadamard.version": 1}, "prism.hadamard.version"),
        ({"llama.block_count": "two"}, "llama.block_count = two"),
        ({"llama.block_count": 3}, "lacks the tensor model.layers.2"),
        ({"llama.block_count": 1}, "holds the tensor model.layers.1"),
        ({"llama.attention.key_length": 96}, "attn_[qk].weight has .* rows, but the file's metadata implies"),
        ({"llama.rope.dimension_count": 32}, "partial_rotary_factor"),
        ({"llama.rope.scaling.type": "longrope"}, "RoPE scaling longrope with no factors"),
    ],
)
def test_metadata_that_we_would_not_follow_is_refused(model, tmp_path, derivations, keys, words):
    (path,) = write_gguf(tmp_path / "a.gguf", model[0] | keys, model[1])
    with pytest.raises(ConfigError, match=words):
        resolve(str(path))


def test_other_types_and_other_tensors_are_refused(model, tmp_path):
    metadata, tensors = model
    blocks = {"blk.1.ffn_down.weight": np.zeros((128, 136), np.uint8)}
    paths = write_gguf(tmp_path / "a.gguf", metadata, tensors | blocks, dict.fromkeys(blocks, Type.IQ4_XS))
    with pytest.raises(ConfigError, match=r"type IQ4_XS \(as in blk.1.ffn_down.weight\) is not supported; use .*Q8_0"):
        derived(paths)
    with pytest.raises(ConfigError, match=r"the tensor blk\.0\.attn_q\.scale in a llama model"):
        derived(write_gguf(tmp_path / "b.gguf", metadata, tensors | {"blk.0.attn_q.scale": np.ones(1, np.float32)}))


def test_a_key_of_an_unknown_kind_is_named(model, tmp_path, derivations, caplog):
    keys = {"llama.expert_count": 0, "llama.attention.causal": True, "general.author": "me", "acme.mode": 2}
    keys["tokenizer.ggml.suppress_tokens"] = [7]
    resolve(str(write_gguf(tmp_path / "a.gguf", model[0] | keys, model[1])[0]))
    assert caplog.messages[-1].endswith("does not apply: ('acme.mode', 'tokenizer.ggml.suppress_tokens')")


@pytest.mark.parametrize(
    ("keys", "amplitude"),
    [
        ({}, 1 + 0.1 * np.log(4)),
        ({"yarn_attn_factor": 1.25}, 1.25),
        ({"yarn_attn_factor": 0.8782488}, 1),
        ({"yarn_attn_factor": 1.0, "yarn_ext_factor": 1.0}, 1 + 0.1 * np.log(4)),
        ({"yarn_log_multiplier": 1.0}, 1),
    ],
)
def test_the_amplitude_of_yarn(file, keys, amplitude):
    header = read_header([file])
    keys = {"type": "yarn", "factor": 4.0} | keys
    header.metadata.update({f"llama.rope.scaling.{key}": value for key, value in keys.items()})
    (file.parent / "config.json").write_text(json.dumps(make_config(header)))
    assert ModelConfig.load(file.parent).decoder.ropes[0].amplitude == pytest.approx(amplitude)


def header_as(file, architecture, keys):
    """Keys that are None are left out."""
    header = read_header([file])
    own = {key.removeprefix("llama."): value for key, value in header.metadata.items() if key.startswith("llama.")}
    metadata = {f"{architecture}.{key}": value for key, value in (own | keys).items() if value is not None}
    return header._replace(metadata=metadata | {"general.architecture": architecture})


@pytest.mark.parametrize(
    ("architecture", "keys", "thetas"),
    [
        ("llama", {}, {1e4}),
        ("llama", {"expert_count": 4, "expert_used_count": 2}, {1e6}),
        ("gemma3", {"attention.sliding_window": 8, "attention.sliding_window_pattern": 2}, {1e4, 1e6}),
        ("olmo2", {"attention.sliding_window": 8, "attention.sliding_window_pattern": 2}, {5e5}),
        ("smollm3", {}, {2e6}),
    ],
)
def test_with_no_rope_base_a_file_has_its_familys(file, architecture, keys, thetas):
    config = make_config(header_as(file, architecture, keys | {"rope.freq_base": None}))
    (file.parent / "config.json").write_text(json.dumps(config))
    assert {rope.theta for rope in ModelConfig.load(file.parent).decoder.ropes} == thetas


@pytest.mark.parametrize(
    ("architecture", "keys", "tensor", "sign"),
    [
        ("gemma3", {"rope.global.freq_base": 1e6}, None, "the key gemma3.rope.global.freq_base"),
        ("gemma3", {"attention.layer_norm_rms_epsilon": None}, None, "no key gemma3.attention"),
        ("gemma4", {}, "v.blk.0.attn_q.weight", "the tensor v.blk"),
        ("mistral3", {"vision.block_count": 2}, None, "the key mistral3.vision"),
        ("qwen3next", {}, "blk.0.ssm_dt", "the tensor blk.0.ssm_dt"),
        ("gptoss", {}, None, "the architecture gptoss"),
    ],
)
def test_ollamas_own_files_are_refused_as_such(file, architecture, keys, tensor, sign):
    header = header_as(file, architecture, keys)
    if tensor:
        header.tensors[tensor] = header.tensors["output_norm.weight"]
    with pytest.raises(ConfigError, match=f"Ollama's .* has {sign}.*use a file from llama.cpp's converter"):
        make_config(header)


def test_other_servers_load_formats_mean_auto(file, derivations):
    formats = [parse(Config, ["--load-format", name], prog="", description="")[0] for name in ("gguf", "safetensors")]
    hashes = {hash_checkpoint(resolve(str(file), flags.load_format), flags.load_format) for flags in formats}
    assert hashes == {hash_checkpoint(resolve(str(file)), "auto")}


def test_an_unknown_tokenizer_needs_another(tiny_model, tmp_path, derivations):
    metadata, tensors = convert(tiny_model)
    (path,) = write_gguf(tmp_path / "a.gguf", metadata | {"tokenizer.ggml.pre": "novel"}, tensors)
    with pytest.raises(ConfigError, match=r"'novel'.*--tokenizer-path"):
        resolve(str(path))
    assert 2 in ModelConfig.load(resolve(str(path), tokenizer_path=str(tiny_model))).eos_token_ids


def test_inspect_tells_the_size_as_stored_and_why_a_file_does_not_run(model, tmp_path, derivations):
    metadata, tensors = model
    types = {name: Type.Q4_0 for name, values in tensors.items() if values.ndim > 1}
    (path,) = write_gguf(tmp_path / "a.gguf", metadata, tensors, types)
    result = inspect_model(Config(model_path=str(path), device="cpu"))
    assert result.supported and not result.notes
    assert result.weight_bytes == sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
    write_gguf(path, metadata | {"general.architecture": "mamba"}, tensors)
    result = inspect_model(Config(model_path=str(path), device="cpu"))
    assert not result.supported and "mamba" in result.reason


@pytest.mark.slow
def test_servers_that_start_together_share_a_folder_and_do_not_import_the_reader(file, tmp_path):
    code = "import sys; from runtime.model.config import resolve; print(resolve(sys.argv[1]), 'gguf' in sys.modules)"
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}

    def start(_):
        return subprocess.check_output([sys.executable, "-c", code, file], cwd=ROOT, env=env, text=True)

    with ThreadPoolExecutor() as pool:
        outputs = set(pool.map(start, range(3)))
    (folder,) = (tmp_path / "cache/radixserve/gguf").iterdir()
    assert outputs == {f"{folder} False\n"}


@pytest.mark.slow
def test_a_refusal_comes_back_from_the_reading_process(file, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    os.truncate(file, 5000)
    with pytest.raises(ConfigError, match=r"^\S+tiny\.gguf is truncated or damaged"):
        resolve(str(file))
    assert not any((tmp_path / "cache/radixserve/gguf").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{}, {"tp_size": 2}], ids=["alone", "ranks"])
def test_an_engine_needs_nothing_but_the_file(tiny_model, tmp_path, derivations, flags):
    (path,) = write_gguf(tmp_path / "a.gguf", *convert(tiny_model))
    flags = flags | {"attention_backend": "torch", "dtype": "float32", "max_total_tokens": 512, "threads": 1}
    texts = []
    for model in path, tiny_model:
        with Engine(model, **flags) as engine:
            texts.append(engine.generate("Hello world!", {"temperature": 0, "max_new_tokens": 8})["text"])
    assert texts[0] == texts[1] != ""
