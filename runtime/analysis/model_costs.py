"""What a replay must know of a model: the size of a token, and of a checkpoint."""

from typing import NamedTuple, get_args

from runtime.config import KvDType, named_kv_dtype
from runtime.errors import ConfigError


class CheckpointShape(NamedTuple):
    """The arguments of a `RadixCache` that say so. A dense model has neither."""

    slots: int = 0
    window: int = 0

    @property
    def window_slots(self) -> int:
        """What a token in the window takes, beside its own slot."""
        return self.slots // self.window if self.window else 0


DENSE = CheckpointShape()


def model_costs(model: str, kv_cache_dtype: KvDType = "auto") -> tuple[int, CheckpointShape]:
    """The bytes of a token, and the shape of a checkpoint, with the default context. `auto` is 16-bit KV."""
    from runtime.checkpoint.hub import find_folder
    from runtime.model.config import ModelConfig

    if kv_cache_dtype not in get_args(KvDType):
        raise ConfigError(f"--kv-cache-dtype must be one of {', '.join(get_args(KvDType))}, not {kv_cache_dtype!r}")
    dtype = named_kv_dtype(kv_cache_dtype, "float16")
    config = ModelConfig.load(find_folder(model, with_weights=False)).for_context(None)
    return config.kv_bytes_per_token(dtype), CheckpointShape(config.checkpoint_slots(dtype), config.window)
