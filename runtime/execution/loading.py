"""From a checkpoint's folder to a warm runner: choose the kernels, load the weights, and size the pool."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace

from radix_kernels import load_backend
from runtime import memory
from runtime.config import Config
from runtime.execution.cards import check_card, fit_dtype_to_card, refusing_large_kernels
from runtime.execution.machine import usable_cores
from runtime.execution.placement import (
    choose_backend,
    choose_device,
    device_memory,
    set_torch_threads,
    warn_about_deterministic_mode,
)
from runtime.execution.runner import ModelRunner
from runtime.execution.sizing import (
    check_sizes,
    check_weights_fit,
    choose_dtype,
    choose_kv_dtype,
    choose_limits,
    count_weight_bytes,
)
from runtime.execution.warm_up import measure_working_bytes, warm_up
from runtime.images.sight import Blindness, find_sight
from runtime.model.config import ModelConfig
from runtime.model.loader import check_cuts
from runtime.model.place import WHOLE, Place, Ranks
from runtime.model.transformer import Transformer
from runtime.model.weights.opening import open_weights, weight_notices
from runtime.model.weights.sizes import is_quantized
from runtime.scheduling.step import Limits, RunnerInfo

log = logging.getLogger("radixserve")


def load_runner(config: Config, folder: Path, before_sizing: Callable[[], object] = lambda: None) -> ModelRunner:
    """`before_sizing` returns once all else that loads into the same memory is there."""
    loading = Loading(config, folder, ModelConfig.load(folder))
    model = loading.load_model()
    before_sizing()
    return loading.start_runner(model)


class Loading:
    """The three steps of a start, kept apart so that several ranks can wait for each other in between.

    The constructor is the first. It refuses all that can be refused before a weight is read.
    `num_sharing` is the number of ranks whose weights and pools lie in the same memory.
    """

    def __init__(
        self, config: Config, folder: Path, model: ModelConfig, place: Place = WHOLE, num_sharing: int = 1
    ) -> None:
        check_sizes(config)
        model.check_context(config.context_length)
        model = model.for_context(config.context_length)
        device = choose_device(config.device)
        self._config = config
        self._folder = folder
        self._model = model
        self._device = device
        self._backend_name = choose_backend(config.attention_backend, device)
        self._threads = config.threads or usable_cores()
        set_torch_threads(config, self._backend_name, self._threads)
        check_card(self._backend_name, device)
        warn_about_deterministic_mode(config, self._backend_name, device)

        self._weights = open_weights(config, folder, model, device, self._threads)
        check_cuts(model.decoder, self._weights, config.tp_size)
        dtype = choose_dtype(config, model, self._weights.dtype, device.type)
        self._dtype = fit_dtype_to_card(config, model, dtype, self._backend_name, device)
        own_bytes = count_weight_bytes(model, self._weights, place, self._dtype, self._backend_name, device.type)
        self._weight_bytes = own_bytes * num_sharing
        if place.rank == 0:
            for notice in weight_notices(config, model, self._weights, self._backend_name):
                log.warning("%s", notice)
        check_weights_fit(self._weight_bytes, device_memory(device), str(device))

    def load_model(self, ranks: Ranks | None = None) -> Transformer:
        backend = load_backend(
            self._backend_name,
            self._device,
            getattr(torch, self._dtype),
            threads=self._threads,
            deterministic=self._config.enable_deterministic_inference,
        )
        return Transformer(self._model, self._weights, self._dtype, backend, ranks)

    @refusing_large_kernels()
    def start_runner(self, model: Transformer, choose: Callable[..., Limits] = choose_limits) -> ModelRunner:
        """Give the pool its memory, and warm up. Ranks pass a `choose` by which they all get the same limits."""
        config = self._config
        on_gpu = self._device.type == "cuda"
        kv_dtype = choose_kv_dtype(config, self._dtype, self._device.type)
        token_bytes = self._model.kv_bytes_per_token(kv_dtype, model.place)
        checkpoint_slots = self._model.checkpoint_slots(kv_dtype)
        limits_for = partial(
            choose,
            config,
            on_gpu=on_gpu,
            memory=device_memory(self._device),
            weight_bytes=self._weight_bytes,
            token_bytes=token_bytes,
            checkpoint_slots=checkpoint_slots,
            window=self._model.window,
            model_context=self._model.decoder.default_context,
            image_block_tokens=image_block_tokens(config, self._folder, self._model),
        )
        info = RunnerInfo(
            limits=limits_for(working_bytes=0),
            device=str(self._device),
            backend=model.backend.name,
            dtype=self._dtype,
            quantized=is_quantized(self._model.decoder, self._weights),
            kv_dtype=kv_dtype,
            kv_bytes_per_token=token_bytes,
            checkpoint_bytes=checkpoint_slots * token_bytes,
            arithmetic=model.backend.arithmetic,
        )
        if on_gpu:
            working_bytes = measure_working_bytes(model, info)
            info = replace(info, limits=limits_for(working_bytes=working_bytes))
            torch.cuda.empty_cache()
        limits = replace(info.limits, doubling_position=_doubling_position(self._model))
        info = replace(info, limits=limits, rope_choice=self._model.rope_choice(limits.context_length))

        runner = ModelRunner(model, info)
        if model.backend.name == "triton" and not config.disable_cuda_graph:
            runner.use_graphs()
        warm_up(runner)
        memory.trim()  # what compiling and packing have left behind
        return runner


def image_block_tokens(config: Config, folder: Path, model: ModelConfig) -> int:
    """The longest image's tokens, if one step must compute an image whole because its tokens see each other. Else 0."""
    if not model.decoder.sees_ahead:
        return 0
    sight = find_sight(config, folder)
    return 0 if isinstance(sight, Blindness) else sight.block_tokens


def _doubling_position(model: ModelConfig) -> int:
    """The position at which attention has made a token twice as costly as the first, for the scheduler's pacing.

    A token takes one multiplication for each weight, and two for each query's element and each token that it sees.
    A window's cost does not grow, so it counts like weights. With no other attention, a token never costs double.
    """
    fixed = model.num_parameters
    for_each_key = 0
    for attention in model.decoder.attentions:
        heads = attention.heads
        if heads.window:
            fixed += 2 * heads.num_query * heads.size * heads.window
        else:
            for_each_key += 2 * heads.num_query * heads.size
    return max(fixed // for_each_key, 1) if for_each_key else 0
