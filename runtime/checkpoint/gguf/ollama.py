"""Recognizes the files from Ollama's own converter.

They leave out what Ollama has built in, such as Gemma 3's RoPE scaling. Taken at their word, they give wrong answers.
"""

import re

from runtime.checkpoint.gguf.reader import Header
from runtime.checkpoint.keys import unsupported

_ARCHITECTURES = "gptoss", "olmo3"  # llama.cpp calls them gpt-oss and olmo2
_KEYS = re.compile(r"\w+\.((vision|audio|mm|rope\.global|rope\.local)\.|ssm\.v_head_reordered|rope\.mrope_)")
_TENSORS = re.compile(r"(v|a|mm|mtp)\.|blk\.\d+\.ssm_dt$")
_GEMMA_EPSILON = "gemma3.attention.layer_norm_rms_epsilon"


def refuse_ollamas(header: Header) -> None:
    if "token_embd.weight" in header.tensors and (sign := _sign(header)):  # an encoder's own file has such names too
        raise unsupported(
            f"Ollama's own variant of GGUF (this file has {sign})",
            "a file from llama.cpp's converter, such as a Hugging Face repository's NAME-GGUF:Q4_K_M",
        )


def _sign(header: Header) -> str | None:
    architecture = header.metadata.get("general.architecture")
    signs = [f"the architecture {architecture}"] if architecture in _ARCHITECTURES else []
    signs += [f"the key {key}" for key in header.metadata if key.startswith(f"{architecture}.") and _KEYS.match(key)]
    signs += [f"the tensor {name}" for name in header.tensors if _TENSORS.match(name)]
    if architecture == "gemma3" and _GEMMA_EPSILON not in header.metadata:
        signs.append(f"no key {_GEMMA_EPSILON}")
    return signs[0] if signs else None
