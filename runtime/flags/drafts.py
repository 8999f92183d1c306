"""Converts the ways in which vLLM and SGLang ask for speculative decoding. Every method becomes our suffix drafts."""

from typing import Any

from runtime.flags.values import Instead, Several, json_text, read_object, replacing

_SAME_METHODS = "suffix", "ngram", "[ngram]", "ngram_gpu"
_OTHER_METHODS = "eagle* nextn standalone *mtp medusa mlp_speculator draft_model dflash* dspark lookahead"
_REASON = "no draft model is loaded; suffix drafts repeat text that was seen"
_LENGTH = "speculative_num_draft_tokens"


def method(value: Any) -> Any:
    """As in SGLang, `Engine` may be given None for no drafts."""
    name = str(value).lower()
    if name in _SAME_METHODS:
        return "suffix"
    if name in ("auto", "none"):
        return name
    return replacing(_OTHER_METHODS, "suffix", _REASON)(value)


def length(value: Any) -> Any:
    return Several([]) if value is None else value


def vllm_config(value: Any) -> Several:
    """vLLM's one JSON object has both of our settings."""
    keys = {} if value is None else read_object(str(json_text(value)))
    keys = {key: each for key, each in keys.items() if each is not None}
    parts = []
    notices = []
    if "num_speculative_tokens" in keys:
        parts.append(Instead(keys.pop("num_speculative_tokens"), setting=_LENGTH))
    if named := keys.pop("method", None) or keys.pop("model", None):  # without a method, vLLM finds it from the model
        ours = method(named)
        if ours not in ("auto", "suffix", "none"):
            ours = "suffix"
            notices.append(f"{ascii(named)[:80]} is taken as suffix, since {_REASON}")
        parts.append(Instead(ours))
    if keys:
        notices.append(f"suffix drafts have no use for {', '.join(map(ascii, keys))}")
    return Several(parts, "; ".join(notices))
