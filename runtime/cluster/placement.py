"""What each replica asks of a Ray cluster: its cards, or its share of a node's cores."""

import dataclasses
import math
from typing import Any

from runtime.config import Config
from runtime.errors import ConfigError


def place(config: Config, nodes: list[dict[str, float]]) -> tuple[Config, dict[str, Any]]:
    """Returns the settings of one replica and the options of its actor, given the resources of each node."""
    if config.device.startswith("cuda:"):
        raise ConfigError("Ray picks each replica's cards; use --device cuda, and CUDA_VISIBLE_DEVICES to limit them")
    has_cards = any(node.get("GPU") for node in nodes)
    if config.device == "cuda" or (config.device == "auto" and has_cards):
        # Too few cards are no error, because a cluster may grow.
        return dataclasses.replace(config, device="cuda"), {"num_gpus": config.num_ranks, "num_cpus": 0}

    cores_by_node = [node["CPU"] for node in nodes if node.get("CPU")] or [1]
    replicas_per_node = math.ceil(config.dp_size / len(cores_by_node))
    share = min(cores_by_node) / replicas_per_node
    threads = config.threads or max(int(share), 1)
    # With more replicas than cores each asks for a fraction. Ray would round it up, and leave one without a place.
    num_cpus = min(threads, int(share)) if share >= 1 else math.floor(share * 1000) / 1000
    device = "cpu" if config.device == "auto" else config.device
    return dataclasses.replace(config, device=device, threads=threads), {"num_cpus": num_cpus}
