"""Converts the values that vLLM and SGLang take into ours.

Each function passes on what it does not know, so that the check of the setting's type has the last word.
"""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeAlias

Conversion: TypeAlias = Callable[[Any], Any]  # it may return an `Instead` or `Several`, or raise a `ValueError`

_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_DTYPES = {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
}


class Instead(NamedTuple):
    """A value that comes with a notice, or that belongs to another setting than the flag's usual one."""

    value: Any
    notice: str = ""
    setting: str = ""


class Several(NamedTuple):
    """What one flag says about any number of settings, with one notice for them all."""

    parts: list[Instead]
    notice: str = ""


def count(value: Any) -> Any:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", value)):
        return int(Decimal(match[1]) * _UNITS[match[2]])
    return value


def context_length(value: Any) -> Any:
    return None if str(value).lower() in ("auto", "-1") else count(value)


def step_tokens(value: Any) -> Any:
    if str(value) == "-1":
        return Instead(None, "long prompts still run in chunks, of the default size")
    return count(value)


def dtype(value: Any) -> Any:
    name = str(value).lower().removeprefix("torch.")  # `Engine` may be given a torch.dtype
    return _DTYPES.get(name, name)


def log_level(value: Any) -> Any:
    name = str(value).lower()
    return "warning" if name == "warn" else name


def prefix_caching(is_on: bool) -> Any:
    return Instead(False, "prefixes are cached by default") if is_on else True


def generation_config(value: Any) -> Any:
    if value in ("auto", "vllm"):
        return Instead("model" if value == "auto" else "openai", setting="sampling_defaults")
    return value


def names(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value[0] if len(value) == 1 else tuple(value)
    return value


def json_text(value: Any) -> Any:
    """The settings that take JSON keep it as text."""
    if not isinstance(value, dict | list | tuple):
        return value
    try:
        return json.dumps(value)
    except TypeError as error:
        raise ValueError(f"it cannot be written as JSON ({error})") from None


def json_object(value: Any) -> Any:
    text = json_text(value)
    if isinstance(text, str):
        read_object(text)
    return text


def preferred_sampling(value: Any) -> Any:
    text = json_text(value)
    if isinstance(text, str) and "max_new_tokens" in read_object(text):  # SGLang lets a request go beyond it
        raise ValueError("max_new_tokens is not supported; in --override-generation-config it bounds every reply")
    return text


def image_limit(value: Any) -> Any:
    """A limit of 0 is how the peers' launch lines leave the image encoder out."""
    text = str(json_text(value))
    try:
        limit = read_object(text).get("image")
    except ValueError:  # older versions of vLLM take image=0,video=0
        limit = 0 if "image=0" in text.split(",") else None
    if isinstance(limit, dict):
        limit = limit.get("count")
    if limit == 0:
        return Instead(True, "no image is allowed, so it is taken as --language-model-only")
    return Several([], "only a limit of 0 images has an effect, since the limit on a request's images is fixed")


def read_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError(f"""expected a JSON object, quoted like '{{"key": false}}', but got {text[:80]!r}""")
    return value


def replacing(patterns: str, ours: str, reason: str) -> Conversion:
    """For a peer's choices that change only speed. `ours` stands in for each that matches one of the patterns."""

    def convert(value: Any) -> Any:
        if any(fnmatchcase(str(value).lower(), pattern) for pattern in patterns.split()):
            return Instead(ours, f"{value} is taken as {ours}, since {reason}")
        return value

    return convert
