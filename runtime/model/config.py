"""A checkpoint's config, read without torch, because the front process needs it too.

A `ModelConfig` describes only models that we compute exactly. Anything else is refused by name, before its weights
are downloaded.
"""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from runtime.checkpoint.files import (
    WEIGHT_INDEX,
    WEIGHTS,
    missing_weight_files,
    read_json,
    read_optional_json,
    tensor_names,
)
from runtime.checkpoint.gguf.index import is_derived, read_index
from runtime.checkpoint.gguf.types import BLOCK_TYPES
from runtime.checkpoint.hub import fetch_weights, find_folder, find_tokenizer
from runtime.checkpoint.keys import Keys, unsupported
from runtime.checkpoint.tokenizer_files import check_fit, raise_kept_refusal
from runtime.errors import ConfigError
from runtime.model import families
from runtime.model.decoder import Decoder
from runtime.model.place import WHOLE, Place
from runtime.model.pool import PoolLayout
from runtime.model.weights import ITEM_BYTES
from runtime.model.weights.methods import check_flag, quantization_files, read_scheme
from runtime.model.weights.names import has_quantized, is_unused_scale, match_parts
from runtime.model.weights.scheme import Scheme

log = logging.getLogger("radixserve")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    model_type: str
    architectures: tuple[str, ...]
    decoder: Decoder
    quantization: Scheme | None  # of safetensors weights
    dtype: str  # as the config states it, or bfloat16
    eos_token_ids: frozenset[int]
    unknown_keys: tuple[str, ...]

    @classmethod
    def load(cls, folder: Path) -> Self:
        keys = Keys(read_json(folder / "config.json"))
        model_type = keys.get("model_type", str, "")
        stated = keys.get("architectures", tuple[str, ...], ())
        family = families.find(model_type, stated)
        keys.expect("transformers_weights", WEIGHTS, WEIGHT_INDEX)  # names the file of weights that transformers loads
        decoder = families.describe(family, keys)
        text_dtype = _stated_dtype(keys.section("text_config"))
        dtype = _stated_dtype(keys) or text_dtype

        eos_ids = _eos_ids(keys) + _eos_ids(keys.section("text_config"))
        generation = read_optional_json(folder / "generation_config.json")
        eos_ids += _eos_ids(Keys(generation, "(generation_config.json) "))
        return cls(
            model_type=model_type,
            architectures=stated or (family.ARCHITECTURE,),
            decoder=decoder,
            quantization=read_scheme(folder, keys),
            dtype=dtype if dtype in ITEM_BYTES else "bfloat16",
            eos_token_ids=frozenset(token for token in eos_ids if 0 <= token < decoder.vocabulary.size),
            unknown_keys=tuple(keys.finish()),
        )

    @property
    def vocab_size(self) -> int:
        return self.decoder.vocabulary.size

    @property
    def hidden_size(self) -> int:
        return self.decoder.vocabulary.hidden_size

    @property
    def window(self) -> int:
        """The tokens that a checkpoint covers. It is 0 if no layer drops its KV."""
        return self.decoder.window if self.checkpoint_slots(self.dtype) else 0

    @property
    def num_parameters(self) -> int:
        """As they are stored. In memory, a tensor that serves in two places counts twice."""
        shapes = {weight.name: weight.shape for weight in self.decoder.weights()}
        return sum(map(math.prod, shapes.values()))

    def kv_bytes_per_token(self, dtype: str, place: Place = WHOLE) -> int:
        """The size of a slot of the pool."""
        layout = self.pool_layout(dtype)
        return layout.num_planes(place) * layout.cell.num_bytes

    def checkpoint_slots(self, dtype: str) -> int:
        """It is 0 for a model that can resume anywhere from its KV alone."""
        return self.pool_layout(dtype).checkpoint_slots

    def pool_layout(self, dtype: str) -> PoolLayout:
        return PoolLayout(self.decoder, 1 if dtype == "int8" else ITEM_BYTES[dtype])

    def for_context(self, context_length: int | None) -> Self:
        """The model as it runs: a dense one, if its window never slides. None stands for the default context."""
        if self.decoder.window < (context_length or self.decoder.default_context):
            return self
        return replace(self, decoder=self.decoder.without_window())

    def check_context(self, context_length: int | None) -> None:
        """Refuse a context in which we would not compute this model. None stands for the model's default."""
        context = context_length or self.decoder.default_context
        longest = min(rope.max_context for rope in self.decoder.ropes)
        if context > longest:
            raise ConfigError(f"--context-length {context} exceeds the model's {longest} positions")
        plain_up_to = self.decoder.dual_chunks_beyond
        if plain_up_to and context > plain_up_to:
            raise unsupported(
                f"dual_chunk_attention_config, which begins after {plain_up_to} tokens,", "a shorter context"
            )

    def check_tensor_names(self, folder: Path) -> None:
        """Refuse missing and unused weights, if the folder can tell their names yet."""
        if (names := tensor_names(folder)) is not None:
            match_parts(self.decoder, self.quantization, names)

    def check_quantization_flag(self, folder: Path, quantization: str) -> None:
        """For weights that are not here yet, by the best evidence that there is."""
        if is_derived(folder):
            tensors = read_index(folder).tensors.values()
            is_quantized = any(source.type in BLOCK_TYPES for tensor in tensors for source in tensor.sources)
        elif (names := tensor_names(folder)) is not None:
            is_quantized = has_quantized(names)
        elif quantization_files(folder):  # which may be leftovers
            return
        else:
            scheme = self.quantization
            is_quantized = scheme is not None and any(map(scheme.expected_reader, self.decoder.weights()))
        check_flag(quantization, is_quantized=is_quantized)

    def unused_scales_notice(self, folder: Path) -> str | None:
        if self.quantization and any(map(is_unused_scale, tensor_names(folder) or ())):
            return "the checkpoint's scales for activations or KV are not used; those of its weights are"
        return None

    def check_tokenizer(self, folder: Path, tokenizer_path: str | None) -> None:
        """Refuse a --tokenizer-path that does not fit, or the lack of one for a GGUF file that needs it."""
        if tokenizer_path is None:
            raise_kept_refusal(folder)
        else:
            check_fit(find_tokenizer(tokenizer_path), self.vocab_size)

    def rope_choice(self, context_length: int) -> str:
        """What the context length decides about the KV, in words. For most models it is nothing."""
        choices = {rope.scaling.choice(context_length) for rope in self.decoder.ropes}
        return "; ".join(sorted(choices - {""}))


