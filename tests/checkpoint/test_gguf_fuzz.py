"""Whatever a GGUF file's header says, it loads or gets a `ConfigError`.

HYPOTHESIS_PROFILE=deep searches much longer.
"""

import math
import os
import resource
import shutil
import struct
import uuid
from contextlib import suppress

import gguf
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind
from hypothesis import given, note
from hypothesis import strategies as st

from runtime.analysis.inspection import inspect_model
from runtime.checkpoint.gguf.config import _ARCHITECTURES
from runtime.config import Config
from runtime.errors import ConfigError, InvalidRequestError
from runtime.execution.loading import load_runner
from runtime.front.preparation import load_codec
from runtime.model.config import resolve
from tests.support.families import GEMMA3, LLAMA, QWEN3_5, QWEN3_MOE, changed, write_case
from tests.support.gguf_files import convert
from tests.support.prompts import chat, user

pytestmark = pytest.mark.slow

FLAGS = {"device": "cpu", "attention_backend": "torch", "max_total_tokens": 4096, "max_running_requests": 1}
FLAGS |= {"context_length": 64, "threads": 1}
EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
SHARED = EXPERTS | {"expert_shared_feed_forward_length": 32}
# For the architectures that `convert` cannot write: the nearest that it can, and the keys to add. The rest are Llamas.
RELATIVES = {
    "gemma4": ("gemma3", {"attention.key_length_swa": 64, "attention.sliding_window_pattern": 2}),
    "glm4moe": ("qwen3moe", EXPERTS | {"expert_shared_count": 1}),
    "gpt-oss": ("qwen3moe", EXPERTS | {"attention.sliding_window": 8}),
    "granite": ("llama", {"logit_scale": 2.0}),
    "qwen2moe": ("qwen3moe", SHARED),
    "qwen35moe": ("qwen35", SHARED),
    "qwen3next": ("qwen35", SHARED),
}
KEY_GROUPS = [
    [key for key in vars(group).values() if isinstance(key, str) and "." in key and not key.startswith("gguf")]
    for group in (gguf.Keys.General, gguf.Keys.LLM, gguf.Keys.Attention, gguf.Keys.Rope, gguf.Keys.Tokenizer)
]
KEY_GROUPS += [
    ["split.no", "split.count", "split.tensors.count", "general.alignment", "{arch}.attention.recurrent_layers"]
]
NUMBERS = [0, 1, 2, 3, 7, 64, -1, 300, 10**6, 2**31 - 2, 2**31, 2**64 - 1, 0.5, 1e-30, 1e29, math.nan, math.inf]
TEXTS = ["", " ", "\0", "$A", "▁", "a b", "</s>", "<0xZZ>", "[PAD1]", "<|end|>", "<|return|>", "x" * 200_000]
TEXTS += ["llama", "gpt2", "gemma4", "none", "yarn", "linear", "first", "tekken"]
TEMPLATES = ["{{", "{% for %}", "{{ 1 / 0 }}", "{{ a.b.c }}", "{{ ''.__class__ }}", "{{ raise_exception('no') }}"]
TEMPLATES += ["{% for a in [1] %}" * 30 + "{% endfor %}" * 30, "{{ 1" + "0" * 5000 + " }}"]
TEMPLATES += ["{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "{% include 'a' %}", "{{" + "(" * 3000 + "}}"]
ODD_VALUES = [*NUMBERS, *NUMBERS, *TEXTS, True, False, [], [0], [1, 2], [True] * 9, [0.5] * 600, ["a"], [[1]]]
SIZES = [0, 1, 2, 31, 32, 256, 10**6, 2**31, 2**63]
TENSOR_NAMES = ["rope_freqs.weight", "rope_factors_long.weight", "output.weight", "blk.0.ssm_a", "blk.0.ssm_ba.weight"]
TENSOR_NAMES += ["blk.0.attn_qkv.weight", "blk.0.ffn_up_exps.bias", f"blk.{'9' * 5000}.attn_q.weight", "blk.9.a", ""]


def packed(value):
    """Its type's number, and its bytes."""
    if isinstance(value, str):
        return Kind.STRING, struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        kinds, items = zip(*map(packed, value), strict=True) if value else ([Kind.INT8], [])
        return Kind.ARRAY, struct.pack("<IQ", kinds[0], len(items)) + b"".join(items)
    if isinstance(value, bool):
        return Kind.BOOL, bytes([value])
    if isinstance(value, float):
        return Kind.FLOAT32, struct.pack("<f", value)
    return (Kind.INT64, struct.pack("<q", value)) if value < 2**63 else (Kind.UINT64, struct.pack("<Q", value))


def header_of(metadata, tensors):
    """And the size of the file. Unlike the `gguf` package, this writes whatever it is given."""
    pieces = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        kind, content = packed(value)
        pieces += [packed(key)[1], struct.pack("<I", kind), content]
    offset = 0
    for name, (shape, kind) in tensors.items():
        pieces += [packed(name)[1], struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), kind, offset)]
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        offset = min(offset + math.ceil(math.prod(shape) // block_weights * block_bytes / 32) * 32, 2**40)
    header = b"".join(pieces)
    return header, len(header) + 32 + offset


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By architecture: the metadata, and each tensor's shape and type."""
    made = {}
    for case in LLAMA, GEMMA3, QWEN3_5, QWEN3_MOE:
        metadata, tensors = convert(write_case(tmp_path_factory.mktemp("model"), changed(case, head_dim=64)))
        made[metadata["general.architecture"]] = (
            metadata,
            {name: (each.shape, Type.F32) for name, each in tensors.items()},
        )
    for architecture in sorted(_ARCHITECTURES.keys() - made.keys()):
        relative, keys = RELATIVES.get(architecture, ("llama", {}))
        metadata, tensors = made[relative]
        metadata = {key.replace(f"{relative}.", f"{architecture}."): value for key, value in metadata.items()}
        metadata |= {f"{architecture}.{key}": value for key, value in keys.items()}
        made[architecture] = metadata | {"general.architecture": architecture}, tensors
    return made


def outcome_of(folder, header, size):
    """Why the file is refused, or None if it loads. Its weights are a hole, which takes no room on the disk."""
    path = folder / f"{uuid.uuid4().hex}.gguf"
    path.write_bytes(header)
    os.truncate(path, size)
    config = Config(model_path=str(path), **FLAGS)
    peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    try:
        inspection = inspect_model(config, memory_gb=0.1)
        assert inspection.supported != bool(inspection.reason)
        if not inspection.fits:
            raise ConfigError(inspection.reason or inspection.shortfall)
        derived = resolve(str(path), context_length=config.context_length)
        codec = load_codec(config, derived)
        with suppress(InvalidRequestError):
            codec.encode(chat(user("Hello, é </s>")), "tenant")
        load_runner(config, derived)
    except ConfigError as error:
        assert str(error).encode()
        return str(error)
    finally:
        path.unlink()
        shutil.rmtree(os.environ["XDG_CACHE_HOME"] + "/radixserve", ignore_errors=True)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_kb < 500_000
    return None


def some_model(rng, models):
    """Half of the time, one whose tensors are right for it."""
    metadata, tensors = models[rng.choice(rng.choice([list(models)[:4], list(models)]))]
    return dict(metadata), dict(tensors)


def spoil_a_key(rng, metadata, tensors):
    key = rng.choice(rng.choice([list(metadata), list(metadata), rng.choice(KEY_GROUPS)]))
    key = key.replace("{arch}", str(metadata.get("general.architecture"))[:20])
    metadata[key] = rng.choice(ODD_VALUES)
    if rng.random() < 0.15:
        del metadata[key]
    return key, metadata.get(key)


def spoil_the_tokenizer(rng, metadata, tensors):
    metadata["tokenizer.ggml.model"] = rng.choice(["gpt2", "llama", "gemma4"])
    name, values = rng.choice([("tokens", TEXTS), ("merges", TEXTS), ("token_type", [0, 1, 2, 3, 4, 5, 6, 99])])
    table = metadata.get(f"tokenizer.ggml.{name}")
    if not isinstance(table, list):
        return None
    start = rng.choice([0, 1, 2, rng.randrange(600), len(table)])
    value = rng.choice(values)
    count = rng.choice([1, 1, 1, 600]) if name == "token_type" else 1
    metadata[f"tokenizer.ggml.{name}"] = table[:start] + [value] * count + table[start + rng.choice([0, count, 500]) :]
    return metadata["tokenizer.ggml.model"], name, start, value, count


def spoil_the_template(rng, metadata, tensors):
    template = str(metadata.get("tokenizer.chat_template"))
    place = rng.randint(0, len(template))
    metadata["tokenizer.chat_template"] = (
        template[:place] + rng.choice(TEMPLATES) + template[place + rng.randrange(9) :]
    )
    return metadata["tokenizer.chat_template"]


def spoil_a_tensor(rng, metadata, tensors):
    name = rng.choice(list(tensors))
    shape, kind = tensors.pop(name) if rng.random() < 0.3 else tensors[name]
    name = rng.choice([name, name, rng.choice(TENSOR_NAMES)])
    place = rng.randint(0, len(shape))
    resized = (*shape[:place], rng.choice(SIZES), *shape[place + 1 :])
    shape = rng.choice([shape, shape[1:], shape[::-1], (1, *shape), (math.prod(shape) % 2**64,), resized, resized])
    tensors[name] = shape, rng.choice([kind, kind, Type.Q8_0, rng.choice(list(gguf.GGML_QUANT_SIZES))])
    return name, tensors[name]


def spoilt_values(rng, models):
    metadata, tensors = some_model(rng, models)
    changes = [metadata["general.architecture"]]
    for _ in range(rng.choice([1, 1, 2, 3])):
        spoil = rng.choice([spoil_a_key] * 4 + [spoil_a_tensor] * 2 + [spoil_the_tokenizer, spoil_the_template])
        changes.append(repr(spoil(rng, metadata, tensors))[:300])
    return changes, *header_of(metadata, tensors)


def spoilt_bytes(rng, models):
    """The tokenizer's tables are most of a header, so most places are drawn from its two ends."""
    header, size = header_of(*some_model(rng, models))
    place = rng.choice([rng.randrange(1000), len(header) - rng.randrange(1000), rng.randrange(len(header))])
    content = rng.choice([rng.randbytes(1), b"\1", b"\x09", b"\xff" * 8, struct.pack("<Q", rng.choice(SIZES))])
    header = header[:place] + content + header[place + rng.choice([0, len(content), len(content)]) :]
    size = rng.choice([size, size, size, 2**36, place])
    return (place, content, size), header, size


def test_the_unspoilt_files_load(models, tmp_path, derivations):
    assert [outcome_of(tmp_path, *header_of(*model)) for model in list(models.values())[:4]] == [None] * 4


@pytest.mark.parametrize(
    ("architecture", "keys", "words"),
    [
        ("qwen35", {"qwen35.ssm.state_size": 2**31 - 1}, "state_size = 2147483647 is not valid (no tensor is"),
        ("phi3", {"phi3.attention.key_length": 10**6}, "key_length = 1000000 is not valid (no tensor is"),
        ("qwen3moe", {"qwen3moe.expert_count": 10**9}, "expert_count = 1000000000 is not valid (no tensor is"),
        ("llama", {"llama.context_length": "long"}, "context_length = long is not valid (Expected `int`"),
        ("llama", {"split.no": "a"}, "split.no or split.count is not a whole number"),
        ("llama", {"general.alignment": 0}, "general.alignment is not a power of two"),
        ("llama", {"tokenizer.chat_template": TEMPLATES[-1]}, "the chat template cannot be compiled"),
    ],
)
def test_an_absurd_value_is_named(models, tmp_path, derivations, architecture, keys, words):
    metadata, tensors = models[architecture]
    assert words in outcome_of(tmp_path, *header_of(metadata | keys, tensors))


def test_an_absurd_name_or_count_is_refused_at_once(models, tmp_path, derivations):
    metadata, tensors = models["llama"]
    named = tensors | {f"blk.{'9' * 5000}.attn_q.weight": ((32,), Type.F32)}
    assert "has a name of 5,018 characters" in outcome_of(tmp_path, *header_of(metadata, named))
    header, _ = header_of(metadata | {"general.tags": []}, {})
    endless = header[:-8] + struct.pack("<Q", 2**35)
    assert "the key 'general.tags' has 34,359,738,368 entries" in outcome_of(tmp_path, endless, 2**36)


@pytest.mark.parametrize("spoil", [spoilt_values, spoilt_bytes])
@given(rng=st.randoms(use_true_random=True))
def test_a_spoilt_header_loads_or_is_refused(models, tmp_path, derivations, spoil, rng):
    changes, header, size = spoil(rng, models)
    note(changes)
    outcome_of(tmp_path, header, size)
