"""Tiny GGUF files, written by the gguf package, which also supplies the names of their tensors."""

import json
import math
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from runtime.checkpoint.gguf.derive import write_folder
from tests.support.families import CONTEXT, read_tensors
from tests.support.models import CHAT_TEMPLATE, EOS, SPECIAL_TOKENS

_ARCHITECTURES = {"llama": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3", "qwen3_5_text": "qwen35"}
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "rope_local_base_freq": "rope.freq_base_swa",
    "sliding_window_pattern": "attention.sliding_window_pattern",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
# Where a block has its float16 factors, and about what they are multiplied with.
_FACTORS = {Type.Q4_K: (slice(0, 4), 400), Type.Q5_K: (slice(0, 4), 800), Type.Q6_K: (slice(208, 210), 1500)}


def convert(folder):
    """The metadata and the float32 tensors of a checkpoint, for the four families that differ most."""
    config = json.loads((folder / "config.json").read_text())
    config |= config.get("rope_parameters", {})
    architecture = _ARCHITECTURES[config["model_type"]]
    keys = {key: config[name] for name, key in _KEYS.items() if name in config}
    if architecture == "gemma3":
        keys |= {"attention.sliding_window": config["sliding_window"], "rope.scaling.factor": 8.0}
    if architecture == "qwen35":
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        keys["rope.dimension_count"] = config["head_dim"] // 4
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": keys[key] for key in keys}

    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config["num_hidden_layers"])
    tensors = {}
    originals = read_tensors(folder)
    for name in sorted(originals, key=lambda name: [int(number) for number in re.findall(r"\d+", name)]):
        values = _converted(architecture, config, name, originals[name].float().numpy())
        stacked = re.sub(r"experts\.\d+", "experts", name).replace("dt_bias", "dt_proj.bias")
        new_name = names.get_name(stacked, try_suffixes=[".weight", ".bias"])
        tensors[new_name] = [*tensors.get(new_name, []), values] if "experts" in name else values
    return metadata | _vocabulary(folder), {name: np.array(values) for name, values in tensors.items()}


def _converted(architecture, config, name, values):
    if architecture == "llama" and re.search("[qk]_proj", name):
        return _swapped(values.reshape(-1, 2, config["head_dim"] // 2, *values.shape[1:]), 1).reshape(values.shape)
    if architecture in ("gemma3", "qwen35") and "norm" in name and "linear_attn" not in name:
        return values + 1
    if "linear_attn" not in name or "norm" in name:
        return values

    def tiled(rows):
        num_keys = config["linear_num_key_heads"]
        return _swapped(rows.reshape(num_keys, config["linear_num_value_heads"] // num_keys, -1), 0).reshape(rows.shape)

    if "out_proj" in name:
        return tiled(values.T).T
    first = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] if re.search("qkv|conv", name) else 0
    values = np.concatenate([values[:first], tiled(values[first:])]).squeeze()
    return -np.exp(values) if "A_log" in name else values


def _swapped(values, axis):
    return values.swapaxes(axis, axis + 1)


def _vocabulary(folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in SPECIAL_TOKENS else 1 for token in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def encode(values, kind):
    """The package cannot encode the K types, so those get random blocks, whose weights are about as large."""
    if kind not in _FACTORS:
        return gguf.quantize(np.ascontiguousarray(values), kind)
    random = np.random.default_rng(values.size)
    blocks = random.integers(256, size=(values.size // 256, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    place, level = _FACTORS[kind]
    factors = random.uniform(0.5, 1.5, (len(blocks), 2)) * values.std() / level * [1, level / 50]
    blocks[:, place] = factors.astype(np.float16).view(np.uint8)[:, : place.stop - place.start]
    return blocks.reshape(*values.shape[:-1], -1)


def write_gguf(path, metadata, tensors, types=None, **options):
    """Returns the files. `types` has those that are not F32, and `options` are the writer's."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        kind = (types or {}).get(name, Type.F32)
        writer.add_tensor(name, values if values.dtype == np.uint8 else encode(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)


def read_gguf(paths):
    """The metadata, and the tensors as the package dequantizes them."""
    readers = [gguf.GGUFReader(path) for path in paths]
    fields = readers[0].fields
    metadata = {key: field.contents() for key, field in fields.items() if not key.startswith(("GGUF.", "split."))}
    tensors = [tensor for reader in readers for tensor in reader.tensors]
    return metadata, {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in tensors}


def mixed_types(tensors):
    """Each type in turn, for the matrices whose rows it fits. So no two neighbours are alike."""
    kinds = ["Q4_K", "Q8_0", "Q6_K", "Q4_0", "Q5_K", "Q5_1", "MXFP4", "F16", "Q4_1", "Q5_0", "BF16"]
    types = {}
    for name in sorted(tensors):
        if tensors[name].ndim > 1 and not re.search("gate_inp|conv1d|bias", name):
            fitting = (kind for kind in kinds if tensors[name].shape[-1] % gguf.GGML_QUANT_SIZES[Type[kind]][0] == 0)
            kinds.append(kinds.pop(kinds.index(next(fitting))))
            types[name] = Type[kinds[-1]]
    return types


def derived(paths):
    """As `resolve` makes it, but with no process and outside the user's cache."""
    folder = paths[0].with_suffix(".derived")
    write_folder(folder, paths)
    return folder


def quantized_and_widened(folder, metadata, tensors, types):
    """The derived folders of a quantized file, and of one that has its values in float32."""
    paths = write_gguf(folder / "quantized.gguf", metadata, tensors, types)
    return derived(paths), derived(write_gguf(folder / "widened.gguf", metadata, read_gguf(paths)[1]))


def logprobs(folder, **flags):
    """Those of each token of a prompt that is several windows long."""
    from runtime.config import Config
    from runtime.execution.loading import load_runner
    from tests.support.driver import Driver, random_prompt

    sizes = {"context_length": CONTEXT, "max_total_tokens": 20_000, "max_running_requests": 1, "threads": 1}
    exact = {"device": "cpu", "attention_backend": "torch", "dtype": "float32", "kv_cache_dtype": "float32"}
    runner = load_runner(Config(**sizes | exact | flags), folder)
    outcome = Driver(runner).generate(random_prompt(100), max_new_tokens=0, score_from=1, top_logprobs=0)
    scores = [score.logprob for score in outcome.scores]
    assert len(scores) == 99 and all(map(math.isfinite, scores))
    return scores
