"""How a row's result is worked out from the figures of its measurements."""

from typing import Any

from bench.gpu import models

Figures = dict[str, Any]
Result = tuple[float, str]  # a row's value, and a text that says what it is made of


def _ratio(numerator: float, denominator: float, unit: str) -> Result:
    return numerator / denominator, f"{numerator:,.5g} / {denominator:,.5g} {unit}"


def count_tests(counts: Figures) -> Result:
    return counts["passed"], f"{counts['skipped']} skipped"


def largest_error(errors: Figures) -> Result:
    return max(errors.values()), "largest error"


def count_drafted(counts: Figures) -> Result:
    return counts["accepted"], f"drafted tokens accepted; {counts['rejected']} rejected"


def bandwidth_share(ours: Figures, card: Figures) -> Result:
    return _ratio(ours["bytes_per_s"] / 1e9, card["bytes_per_s"] / 1e9, "GB/s")


def growth_with_context(ours: Figures) -> Result:
    times = ours["us_by_context"]
    detail = ", ".join(f"{us:,.5g} us at {int(context):,}" for context, us in times.items())
    return max(times.values()) / next(iter(times.values())), detail


def speedup(baseline: str, times: Figures) -> Result:
    return _ratio(times[baseline], times["us"], "us")


def expert_speedup(num_tokens: int, by_size: Figures) -> Result:
    times = by_size[str(num_tokens)]
    value, detail = speedup("peer_us", times)
    return value, f"{detail}; its two products alone: {times['peer_products_us']:,.5g}"


def quantized_speedup(num_tokens: int, by_size: Figures) -> Result:
    return speedup("plain_us", by_size[str(num_tokens)])


def quantized_decode_speedup(ours: Figures, plain: Figures) -> Result:
    value, detail = _ratio(plain["decode_ms"], ours["decode_ms"], "ms")
    return value, f"{detail}; chats: {ours['chat_tokens_per_s']:,.0f} against {plain['chat_tokens_per_s']:,.0f} tok/s"


def draft_speedup(reply: str, drafted: Figures, plain: Figures) -> Result:
    value, detail = _ratio(plain[f"{reply}_ms"], drafted[f"{reply}_ms"], "ms")
    return value, f"{detail}; {drafted[f'{reply}_tokens_per_step']:.2f} tokens a step"


def decode_time(ours: Figures) -> Result:
    return ours["decode_ms"], f"chats: {ours['chat_tokens_per_s']:,.0f} tok/s"


def share_of_roofline(ours: Figures, card: Figures) -> Result:
    limit_s = max(ours["bytes"] / card["bytes_per_s"], ours["multiply_adds"] / card["multiply_adds_per_s"])
    value, detail = _ratio(1e6 * limit_s, ours["us"], "us")
    alone = [f"{name.removesuffix('_us')} {us:,.4g}" for name, us in ours.items() if name.endswith("_us")]
    return value, f"{detail}; alone: {', '.join(alone)}"


def share_of_read_limit(shape: Figures, ours: Figures, card: Figures) -> Result:
    limit_ms = 1000 * models.bytes_per_decode(shape) / card["bytes_per_s"]
    return _ratio(limit_ms, ours["decode_ms"], "ms")


def against_transformers(ours: Figures, peer: Figures) -> Result:
    unit = f"tok/s (transformers {peer['version']}, {peer['attention'].removeprefix('paged|')})"
    return _ratio(ours["chat_tokens_per_s"], peer["chat_tokens_per_s"], unit)


def chat_speed(ours: Figures) -> Result:
    return ours["chat_tokens_per_s"], f"a pool of {ours['pool_tokens']:,} slots"


def slowdown(default: Figures, deterministic: Figures) -> Result:
    ratio, detail = _ratio(default["chat_tokens_per_s"], deterministic["chat_tokens_per_s"], "tok/s")
    at_batch_1 = deterministic["decode_ms"] / default["decode_ms"] - 1
    return ratio - 1, f"{detail}; {at_batch_1:+.1%} at batch 1"
