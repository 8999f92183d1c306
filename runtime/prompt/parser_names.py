"""Reads the value of --tool-call-parser or --reasoning-parser."""

import logging
from collections.abc import Mapping
from typing import TypeVar

from runtime.errors import ConfigError

log = logging.getLogger("radixserve")

T = TypeVar("T")

# How vLLM's and SGLang's names for other formats begin. Such a name gets a warning, where a typing error is refused.
_OTHER_FORMATS = (
    "apertus beam cohere deepseek_v deepseekv dots ergo ernie flint functiongemma gigachat granite hf holo2 hunyuan "
    "hy_v inkling intern iquest jamba k2_ kimi lfm2 ling longcat mimo minicpm minimax muse nanbeige nano_v3 plamo "
    "poolside qwen3_json qwen4 response_template ripple seed_oss spark step trinity xing zaya zyphra"
)


def find_by_name(flag: str, name: str | None, table: Mapping[tuple[str, ...], T]) -> T | None:
    """The entry of `table` that has this among its names. None leaves the choice to the chat template."""
    key = (name or "auto").lower().replace("-", "_")
    for names, entry in table.items():
        if key in names:
            return entry
    if key.startswith(tuple(_OTHER_FORMATS.split())):
        log.warning("%s %s is not known here, so the format is found from the chat template", flag, name)
    elif key != "auto":
        choices = ", ".join(names[0] for names in table)
        raise ConfigError(f"{flag} must be auto or one of {choices}, not {name!r}")
    return None