def _stated_dtype(keys: Keys) -> str:
    return keys.get(keys.spelling("dtype", "torch_dtype"), str, "")


def _eos_ids(keys: Keys) -> list[int]:
    ids = keys.get("eos_token_id", int | list[int], [])
    return ids if isinstance(ids, list) else [ids]


def resolve(
    model_path: str,
    load_format: str = "auto",
    context_length: int | None = None,
    tokenizer_path: str | None = None,
    revision: str | None = None,
    quantization: str | None = None,
) -> Path:
    """The folder of a checkpoint that can run. It is downloaded if `model_path` is a hub name, and not yet cached."""
    needs_weights = load_format != "dummy"
    folder = find_folder(model_path, with_weights=needs_weights, revision=revision)
    model = ModelConfig.load(folder)
    model.check_context(context_length)
    model.check_tokenizer(folder, tokenizer_path)
    if needs_weights:
        model.check_tensor_names(folder)
        if quantization and missing_weight_files(folder):
            model.check_quantization_flag(folder, quantization)
        folder = fetch_weights(model_path, folder, needs_tokenizer=tokenizer_path is None, revision=revision)
        if notice := model.unused_scales_notice(folder):
            log.warning("%s", notice)
    if (folder / "adapter_config.json").exists():
        log.warning("the adapter in %s is not applied; merge it into the weights, unless that is done", model_path)
    if model.unknown_keys:
        log.warning("config.json has keys that radixserve does not know, and does not apply: %r", model.unknown_keys)
    return folder
