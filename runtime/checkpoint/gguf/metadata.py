"""Reads the keys that describe a GGUF file's model, and refuses any that was not read: all are about the maths."""

import re
from functools import cached_property
from typing import Any

import msgspec

from runtime.checkpoint.gguf.reader import Header
from runtime.checkpoint.keys import Count, Positive, unsupported
from runtime.errors import ConfigError

_REQUIRED: Any = object()

# Some writers state every key that they know. At these values, a key changes nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.scale": (0,),
    "attention.sliding_window": (0,),
    "attn_logit_softcapping": (0,),
    "expert_count": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_used_count": (0,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "pooling_type": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_log_multiplier": (0,),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
    "use_parallel_residual": (False,),
}
# Keys outside the architecture's own.
_HARMLESS = re.compile(r"(general|tokenizer|split|quantize|training|mradermacher|unsloth)\.(?!ggml\.suppress_tokens)")
_MATHS = re.compile(r"(prism|adapter|diffusion)\.")


class Metadata:
    """Its keys are named without the architecture before them."""

    def __init__(self, header: Header, architecture: str) -> None:
        self.tensors = header.tensors
        self.rope_factors = header.rope_factors
        self._prefix = f"{architecture}."
        self._values = header.metadata
        self._read: set[str] = set()

    def get(self, name: str, kind: Any, default: Any = _REQUIRED) -> Any:
        key = self._prefix + name
        self._read.add(key)
        if key not in self._values:
            if default is _REQUIRED:
                raise ConfigError(f"the GGUF file lacks the key {key}; convert the model again")
            return default
        try:
            return msgspec.convert(self._values[key], kind)
        except msgspec.ValidationError as error:
            raise self.invalid(name, str(error)) from None

    def count(self, name: str, default: Any = _REQUIRED) -> int:
        return self.get(name, Count, default)

    def size(self, name: str, default: Any = _REQUIRED) -> int:
        """A count that is part of some tensor's shape. Lists are made from these, so an absurd one must not pass."""
        size = self.count(name, default)
        if size > self.longest_dimension:
            raise self.invalid(name, "no tensor is that large")
        return size

    @cached_property
    def longest_dimension(self) -> int:
        return max(max(tensor.shape) for tensor in self.tensors.values())

    def number(self, name: str, default: Any = _REQUIRED) -> float:
        return self.get(name, Positive, default)

    def each_layer(self, name: str, num_layers: int, default: Any = _REQUIRED, kind: Any = Count) -> list[Any]:
        """A key may have one value for all layers, or a list."""
        values = self.get(name, kind | list[kind], default)
        if not isinstance(values, list):
            return [values] * num_layers
        if len(values) < num_layers:
            raise self.invalid(name, f"there are {num_layers} layers")
        return values[:num_layers]

    def expect(self, name: str, *values: Any) -> None:
        if self.get(name, Any, None) not in (None, *values):
            raise self.refusal(name)

    def pass_over(self, *names: str) -> None:
        self._read.update(self._prefix + name for name in names)

    def has_tensor(self, ending: str) -> bool:
        return any(name.endswith(f".{ending}") for name in self.tensors)

    def shape(self, tensor: str) -> tuple[int, ...]:
        if tensor not in self.tensors:
            raise ConfigError(f"the GGUF file lacks the tensor {tensor}; give one that holds a whole model")
        return self.tensors[tensor].shape

    def refusal(self, name: str) -> ConfigError:
        return self._refusal(self._prefix + name)

    def invalid(self, name: str, why: str) -> ConfigError:
        return ConfigError(f"{self._stated(self._prefix + name)} is not valid ({why}); convert the model again")

    def finish(self) -> list[str]:
        """Refuse the unread keys that may change the maths, and return those of which we know nothing."""
        unknown = []
        for key in self._values:
            if key in self._read or _HARMLESS.match(key):
                continue
            name = key.removeprefix(self._prefix)
            if name != key:
                self.expect(name, *_NEUTRAL.get(name, ()))
            elif _MATHS.match(key):
                raise self._refusal(key)
            else:
                unknown.append(key)
        return unknown

    def _refusal(self, key: str) -> ConfigError:
        return unsupported(self._stated(key), "a model without it")

    def _stated(self, key: str) -> str:
        return f"the GGUF key {key} = {str(self._values.get(key))[:80]}"
