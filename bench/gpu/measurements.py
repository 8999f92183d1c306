"""What the GPU benchmark runs. Each measurement gives figures, from which `rows` makes the table."""

from dataclasses import replace
from typing import NamedTuple

from bench.gpu import models
from radix_kernels.interface import Heads

EXPERT_STEP_SIZES = (1, 64, 4096)
PRODUCT_STEP_SIZES = (1, 16, 64, 4096)
PRODUCT_FORMATS = ("q4_0", "q4_k", "awq", "q8_0", "fp8")
LLAMA_HEADS = models.attention_heads(models.LLAMA_8B)
WIDE_HEADS = models.attention_heads(models.QWEN35_27B)
WINDOW_HEADS = models.attention_heads(models.GEMMA4_26B_A4B)
WIDEST_HEADS = models.global_heads(models.GEMMA4_26B_A4B)
SINK_HEADS = models.attention_heads(models.GPT_OSS_20B_CUT)
NARROW_HEADS = replace(SINK_HEADS, window=None)
IMAGE_HEADS = Heads(16, 8, 128, sees_ahead=True)  # of Gemma-3-27B's full layers, on one of two cards
# The second's window is shorter than an image.
IMAGE_WINDOW_HEADS = replace(WINDOW_HEADS, sees_ahead=True), replace(SINK_HEADS, sees_ahead=True)
WINDOW_CONTEXTS = (4096, 32_768, 262_144)
# Replies to prompts of these lengths cross a restart of the softmax, the edge of Gemma's window, or neither.
DRAFTED_PROMPTS = (9, 490, 1000, 2030)
DELTA_HEADS = models.delta_heads(models.QWEN35_27B)


class Measurement(NamedTuple):
    """A function of this package. It is given by name, since only the process that runs it may touch the card."""

    module: str
    function: str
    arguments: tuple[object, ...] = ()


