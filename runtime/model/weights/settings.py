"""Reads the settings in a quantized checkpoint's config, and refuses the values that no reader supports."""

import json
from typing import Any

from radix_kernels.layouts import is_span
from runtime.checkpoint.keys import Keys, unsupported
from runtime.model.weights.parts import Blocks

OTHER_WEIGHTS = "the model in 16 bits, or as GGUF, FP8, compressed-tensors, AWQ, GPTQ, MXFP4 or NVFP4"


def choice(keys: Keys, name: str, *values: Any) -> Any:
    """The key's value, which must be one of these. An absent key has the first. Case does not matter."""
    value = keys.get(name, Any, values[0])
    for known in values:
        if str(known).lower() == str(value).lower():
            return known
    supported = ", ".join(json.dumps(known) for known in values)
    raise unsupported(f"a quantized checkpoint with {name} = {json.dumps(value)[:80]}", f"one with {supported}")


def blocks_of(height: int, width: int) -> Blocks:
    """A width of -1 is a whole row."""
    if height < 1 or (width != -1 and not is_span(width)):
        what = f"a quantized checkpoint with a scale for each {height} x {width} weights"
        raise unsupported(what, "one with groups of 16, or of a multiple of 32")
    return Blocks(height, max(width, 0))
