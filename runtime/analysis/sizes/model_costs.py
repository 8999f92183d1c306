"""What a replay must know of a model: the size of a token, and of a checkpoint.

They come from the model's own layers if we know its family, and are otherwise estimated from its config.
"""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, get_args

from radix.tree.checkpoints import MAX_CHECKPOINT_SLOTS
from runtime.analysis.sizes.footprint import Footprint, estimate_footprint
from runtime.config import KvDType, named_kv_dtype
from runtime.errors import ConfigError

_TOKENS_PER_STATE = 4096  # of a model with no attention. The pool has no token that costs nothing


class CheckpointShape(NamedTuple):
    """The arguments of a `RadixCache` that say so. A dense model has neither."""

    slots: int = 0
    window: int = 0

    @property
    def window_slots(self) -> int:
        """What a token in the window takes, beside its own slot."""
        return self.slots // self.window if self.window else 0


DENSE = CheckpointShape()


class ModelCosts(NamedTuple):
    token_bytes: int
    shape: CheckpointShape
    estimate: str = ""  # if they are one: what was assumed


def is_config_file(model: str) -> bool:
    return model.endswith(".json") and Path(model).expanduser().is_file()


def model_costs(model: str, kv_cache_dtype: KvDType = "auto") -> ModelCosts:
    """With the default context. `auto` is 16-bit KV."""
    from runtime.checkpoint.files import read_json
    from runtime.checkpoint.gguf.folder import RefusedFileError
    from runtime.checkpoint.hub import find_folder

    if kv_cache_dtype not in get_args(KvDType):
        raise ConfigError(f"--kv-cache-dtype must be one of {', '.join(get_args(KvDType))}, not {kv_cache_dtype!r}")
    dtype = named_kv_dtype(kv_cache_dtype, "float16")
    if is_config_file(model):
        return costs_of_config(read_json(Path(model).expanduser()), dtype)
    try:
        folder = find_folder(model, with_weights=False)
    except RefusedFileError as refusal:
        if not refusal.config:
            raise
        return costs_of_config(refusal.config, dtype)
    return costs_of_config(read_json(folder / "config.json"), dtype)


def checkpoint_shape_of(model: str | None) -> CheckpointShape:
    """A model whose config tells no sizes may still lend its template, and is then taken to need no checkpoints."""
    try:
        return model_costs(model).shape if model else DENSE
    except ConfigError:
        return DENSE


def costs_of_config(values: dict[str, Any], dtype: str, context_length: int | None = None) -> ModelCosts:
    """`values` is a config.json, of a model that need not run here."""
    from runtime.checkpoint.keys import Keys
    from runtime.model import families
    from runtime.model.place import WHOLE
    from runtime.model.pool import PoolLayout
    from runtime.model.weights import ITEM_BYTES

    item_bytes = 1 if dtype == "int8" else ITEM_BYTES[dtype]
    # Neither the format of the weights nor the class around the layers changes what those keep.
    with suppress(ConfigError):
        keys = Keys(values)
        decoder = families.describe(families.find(keys.get("model_type", str, ""), ()), keys)
        keys.finish()
        if decoder.window >= (context_length or decoder.default_context):
            decoder = decoder.without_window()
        layout = PoolLayout(decoder, item_bytes)
        slots = layout.checkpoint_slots
        return ModelCosts(
            layout.num_planes(WHOLE) * layout.cell.num_bytes, CheckpointShape(slots, decoder.window if slots else 0)
        )
    return _in_slots(estimate_footprint(values, item_bytes, context_length))


def _in_slots(footprint: Footprint) -> ModelCosts:
    """As the pool would hold it: all that a model keeps is cut to fill slots of a token's size."""
    token_bytes = footprint.token_bytes or math.ceil(footprint.state_bytes / _TOKENS_PER_STATE)
    assumed = list(footprint.assumed)
    if not footprint.token_bytes:
        assumed.append(f"no layer keeps KV, so a token counts as 1/{_TOKENS_PER_STATE:,} of a state")
    window_slots = math.ceil(footprint.window_token_bytes / token_bytes)
    state_slots = math.ceil(footprint.state_bytes / token_bytes)
    window = 0 if state_slots else footprint.window  # beside a state, a window is copied like one
    shape = CheckpointShape(state_slots + window_slots * footprint.window, window)
    if shape.slots > MAX_CHECKPOINT_SLOTS:
        raise ConfigError(
            f"by config.json, a checkpoint would take the room of {shape.slots:,} tokens; check its sizes"
        )
    estimate = f"the model's sizes are estimated from its config, as {token_bytes:,} bytes for a token"
    if shape.slots:
        estimate += f" and {shape.slots * token_bytes:,} for a checkpoint"
    return ModelCosts(token_bytes, shape, f"{estimate}. Assumed: {'; '.join(assumed)}")
