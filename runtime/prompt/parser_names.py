"""Tells the name of a parser in vLLM or SGLang, for a format that is not known here, from a typing error."""

_BEGINNINGS = (
    "apertus beam cohere deepseek_v deepseekv dots ergo ernie flint functiongemma gigachat granite hf holo2 hunyuan "
    "hy_v inkling intern iquest jamba k2_ kimi lfm2 ling longcat mimo minicpm minimax muse nanbeige nano_v3 plamo "
    "poolside qwen3_json qwen4 response_template ripple seed_oss spark step trinity xing zaya zyphra"
)


def is_peers_name(name: str) -> bool:
    """`name` is in small letters, with underscores."""
    return name.startswith(tuple(_BEGINNINGS.split()))
