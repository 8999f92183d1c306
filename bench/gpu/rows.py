"""The rows of the GPU benchmark's table, with their targets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from bench.gpu import models, results
from bench.gpu.measurements import EXPERT_STEP_SIZES, PRODUCT_FORMATS, PRODUCT_STEP_SIZES
from bench.gpu.results import Result


@dataclass(frozen=True)
class Row:
    title: str
    needs: tuple[str, ...]  # names of measurements
    evaluate: Callable[..., Result]  # takes the figures of each of those
    style: str = "{:.2g}"
    target: float | None = None  # on an H100; a check has none, and its measurement raises if it fails
    aim: float | None = None


_share_row = partial(Row, style="{:.1%}")
_speedup_row = partial(Row, style="{:.2f} x")
_drafts_check_row = partial(Row, evaluate=results.count_drafted, style="{:d}")
_growth_row = partial(Row, evaluate=results.growth_with_context, style="{:.2f} x", target=1.1, aim=1.02)


def _expert_rows(measurement: str, model: str) -> dict[str, Row]:
    return {
        f"{measurement}-{num_tokens}": _speedup_row(
            f"Experts of {model}, a step of {num_tokens:,}, against torch's grouped_mm",
            (measurement,),
            partial(results.expert_speedup, num_tokens),
            target=1,
            aim=1.5,
        )
        for num_tokens in EXPERT_STEP_SIZES
    }


def _quantized_rows(measurement: str, subject: str, step_sizes: tuple[int, ...]) -> dict[str, Row]:
    """The shortest steps must gain from the bytes that are saved. The longest has nothing to gain."""
    return {
        f"{measurement}-{num_tokens}": _speedup_row(
            f"{subject}, a step of {num_tokens:,}, against 16 bits",
            (measurement,),
            partial(results.quantized_speedup, num_tokens),
            target=1 if num_tokens < max(step_sizes) else 0.7,
            aim=1.5 if num_tokens < max(step_sizes) else 0.9,
        )
        for num_tokens in step_sizes
    }


def _product_rows() -> dict[str, Row]:
    rows: dict[str, Row] = {}
    for name in PRODUCT_FORMATS:
        rows |= _quantized_rows(f"{name}-products", f"An 8B layer's products in {name.upper()}", PRODUCT_STEP_SIZES)
    return rows


_quantized_decode_row = partial(_speedup_row, evaluate=results.quantized_decode_speedup)

ROWS = {
    "tests": Row("Tests marked gpu", ("tests",), results.count_tests, style="{:d}"),
    "kernel-check": Row(
        "Attention against the reference, on slots beyond 2^31 elements", ("kernel-check",), results.largest_error
    ),
    "wide-check": Row("The same with heads of 256", ("wide-check",), results.largest_error),
    "widest-check": Row("The same with heads of 512", ("widest-check",), results.largest_error),
    "window-check": Row(
        "Windows, sinks and Gemma's gates against the reference", ("window-check",), results.largest_error
    ),
    "image-check": Row(
        "Attention both ways in an image, against the reference", ("image-check",), results.largest_error
    ),
    "image-window-check": Row("The same in window layers", ("image-window-check",), results.largest_error),
    "int8-kv-check": Row("int8 KV against the reference", ("int8-kv-check",), results.largest_error),
    "delta-check": Row(
        "Delta rule against the reference, and the same bits after a checkpoint",
        ("delta-check",),
        results.largest_error,
    ),
    "quantized-check": Row(
        "Quantized products against float32, and the same bits in every step",
        ("quantized-check",),
        results.largest_error,
    ),
    "model-check": Row(
        "0.6B: graphs equal eager, a hit equals a miss, logprobs against float32",
        ("model-check",),
        results.largest_error,
    ),
    "moe-check": Row("The same for four layers of 30B-A3B", ("moe-check",), results.largest_error),
    "hybrid-check": Row("The same for Qwen3.5-0.8B, in float16", ("hybrid-check",), results.largest_error),
    "gemma-check": Row("The same for three layers of Gemma-4-26B-A4B", ("gemma-check",), results.largest_error),
    "gpt-oss-check": Row("The same for two layers of gpt-oss-20b", ("gpt-oss-check",), results.largest_error),
    "awq-check": Row("The same for the 0.6B in AWQ", ("awq-check",), results.largest_error),
    "fp8-check": Row("The same for four layers of 30B-A3B in FP8", ("fp8-check",), results.largest_error),
    "mxfp4-check": Row("The same for two layers of gpt-oss-20b in MXFP4", ("mxfp4-check",), results.largest_error),
    "gemma-images-check": Row(
        "Three layers of Gemma-4-26B-A4B with images: graphs, hits, and logprobs against float32",
        ("gemma-images-check",),
        results.largest_error,
    ),
    "hybrid-images-check": Row(
        "The same for eight layers of Qwen3.5-0.8B", ("hybrid-images-check",), results.largest_error
    ),
    "drafts-check": _drafts_check_row("0.6B: drafts change no bit, with graphs and steps in flight", ("drafts-check",)),
    "hybrid-drafts-check": _drafts_check_row("The same for Qwen3.5-0.8B", ("hybrid-drafts-check",)),
    "gemma-drafts-check": _drafts_check_row("The same for three layers of Gemma-4-26B-A4B", ("gemma-drafts-check",)),
    "decode-attention": _share_row(
        "Decode attention, 64 x 4,096, share of copy bandwidth",
        ("decode", "card"),
        results.bandwidth_share,
        target=0.75,
        aim=0.9,
    ),
    "extend-attention": _speedup_row(
        "Extend attention, 4,096 tokens, against torch's flash attention",
        ("extend",),
        partial(results.speedup, "flash_us"),
        target=0.8,
        aim=1.1,
    ),
    "shared-prefix": _speedup_row(
        "Shared-prefix decode, 64 on 8,192, against plain decode",
        ("shared",),
        partial(results.speedup, "plain_us"),
        target=4,
        aim=10,
    ),
    "wide-decode-attention": _share_row(
        "Decode attention with heads of 256, share of copy bandwidth",
        ("wide-decode", "card"),
        results.bandwidth_share,
        target=0.75,
        aim=0.9,
    ),
    "wide-extend-attention": _speedup_row(
        "Extend attention with heads of 256, against torch's flash attention",
        ("wide-extend",),
        partial(results.speedup, "flash_us"),
        target=0.8,
        aim=1.1,
    ),
    "widest-decode-attention": _share_row(
        "Decode attention with heads of 512, share of copy bandwidth",
        ("widest-decode", "card"),
        results.bandwidth_share,
        target=0.75,
        aim=0.9,
    ),
    "int8-kv-decode-attention": _share_row(
        "Decode attention with int8 KV, share of copy bandwidth",
        ("int8-kv-decode", "card"),
        results.bandwidth_share,
        target=0.6,
        aim=0.85,
    ),
    "window-decode-attention": _share_row(
        "Decode attention in a window of 1,024, share of copy bandwidth",
        ("window-decode", "card"),
        results.bandwidth_share,
        target=0.75,
        aim=0.9,
    ),
    "window-decode-growth": _growth_row("A window layer's 64 decodes, slowest context to shortest", ("window-decode",)),
    "window-extend-growth": _growth_row("The same for a chunk of 2,048 tokens", ("window-extend",)),
    "delta-decode": _share_row(
        "Delta rule, 64 decodes, share of the roofline",
        ("delta-decode", "card"),
        results.share_of_roofline,
        target=0.6,
        aim=0.85,
    ),
    "delta-prefill": _share_row(
        "Delta rule, one prompt of 4,096, share of the roofline",
        ("delta-prefill", "card"),
        results.share_of_roofline,
        target=0.25,
        aim=0.5,
    ),
    **_expert_rows("qwen-experts", "Qwen3-30B-A3B"),
    **_expert_rows("mixtral-experts", "Mixtral-8x7B"),
    **_expert_rows("gpt-oss-experts", "gpt-oss-20b"),
    **_product_rows(),
    **_quantized_rows("awq-experts", "Experts of Qwen3-30B-A3B in AWQ", EXPERT_STEP_SIZES),
    **_quantized_rows("mxfp4-experts", "Experts of gpt-oss-20b in MXFP4", EXPERT_STEP_SIZES),
    "decode": _share_row(
        "8B decode at batch 1, share of the weight-read limit",
        ("engine", "card"),
        partial(results.share_of_read_limit, models.LLAMA_8B),
        target=0.65,
        aim=0.85,
    ),
    "moe-decode": _share_row(
        "30B-A3B decode at batch 1, share of the weight-read limit",
        ("moe-engine", "card"),
        partial(results.share_of_read_limit, models.QWEN_30B_A3B),
        target=0.45,
        aim=0.65,
    ),
    "hybrid-decode": _share_row(
        "Qwen3.5-27B decode at batch 1, share of the weight-read limit",
        ("hybrid-engine", "card"),
        partial(results.share_of_read_limit, models.QWEN35_27B),
        target=0.65,
        aim=0.85,
    ),
    "gemma-decode": _share_row(
        "Gemma-4-26B-A4B decode at batch 1, share of the weight-read limit",
        ("gemma-engine", "card"),
        partial(results.share_of_read_limit, models.GEMMA4_26B_A4B),
        target=0.45,
        aim=0.65,
    ),
    "int4-decode": _quantized_decode_row(
        "8B decode with int4, against 16 bits", ("int4-engine", "engine"), target=1.5, aim=2
    ),
    "int8-decode": _quantized_decode_row("The same with int8", ("int8-engine", "engine"), target=1.25, aim=1.5),
    "awq-moe-decode": _quantized_decode_row(
        "The same for 30B-A3B in AWQ", ("awq-moe-engine", "moe-engine"), target=1, aim=1.5
    ),
    "gpt-oss-decode": Row(
        "gpt-oss-20b in MXFP4, decode at batch 1", ("gpt-oss-engine",), results.decode_time, style="{:.2f} ms"
    ),
    "drafts-repeated": _speedup_row(
        "8B decode of a reply that it gave before, against no drafts",
        ("drafted", "undrafted"),
        partial(results.draft_speedup, "repeated"),
        target=2.5,
        aim=5,
    ),
    "drafts-new": _speedup_row(
        "The same for a new reply", ("drafted", "undrafted"), partial(results.draft_speedup, "new"), target=0.97, aim=1
    ),
    "deterministic": _share_row(
        "Cost of deterministic mode", ("engine", "deterministic"), results.slowdown, target=0.3, aim=0.1
    ),
    "chats": _speedup_row(
        "8B chats, against transformers", ("engine", "transformers"), results.against_transformers, target=3, aim=6
    ),
    "moe-chats": _speedup_row(
        "30B-A3B chats, against transformers",
        ("moe-engine", "moe-transformers"),
        results.against_transformers,
        target=3,
        aim=6,
    ),
    "hybrid-chats": Row("Qwen3.5-27B chats", ("hybrid-engine",), results.chat_speed, style="{:,.0f} tok/s"),
    "gemma-chats": Row("Gemma-4-26B-A4B chats", ("gemma-engine",), results.chat_speed, style="{:,.0f} tok/s"),
    "chats-sdpa": _speedup_row(
        "8B chats, against transformers with no flash attention",
        ("engine", "transformers-sdpa"),
        results.against_transformers,
        target=3,
        aim=6,
    ),
}
