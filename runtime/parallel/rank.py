"""Loads a rank's runner: the ordinary one, around the rank's part of the model.

Slots and rows have the same numbers on every rank.
A sampled token is known only to the last stage, so it returns through the scheduler, and no step has a `PENDING` one.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from runtime.config import Config
from runtime.errors import ConfigError
from runtime.execution.loading import Loading
from runtime.execution.machine import usable_cores
from runtime.execution.placement import choose_device
from runtime.execution.runner import ModelRunner
from runtime.execution.sizing import choose_limits
from runtime.model.config import ModelConfig
from runtime.model.place import Place
from runtime.parallel.group import Group
from runtime.scheduling.step import Limits


def rank_device(name: str, index: int, count: int) -> str:
    """The device of rank `index` of the `count` on a machine. A name like `cuda:2` gives the first of their cards."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if kind == "cpu":
        return name
    if kind != "cuda" or not (number or "0").isdecimal():
        raise ConfigError(f"--tp-size and --pp-size need --device cpu or cuda, not {name}")
    first = int(number or 0)
    num_cards = torch.cuda.device_count()
    if first + count > num_cards:
        raise ConfigError(
            f"{count} ranks from cuda:{first} on need {first + count} cards, but this machine has {num_cards}; "
            "lower --tp-size or --pp-size, or use --device cpu"
        )
    return f"cuda:{first + index}"


def load_rank(
    config: Config,
    folder: Path,
    model: ModelConfig,
    place: Place,
    meeting: str,
    index: int,
    count: int,
    before_sizing: Callable[[], object],
) -> ModelRunner:
    """All ranks call this together. This one is number `index` of the `count` on its machine."""
    device = choose_device(rank_device(config.device, index, count))
    threads = max((config.threads or usable_cores()) // count, 1)
    config = dataclasses.replace(config, device=str(device), threads=threads, disable_cuda_graph=True)
    group = Group(place, device, meeting, deterministic=config.enable_deterministic_inference)
    num_sharing = count if device.type == "cpu" else 1  # the ranks whose weights and pools lie in one memory

    def agree(config: Config, *, token_bytes: int, image_block_tokens: int, **measures: Any) -> Limits:
        """All ranks must have the same limits, so each takes the smallest that any has room for."""
        # A rank on another machine may lack the `vision` extra, and then knows of no images. So this takes the most.
        longest_image = -group.least([-image_block_tokens])[0]
        own = choose_limits(config, token_bytes=token_bytes * num_sharing, image_block_tokens=longest_image, **measures)
        names = "capacity", "context_length", "max_rows", "step_tokens"
        smallest = group.least([getattr(own, name) for name in names])
        sizes = dict(zip(names, smallest, strict=True))
        return replace(own, **sizes, steps_in_flight=place.pp_size, pipelined=True)

    loading = Loading(config, folder, model, place, num_sharing)
    group.barrier()  # free memory is measured before any rank has its weights, and again when all have
    transformer = loading.load_model(group)
    before_sizing()
    group.barrier()
    return loading.start_runner(transformer, agree)