MEASUREMENTS = {
    "card": Measurement("card", "describe"),
    "tests": Measurement("suite", "run"),
    "kernel-check": Measurement("attention", "check_kernels", (LLAMA_HEADS,)),
    "wide-check": Measurement("attention", "check_kernels", (WIDE_HEADS,)),
    "widest-check": Measurement("attention", "check_kernels", (WIDEST_HEADS,)),
    "window-check": Measurement("windows", "check", (WINDOW_HEADS, SINK_HEADS)),
    "image-check": Measurement("attention", "check_kernels", (IMAGE_HEADS,)),
    "image-window-check": Measurement("windows", "check", IMAGE_WINDOW_HEADS),
    "int8-kv-check": Measurement("int8_kv", "check", (LLAMA_HEADS, WIDE_HEADS, NARROW_HEADS)),
    "delta-check": Measurement("delta", "check", (DELTA_HEADS, 1500, 1 << 21)),
    "quantized-check": Measurement("quantized", "check", (models.LAYOUTS, PRODUCT_STEP_SIZES)),
    "model-check": Measurement("serving", "check_model", (models.QWEN_06B, 20_000)),
    "moe-check": Measurement("serving", "check_model", (models.QWEN_30B_A3B_CUT, 20_000)),
    "hybrid-check": Measurement("serving", "check_model", (models.QWEN35_08B_FLOAT16, 100_000)),
    "gemma-check": Measurement("serving", "check_model", (models.GEMMA4_26B_A4B_CUT, 100_000)),
    "gpt-oss-check": Measurement("serving", "check_model", (models.GPT_OSS_20B_CUT, 20_000)),
    "awq-check": Measurement("serving", "check_model", (models.QWEN_06B_AWQ, 20_000)),
    "fp8-check": Measurement("serving", "check_model", (models.QWEN_30B_A3B_CUT_FP8, 20_000)),
    "mxfp4-check": Measurement("serving", "check_model", (models.GPT_OSS_20B_CUT_MXFP4, 20_000)),
    "gemma-images-check": Measurement("images", "check", (models.GEMMA4_26B_A4B_CUT_IMAGES, 100_000)),
    "hybrid-images-check": Measurement("images", "check", (models.QWEN35_08B_CUT_IMAGES, 100_000)),
    "drafts-check": Measurement("drafts", "check", (models.QWEN_06B, 20_000, DRAFTED_PROMPTS, 64)),
    "hybrid-drafts-check": Measurement("drafts", "check", (models.QWEN35_08B_FLOAT16, 100_000, DRAFTED_PROMPTS, 64)),
    "gemma-drafts-check": Measurement("drafts", "check", (models.GEMMA4_26B_A4B_CUT, 100_000, DRAFTED_PROMPTS, 64)),
    "decode": Measurement("attention", "decode", (LLAMA_HEADS,)),
    "extend": Measurement("attention", "extend", (LLAMA_HEADS,)),
    "shared": Measurement("attention", "shared_decode", (LLAMA_HEADS,)),
    "wide-decode": Measurement("attention", "decode", (WIDE_HEADS,)),
    "wide-extend": Measurement("attention", "extend", (WIDE_HEADS,)),
    "widest-decode": Measurement("attention", "decode", (WIDEST_HEADS,)),
    "int8-kv-decode": Measurement("int8_kv", "decode", (LLAMA_HEADS,)),
    "window-decode": Measurement("windows", "layer", (WINDOW_HEADS, 64, 1, WINDOW_CONTEXTS)),
    "window-extend": Measurement("windows", "layer", (WINDOW_HEADS, 1, 2048, WINDOW_CONTEXTS)),
    "delta-decode": Measurement("delta", "layer", (DELTA_HEADS, 64, 1)),
    "delta-prefill": Measurement("delta", "layer", (DELTA_HEADS, 1, 4096)),
    "qwen-experts": Measurement("experts", "layer", (models.QWEN_EXPERTS, EXPERT_STEP_SIZES)),
    "mixtral-experts": Measurement("experts", "layer", (models.MIXTRAL_EXPERTS, EXPERT_STEP_SIZES)),
    "gpt-oss-experts": Measurement("experts", "layer", (models.GPT_OSS_EXPERTS, EXPERT_STEP_SIZES)),
    **{
        f"{name}-products": Measurement("quantized", "layer", (models.LAYOUTS[name], PRODUCT_STEP_SIZES))
        for name in PRODUCT_FORMATS
    },
    "awq-experts": Measurement("quantized", "experts", (models.QWEN_EXPERTS, models.LAYOUTS["awq"], EXPERT_STEP_SIZES)),
    "mxfp4-experts": Measurement(
        "quantized", "experts", (models.GPT_OSS_EXPERTS, models.LAYOUTS["mxfp4"], EXPERT_STEP_SIZES)
    ),
    "engine": Measurement("serving", "serve", (models.LLAMA_8B,)),
    "deterministic": Measurement("serving", "serve", (models.LLAMA_8B, {"enable_deterministic_inference": True})),
    "int4-engine": Measurement("serving", "serve", (models.LLAMA_8B, {"quantization": "int4"})),
    "int8-engine": Measurement("serving", "serve", (models.LLAMA_8B, {"quantization": "int8"})),
    "awq-moe-engine": Measurement("serving", "serve", (models.QWEN_30B_A3B_AWQ,)),
    "gpt-oss-engine": Measurement("serving", "serve", (models.GPT_OSS_20B_MXFP4,)),
    "moe-engine": Measurement("serving", "serve", (models.QWEN_30B_A3B,)),
    "hybrid-engine": Measurement("serving", "serve", (models.QWEN35_27B,)),
    "gemma-engine": Measurement("serving", "serve", (models.GEMMA4_26B_A4B,)),
    "drafted": Measurement("drafts", "decode", (models.LLAMA_8B, "auto", 512)),
    "undrafted": Measurement("drafts", "decode", (models.LLAMA_8B, "none", 512)),
    "transformers": Measurement("peer", "serve", (models.LLAMA_8B, True)),
    "transformers-sdpa": Measurement("peer", "serve", (models.LLAMA_8B, False)),
    "moe-transformers": Measurement("peer", "serve", (models.QWEN_30B_A3B, True)),
}
