"""Reads sizes from the config of a model of any family, each of which has its own names for them."""

from contextlib import suppress
from typing import Any

from runtime.errors import ConfigError

_LAYERS = "num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_transformer_layers", "decoder_layers"
_PARTS = "text_config", "llm_config", "language_config", "thinker_config", "lm_config", "vlm_config", "decoder"
_INNER = "attn_config", "ssm_cfg"  # objects whose keys count as the model's own
_MAX_LAYERS = 4096
_MAX_SIZE = 2**31


class ConfigSizes:
    """The language model's part of a config. A key whose value has an unexpected type counts as absent."""

    def __init__(self, values: dict[str, Any]) -> None:
        values = _with_defaults(values)
        while part := next((name for name in _PARTS if isinstance(values.get(name), dict)), None):
            outer = {name: value for name, value in values.items() if name not in _PARTS}
            values = outer | _with_defaults(values[part])
        for name in _INNER:
            if isinstance(values.get(name), dict):
                values = values[name] | values
        self.values = values
        self._by_layer = {
            int(layer): own
            for layer, own in self.section("per_layer_config").items()
            if layer.isdecimal() and isinstance(own, dict)
        }
        self.model_type = str(values.get("model_type"))
        listed = self.items("layer_types", "layers_block_type")
        self.num_layers = (
            self.count(*_LAYERS, "num_blocks", "num_decoder_layers", "layers") or len(listed) or self.need(*_LAYERS)
        )
        if self.num_layers > _MAX_LAYERS:
            raise ConfigError(f"config.json is not valid: it has {self.num_layers:,} layers")

    def count(self, *names: str, layer: int = 0) -> int:
        """The first of these keys that is a positive number, or a list with one for each layer. With none, 0."""
        for name in names:
            value = self._by_layer.get(layer, {}).get(name, self.values.get(name))
            if isinstance(value, list) and layer < len(value):
                value = value[layer]
            if isinstance(value, int | float) and not isinstance(value, bool) and 1 <= value < _MAX_SIZE:
                return int(value)
        return 0

    def need(self, *names: str, layer: int = 0) -> int:
        if count := self.count(*names, layer=layer):
            return count
        raise ConfigError(
            f"config.json has no {names[0]}, under any name that we know, so the size of its KV cannot be told; "
            "add that key, or leave out --model and count in tokens"
        )

    def items(self, *names: str) -> list[Any]:
        """The first of these keys that is a list. A string stands for the list of its letters."""
        values = (self.values.get(name) for name in names)
        return next((list(value) for value in values if value and isinstance(value, list | str)), [])

    def section(self, name: str) -> dict[str, Any]:
        value = self.values.get(name)
        return value if isinstance(value, dict) else {}

    @property
    def hidden_size(self) -> int:
        return self.need("hidden_size", "n_embd", "n_embed", "d_model", "model_dim", "emb_dim", "dim")

    def num_heads(self, layer: int = 0) -> int:
        names = "num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "decoder_attention_heads"
        return self.need(*names, layer=layer)


def _with_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """A config may leave out what its family takes for granted."""
    from runtime.model import families

    with suppress(ConfigError):
        return families.find(str(values.get("model_type")), ()).DEFAULTS | values
    return values
