"""Which part of the model each rank holds. There is no torch here: the core needs it too.

Ranks are numbered stage by stage, so the tensor-parallel ranks of a stage, which talk the most, are neighbours.
"""

from collections.abc import Callable
from dataclasses import dataclass

from runtime.config import Config
from runtime.errors import ConfigError
from runtime.model.config import ModelConfig


def _splits_tensors(model: ModelConfig, size: int) -> bool:
    kv_heads = model.num_key_value_heads
    splits_kv = kv_heads % size == 0 or size % kv_heads == 0
    return splits_kv and model.num_attention_heads % size == 0 and model.intermediate_size % size == 0


def _splits_layers(model: ModelConfig, size: int) -> bool:
    return model.num_hidden_layers % size == 0


def check_layout(config: Config, model: ModelConfig) -> None:
    def choices(splits: Callable[[ModelConfig, int], bool], most: int) -> str:
        return ", ".join(str(size) for size in range(1, most + 1) if splits(model, size))

    if not _splits_tensors(model, config.tp_size):
        raise ConfigError(
            f"--tp-size {config.tp_size} does not divide this model ({model.num_attention_heads} attention heads, "
            f"{model.num_key_value_heads} KV heads, an MLP of width {model.intermediate_size}); "
            f"use one of {choices(_splits_tensors, model.num_attention_heads)}"
        )
    if not _splits_layers(model, config.pp_size):
        raise ConfigError(
            f"--pp-size {config.pp_size} does not divide this model's {model.num_hidden_layers} layers; "
            f"use one of {choices(_splits_layers, model.num_hidden_layers)}"
        )


def _piece(total: int, index: int, count: int) -> range:
    """With fewer things than pieces, neighbouring pieces hold the same one."""
    first = total * index // count
    return range(first, first + max(total // count, 1))


@dataclass(frozen=True)
class Place:
    model: ModelConfig
    tp_size: int
    pp_size: int
    rank: int

    @property
    def stage(self) -> int:
        return self.rank // self.tp_size

    @property
    def part(self) -> int:
        """Its number within its stage."""
        return self.rank % self.tp_size

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.pp_size - 1

    @property
    def layers(self) -> range:
        return _piece(self.model.num_hidden_layers, self.stage, self.pp_size)

    @property
    def query_heads(self) -> range:
        return _piece(self.model.num_attention_heads, self.part, self.tp_size)

    @property
    def kv_heads(self) -> range:
        return _piece(self.model.num_key_value_heads, self.part, self.tp_size)

    @property
    def mlp_units(self) -> range:
        return _piece(self.model.intermediate_size, self.part, self.tp_size)

    @property
    def vocabulary(self) -> range:
        """The same number of ids on every rank, so the last piece may reach past the model's."""
        size = -(-self.model.vocab_size // self.tp_size)
        return range(self.part * size, (self.part + 1) * size)

    @property
    def num_parameters(self) -> int:
        """Of the matrices, as in `ModelConfig`."""
        model = self.model
        layer = 2 * (len(self.query_heads) + len(self.kv_heads)) * model.head_dim + 3 * len(self.mlp_units)
        tables = min(self.is_first + self.is_last, 1 if model.tie_word_embeddings else 2)
        return model.hidden_size * (len(self.layers) * layer + tables * len(self.vocabulary))
