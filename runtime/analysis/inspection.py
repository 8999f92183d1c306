"""Tells from a model's config whether it runs and what fits, without downloading or loading a weight.

It asks the same functions that a starting server asks. Weights that are already here are checked by their headers.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from runtime.analysis.sizes.model_costs import costs_of_config
from runtime.checkpoint.files import missing_weight_files, read_json
from runtime.checkpoint.gguf.folder import RefusedFileError
from runtime.checkpoint.gguf.index import is_derived
from runtime.checkpoint.hub import find_folder, require_weights
from runtime.config import Config, kv_dtype_notice, named_kv_dtype
from runtime.errors import ConfigError
from runtime.execution import placement, sizing
from runtime.execution.loading import image_block_tokens
from runtime.execution.machine import Memory
from runtime.front.defaults import Defaults
from runtime.front.preparation import load_codec
from runtime.images.sight import Blindness, find_sight
from runtime.model.config import ModelConfig
from runtime.model.loader import check_cuts
from runtime.model.place import WHOLE, Place
from runtime.model.weights import Weights
from runtime.model.weights.opening import open_weights, weight_notices
from runtime.model.weights.sizes import is_quantized
from runtime.parallel.layout import check_layout
from runtime.scheduling.step import Limits

_OTHER_FORMATS = ".bin", ".pt", ".pth", ".gguf"
_ENDLESS = Memory(2**62, 2**62)

_UNCHECKED_WEIGHTS = "the weights are not here yet, so their format, types and shapes are unchecked"
_UNCOUNTED_IMAGE = "encoding an image takes more memory than is counted here; --language-model-only saves all of it"
_UNCOUNTED_STEP = "the pool may be smaller, if the largest step needs more memory than is left beside it"


@dataclass
class Inspection:
    """The fields of `radixserve inspect --json`. What cannot be known stays None."""

    model: str
    supported: bool = False
    reason: str | None = None  # why it is not supported
    architecture: str | None = None
    num_parameters: int | None = None
    dtype: str | None = None
    quantized: bool | None = None  # then `dtype` is that of the tensors which are not
    weight_bytes: int | None = None  # of the language model
    kv_dtype: str | None = None
    kv_bytes_per_token: int | None = None
    checkpoint_bytes: int | None = None  # what resuming at a position needs beside the KV of the tokens before it
    checkpoint_tokens: int | None = None  # the tokens of the pool whose room that takes
    window: int | None = None  # the tokens whose KV a checkpoint holds for the layers that slide; 0 if none does
    model_context_length: int | None = None
    sees_images: bool | None = None
    blindness: str | None = None  # why it sees none
    encoder_bytes: int | None = None  # the image encoder's weights, if it sees images
    device: str | None = None
    free_bytes: int | None = None
    fits: bool | None = None
    shortfall: str | None = None  # why it does not fit
    pool_tokens: int | None = None
    pool_bytes: int | None = None
    context_length: int | None = None
    max_running_requests: int | None = None
    sampling: str | None = None  # the defaults, in words
    notes: list[str] = field(default_factory=list)


def inspect_model(config: Config, memory_gb: float | None = None) -> Inspection:
    """`memory_gb` stands in for the free memory of a device, which then need not be in this machine."""
    sizing.check_sizes(config)
    device, memory = _device_and_memory(config, memory_gb)
    result = Inspection(config.model_path, device=device, free_bytes=memory.free_bytes)
    try:
        folder = find_folder(config.model_path, with_weights=False, revision=config.revision)
    except RefusedFileError as refusal:
        return _refused(result, refusal, refusal.config, config)
    values = read_json(folder / "config.json")  # with no config to read there is no verdict, only an error
    try:
        model = ModelConfig.load(folder).for_context(config.context_length)
        weights = _open_weights(config, model, folder)
        budget = _Budget(config, model, weights, device)
        budget.report_sizes(result)
        _check_prompts(config, model, folder)
        defaults = Defaults(config, model, folder)
        sight = find_sight(config, folder)
        check_layout(config, model)
        check_cuts(model.decoder, weights, config.tp_size)
        backend = placement.choose_backend(config.attention_backend, torch.device(device))
        if config.load_format != "dummy":
            _check_weight_files(config.model_path, model, folder)
        if not isinstance(sight, Blindness):
            result.encoder_bytes = budget.add_encoder(folder)
    except ConfigError as refusal:
        return _refused(result, refusal, values, config)
    result.supported = True
    result.sampling = str(defaults)
    result.sees_images = not isinstance(sight, Blindness)
    if isinstance(sight, Blindness):
        result.blindness = sight.reason or "the model reads only text"
    budget.report_fit(result, memory, image_block_tokens(config, folder, model))

    is_dummy = config.load_format == "dummy"
    notes = [
        _UNCHECKED_WEIGHTS if not is_dummy and _lacks_headers(folder) else "",
        *_context_notes(config, model, result.context_length),
        "" if is_dummy else model.unused_scales_notice(folder),
        kv_dtype_notice(config.kv_cache_dtype),
        defaults.notice,
        *weight_notices(config, model, weights, backend),
        f"config.json has keys that are unknown, and not applied: {model.unknown_keys!r}" if model.unknown_keys else "",
        _UNCOUNTED_IMAGE if result.fits and result.sees_images else "",
        _UNCOUNTED_STEP if result.fits and device.startswith("cuda") else "",
    ]
    result.notes += filter(None, notes)
    return result


def _check_prompts(config: Config, model: ModelConfig, folder: Path) -> None:
    model.check_context(config.context_length)
    model.check_tokenizer(folder, config.tokenizer_path)
    flags = "chat_template", "template_date", "tool_call_parser", "reasoning_parser", "lookback_blocks"
    has_prompt_flags = any(getattr(config, name) is not None for name in flags)
    if has_prompt_flags and (folder / "tokenizer.json").exists():
        load_codec(config, folder)  # only for its refusals; it is too slow to load for every model


def _context_notes(config: Config, model: ModelConfig, context_length: int | None) -> Iterator[str]:
    """`context_length` is the one that fits, if any does."""
    if context_length:
        if context_length < (config.context_length or 0):
            yield f"the pool is too small for --context-length {config.context_length}, which is cut to fit"
        yield model.rope_choice(context_length) or ""


def _refused(result: Inspection, refusal: ConfigError, values: dict[str, Any] | None, config: Config) -> Inspection:
    """A model that does not run still has the sizes that `simulate` would plan with, if its config tells them."""
    result.reason = str(refusal)
    if result.kv_bytes_per_token or not values:
        return result
    dtype = named_kv_dtype(config.kv_cache_dtype, "float16")
    with suppress(ConfigError):
        costs = costs_of_config(values, dtype, config.context_length)
        result.kv_dtype = dtype
        result.kv_bytes_per_token = costs.token_bytes
        result.checkpoint_tokens = costs.shape.slots
        result.checkpoint_bytes = costs.shape.slots * costs.token_bytes
        result.window = costs.shape.window
        if costs.estimate:
            result.notes.append(costs.estimate)
    return result


def _device_and_memory(config: Config, memory_gb: float | None) -> tuple[str, Memory]:
    if memory_gb is None:
        device = placement.choose_device(config.device)
        return str(device), placement.device_memory(device)
    if not 0 < memory_gb < 1e9:
        raise ConfigError(f"--memory-gb must be a positive number, not {memory_gb}")
    name = config.device
    if not re.fullmatch(r"cuda(:\d{1,2})?", name):  # a card need not be in this machine
        name = str(placement.choose_device(name))
    num_bytes = round(memory_gb * 1e9)
    return name, Memory(num_bytes, num_bytes)


def _check_weight_files(model_path: str, model: ModelConfig, folder: Path) -> None:
    """A folder with only a config is fine, but not one whose weights are in a format that we cannot read."""
    model.check_tensor_names(folder)
    if any(path.suffix in _OTHER_FORMATS for path in folder.iterdir()):
        require_weights(model_path, folder)


def _lacks_headers(folder: Path) -> bool:
    """Those of a GGUF model are fetched ahead of its weights."""
    return bool(missing_weight_files(folder)) and not is_derived(folder)


def _open_weights(config: Config, model: ModelConfig, folder: Path) -> Weights:
    """A server goes by the tensors. While those are not here, dummy ones stand in, which are as the config says."""
    if _lacks_headers(folder):
        config = replace(config, load_format="dummy")
    return open_weights(config, folder, model, torch.device("cpu"))


def _count_encoder_parameters(folder: Path) -> int:
    """Builds the vision tower with no memory behind it. Only a model that sees pays for these slow imports."""
    from transformers import AutoConfig

    from runtime.encoder.towers import TOWERS

    try:
        config = AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        with torch.device("meta"):
            tower = TOWERS[config.model_type](config)
    except Exception as error:  # a server refuses to start for any that its encoder meets
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"the image encoder cannot be built: {cause}; pass --language-model-only to serve only text"
        ) from None
    return sum(tensor.numel() for tensor in tower.state_dict().values())


class _Budget:
    """The memory that one model needs under these flags."""

    def __init__(self, config: Config, model: ModelConfig, weights: Weights, device: str) -> None:
        self._config = config
        self._model = model
        self._weights = weights
        self._device = device
        self._device_type = device.partition(":")[0]
        self._dtype = sizing.choose_dtype(config, model, weights.dtype, self._device_type)
        self._kv_dtype = sizing.choose_kv_dtype(config, self._dtype, self._device_type)
        self._encoder_bytes = 0

    def add_encoder(self, folder: Path) -> int:
        """Count the image encoder's weights from now on. Returns their bytes."""
        dtype = "float32"
        if self._device_type == "cuda":
            dtype = sizing.choose_dtype(self._config, self._model, self._model.dtype, "cuda")
        self._encoder_bytes = _count_encoder_parameters(folder) * getattr(torch, dtype).itemsize
        return self._encoder_bytes

    def report_sizes(self, result: Inspection) -> None:
        result.architecture = self._model.architectures[0]
        result.num_parameters = self._model.num_parameters
        result.dtype = self._dtype
        result.quantized = is_quantized(self._model.decoder, self._weights)
        result.weight_bytes = self._weight_bytes(WHOLE)
        result.kv_dtype = self._kv_dtype
        result.kv_bytes_per_token = self._model.kv_bytes_per_token(self._kv_dtype)
        result.checkpoint_tokens = self._model.checkpoint_slots(self._kv_dtype)
        result.checkpoint_bytes = result.checkpoint_tokens * result.kv_bytes_per_token
        result.window = self._model.window
        result.model_context_length = self._model.decoder.default_context

    def report_fit(self, result: Inspection, memory: Memory, block_tokens: int) -> None:
        try:
            limits = self._limits(memory, block_tokens)
        except ConfigError as shortfall:
            result.fits = False
            result.shortfall = str(shortfall)
            if not self._config.max_total_tokens:
                return
            try:
                limits = self._limits(_ENDLESS, block_tokens)  # the flags alone say what the pool would be
            except ConfigError:
                return  # it is too small for a request
        else:
            result.fits = True
        result.pool_tokens = limits.capacity
        result.pool_bytes = limits.capacity * self._model.kv_bytes_per_token(self._kv_dtype)
        result.context_length = limits.context_length
        result.max_running_requests = limits.max_running
        if result.fits and self._device == "cpu":
            one_replica = self._weight_bytes(WHOLE) + self._encoder_bytes + result.pool_bytes
            all_bytes = self._config.num_local_replicas * one_replica
            if all_bytes > memory.free_bytes:  # a server would start, as each replica checks only its own pool
                needed = sizing.gigabytes(all_bytes)
                result.fits = False
                result.shortfall = f"once their pools have filled, the replicas need {needed} in all"

    def _weight_bytes(self, place: Place) -> int:
        backend: str = self._config.attention_backend
        if backend == "auto":
            backend = placement.choose_backend(backend, torch.device(self._device))
        return sizing.count_weight_bytes(self._model, self._weights, place, self._dtype, backend, self._device_type)

    def _limits(self, memory: Memory, block_tokens: int) -> Limits:
        """Those of the rank with the least room. Each rank has a card of its own, but all share the host's memory."""
        config = self._config
        stages = [Place(config.tp_size, config.pp_size, stage * config.tp_size) for stage in range(config.pp_size)]
        stages.sort(key=self._weight_bytes, reverse=True)  # a shortfall should name the largest need
        by_stage = [self._limits_at(place, memory, block_tokens) for place in stages]
        return min(by_stage, key=lambda limits: limits.capacity)

    def _limits_at(self, place: Place, memory: Memory, block_tokens: int) -> Limits:
        config = self._config
        on_cpu = self._device_type == "cpu"
        num_sharing = config.num_ranks if on_cpu else 1
        weight_bytes = self._weight_bytes(place) * num_sharing
        num_replicas = config.num_local_replicas if on_cpu else 1
        encoder_bytes = self._encoder_bytes if on_cpu or place.rank == 0 else 0  # it is on a replica's first card
        loaded_bytes = (weight_bytes + encoder_bytes) * num_replicas
        sizing.check_weights_fit(loaded_bytes, memory, self._device)
        return sizing.choose_limits(
            config,
            on_gpu=self._device_type == "cuda",
            memory=Memory(memory.total_bytes, memory.free_bytes - loaded_bytes),
            weight_bytes=weight_bytes,
            token_bytes=self._model.kv_bytes_per_token(self._kv_dtype, place) * num_sharing,
            checkpoint_slots=self._model.checkpoint_slots(self._kv_dtype),
            window=self._model.window,
            model_context=self._model.decoder.default_context,
            image_block_tokens=block_tokens,
        )
